"""FedAvg. McMahan et al., Communication-Efficient Learning of Deep Networks, arXiv 1602.05629."""

from typing import Unpack

import fedjax_lib as fj


@fj.tunable("learning_rate")
def fedavg(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients run SGD from the global model, and the server averages the results.

    With `w_k` the model that client `k` returns and `p_k` its share of the replies' weight:

        w <- sum_k p_k w_k

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none.
    """
    return fj.averaging(task, learning_rate, weighting=weighting, **options).build("fedavg")
