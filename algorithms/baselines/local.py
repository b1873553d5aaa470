"""Training without a federation."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import alone
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local, LocalOptions
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.core.transforms.newcomers import catching_up


@tunable("learning_rate")
def local(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    new_client_epochs: int = 100,
    new_client_batch_size: int = 10,
    **options: Unpack[LocalOptions],
) -> Algorithm:
    """Every client trains a model of its own, and nothing travels.

    All start from one initial model. A client trains in the rounds in which it is sampled, so it takes as
    many steps as a federated method would give it. There is no global model.

    Travels: nothing.
    Clients keep: a model.
    Server holds: nothing.
    Departures: none; it is a baseline.

    Args:
        new_client_epochs: A client that has never trained first takes as many steps as the average client has, to
            predict: at most so many epochs.
        new_client_batch_size: The examples of each of those steps.
    """
    base = alone(task, learning_rate, **options)

    def local_init(message: Message, client: Client) -> Local:
        return base.local_init({**client.memory["model"]}, client)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return Reply(metrics={"train_loss": local.mean_loss}), {"model": local.model}

    def personal_model(state: State, client: Client) -> PyTree:
        return task.join(client.memory["model"])

    def has_trained(state: State, memory: Memory) -> jax.Array:
        moved = jax.tree.map(lambda own, initial: jnp.any(own != initial), memory["model"].params, state.params)
        return jnp.any(jnp.array(jax.tree.leaves(moved)))

    algorithm = base.extend(
        client_state={"model": lambda setup: setup.model},
        send=lambda state, client: {},
        local_init=local_init,
        reply=reply,
        server_update=lambda state, inbox: state,
        global_model=lambda state: None,
        personal_model=personal_model,
    ).build("local")
    return algorithm.varied(partial(catching_up, has_trained, new_client_epochs, new_client_batch_size))
