"""FedAvg. McMahan et al., Communication-Efficient Learning of Deep Networks, arXiv 1602.05629."""

from typing import Unpack

from fedjax_lib.core.base.types import Rate
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def fedavg(
    task: Task, learning_rate: Rate = DEFAULT_RATE, *, weighting: Weighting = "examples", **options: Unpack[Options]
) -> Algorithm:
    """Clients run SGD from the global model, and the server averages the results.

    With `w_k` the model that client `k` returns and `p_k` its share of the replies' weight:

        w <- sum_k p_k w_k

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none.
    """
    return averaging(task, learning_rate, weighting=weighting, **options).build("fedavg")
