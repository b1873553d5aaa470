"""The training examples that belong to no client, as the server's own."""

from typing import Unpack

import jax.numpy as jnp

from fedjax_lib.algorithms.baselines.centralized import centralized, train_at_the_server
from fedjax_lib.core.base import checks
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, Rate
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.step.solver import LocalOptions
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError


def at_the_server(data: FederatedData) -> FederatedData:
    """The server's examples, as a federation of one client."""
    pooled, train = data.pooled(), data.train
    offsets = jnp.stack([train.offsets[-1], train.num_examples]).astype(jnp.int32)
    return pooled.replace(train=pooled.train.replace(offsets=offsets))


def server_training(task: Task, learning_rate: Rate, **options: Unpack[LocalOptions]) -> Algorithm:
    """`centralized` on the server's examples alone."""

    def play(round: Round, state: State) -> State:
        alone = round.cohort.pooled(state.round).replace(present=jnp.ones(1, bool))  # It waits for no client.
        return train_at_the_server(round.with_cohort(alone), state, at_the_server(round.cohort.data))

    def require_examples(state: State, data: FederatedData, key: Key) -> State:
        if not checks.is_traced(data.train.offsets) and data.train.offsets[-1] == data.train.num_examples:
            raise UsageError(
                "The server has no examples to train on: all belong to clients. Give it some, as with "
                "partition.name=natural and partition.server=25, or set pretraining_rounds=0."
            )
        return state

    return centralized(task, learning_rate, **options).varied(
        lambda method: method.extend(play=play, prepare=require_examples)
    )
