"""FedProx. Li et al., Federated Optimization in Heterogeneous Networks, arXiv 1812.06127."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib import checks


@fj.tunable("learning_rate", mu="log:0.001:1")
def fedprox(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    mu: fj.Scalar = 0.01,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg with a pull towards the global model, which limits how far clients drift.

        local objective:  F_k(v) + mu / 2 ||v - w||^2

    Stragglers' partial work is averaged in, unless the cohort's faults drop it.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: clients are drawn uniformly and weighted by examples, as in the authors' code. The paper's algorithm
        draws by size and weighs equally.

    Args:
        mu: The strength of the pull. About 1 suits convex models, and 0.01 deep ones.
    """
    checks.number("mu", mu, at_least=0)
    return fj.averaging(task, learning_rate, fj.proximal(mu), weighting=weighting, **options).build("fedprox")
