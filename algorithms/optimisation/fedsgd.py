"""FedSGD. McMahan et al., Communication-Efficient Learning of Deep Networks, arXiv 1602.05629."""

from typing import Unpack

import fedjax_lib as fj


@fj.tunable("learning_rate")
def fedsgd(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """One step a round along the clients' mean full gradient.

        w <- w - lr sum_k p_k grad F_k(w)

    The cohort's epochs or steps play no part. Its batch size only bounds the memory of the full gradient,
    and is the batch that BatchNorm sees.

    Travels: the model down; one step's change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none.
    """
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    return base.extend(train=base.solver.full_step).build("fedsgd")
