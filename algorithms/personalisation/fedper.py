"""FedPer. Arivazhagan et al., Federated Learning with Personalization Layers, arXiv 1912.00818."""

from typing import Unpack

from fedjax_lib.core.base.types import Rate
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.filters import Part
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.core.transforms.local_parameters import keeping_private


@tunable("learning_rate")
def fedper(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    private: Part = "head",
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg of the model's body, while each client keeps a head of its own.

        client:  (b_k, h_k) <- local SGD from (b, h_k)
        server:  b <- sum_k p_k b_k

    Heads never travel, so there is no global model.

    Travels: the body down; its change up.
    Clients keep: the head.
    Server holds: the body.
    Departures: heads start from the one initial model, which is our reading.

    Args:
        private: What clients keep: "head", "last:N" layers, or paths such as "Dense_1". A list is their union.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    base = averaging(task, learning_rate, weighting=weighting, **options)
    return keeping_private(base, private, work).build("fedper")
