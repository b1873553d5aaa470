"""FedProx. Li et al., Federated Optimization in Heterogeneous Networks, arXiv 1812.06127."""

from typing import Unpack

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import proximal
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate", mu="log:0.001:1")
def fedprox(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    mu: Scalar = 0.01,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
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
    return averaging(task, learning_rate, proximal(mu), weighting=weighting, **options).build("fedprox")
