"""FedSGD. McMahan et al., Communication-Efficient Learning of Deep Networks, arXiv 1602.05629."""

from typing import Unpack

from fedjax_lib.core.base.types import Rate
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def fedsgd(
    task: Task, learning_rate: Rate = DEFAULT_RATE, *, weighting: Weighting = "examples", **options: Unpack[Options]
) -> Algorithm:
    """One step a round along the clients' mean full gradient.

        w <- w - lr sum_k p_k grad F_k(w)

    The cohort's epochs or steps play no part. Its batch size only bounds the memory of the full gradient,
    and is the batch that BatchNorm sees.

    Travels: the model down; one step's change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none.
    """
    base = averaging(task, learning_rate, weighting=weighting, **options)
    return base.extend(train=base.solver.full_step).build("fedsgd")
