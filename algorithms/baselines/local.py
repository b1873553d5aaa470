"""Training without a federation."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib.core.round.averaging import alone
from fedjax_lib.core.transforms.newcomers import catching_up


@fj.tunable("learning_rate")
def local(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    new_client_epochs: int = 100,
    new_client_batch_size: int = 10,
    **options: Unpack[fj.LocalOptions],
) -> fj.Algorithm:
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

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init({**client.memory["model"]}, client)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return fj.Reply(metrics={"train_loss": local.mean_loss}), {"model": local.model}

    def personal_model(state: fj.State, client: fj.Client) -> fj.PyTree:
        return task.join(client.memory["model"])

    def has_trained(state: fj.State, memory: fj.Memory) -> jax.Array:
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
