"""FedPer. Arivazhagan et al., Federated Learning with Personalization Layers, arXiv 1912.00818."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib import filters
from fedjax_lib.core.step.adaptation import adaptation_work


@fj.tunable("learning_rate")
def fedper(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    private: filters.Part = "head",
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    return fj.keeping_private(base, private, work).build("fedper")
