"""FedBN. Li et al., Federated Learning on Non-IID Features via Local Batch Normalization, arXiv 2102.07623."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import filters, parts, trees
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.tasks.task import require_task


@fj.tunable("learning_rate")
def fedbn(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    statistics_only: bool = False,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg, except that each client keeps its batch-norm layers, which absorb a shift in its inputs.

    Without such layers this is FedAvg, and only then is there a global model.

    Travels: the model without its batch-norm layers down; its change up.
    Clients keep: their batch-norm layers.
    Server holds: the model without those layers.
    Departures: a layer is private entire, as in the authors' code: scale and shift as well as running mean and
        variance. Our addition: a batch of one example leaves the running statistics as they are.

    Args:
        statistics_only: Averages scale and shift, and keeps only the running statistics.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    require_task(task)
    base = fj.averaging(_ignoring_lone_examples(task), learning_rate, weighting=weighting, **options)
    private = filters.batch_norm & filters.untrained if statistics_only else filters.batch_norm
    return fj.keeping_private(base, private, work).build("fedbn")


def _ignoring_lone_examples(task: fj.Task) -> fj.Task:
    """One example has a variance of zero, and no average over clients will dilute it."""

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> jax.Array | fj.Forward:
        forward = task.loss(model, batch, key)
        if not isinstance(forward, fj.Forward) or forward.model_state is None or "mask" not in batch:
            return forward
        before = task.split(model)
        is_statistic = filters.batch_norm.mask(task, before, batch).model_state
        unmoved = parts.filled(parts.only(before.model_state, is_statistic), forward.model_state)
        return forward.replace(model_state=trees.select(jnp.sum(batch["mask"]) > 1, forward.model_state, unmoved))

    return dataclasses.replace(task, loss=loss)
