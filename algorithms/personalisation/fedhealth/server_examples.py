"""The training examples that belong to no client, as the server's own."""

from typing import Unpack

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.algorithms.baselines.centralized import centralized, train_at_the_server


def at_the_server(data: fj.FederatedData) -> fj.FederatedData:
    """The server's examples, as a federation of one client."""
    pooled = data.pooled()
    offsets = jnp.stack([data.train.offsets[-1], data.train.num_examples]).astype(jnp.int32)
    return pooled.replace(train=pooled.train.replace(offsets=offsets))


def server_training(task: fj.Task, learning_rate: fj.Rate, **options: Unpack[fj.LocalOptions]) -> fj.Algorithm:
    """`centralized` on the server's examples alone."""

    def play(round: fj.Round, state: fj.State) -> fj.State:
        alone = round.cohort.pooled(state.round).replace(present=jnp.ones(1, bool))  # It waits for no client.
        return train_at_the_server(round.with_cohort(alone), state, at_the_server(round.cohort.data))

    def require_examples(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        if not checks.is_traced(data.train.offsets) and data.train.offsets[-1] == data.train.num_examples:
            raise fj.UsageError(
                "The server has no examples to train on: all belong to clients. Give it some, as with "
                "partition.name=natural and partition.server=25, or set pretraining_rounds=0."
            )
        return state

    return centralized(task, learning_rate, **options).varied(
        lambda method: method.extend(play=play, prepare=require_examples)
    )
