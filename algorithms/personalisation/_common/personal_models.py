"""Clients' own models: how they are kept between rounds, and how a client that has none makes one."""

from collections.abc import Callable

import jax.numpy as jnp

from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.solver import Local

Model = dict[str, PyTree]
"""A model as its "params" and "model_state"."""


class Adaptation:
    """What a client does on its training examples just before it predicts. Nothing is uploaded or stored.

    It takes `steps` of the method's own steps, or of another `step`.
    """

    def __init__(self, steps: int, batch_size: int, step: Callable[[Local, Batch], Local] | None = None) -> None:
        self.work, self.step = adaptation_work("adaptation_", batch_size, 0, steps), step

    def run(self, method: Method, state: State, client: Client) -> Local:
        """Train as in a round, from the server's latest message."""
        local = method.local_init(method.send(state, client), client)
        return client.train(self.step or method.step, local, self.work) if self.work else local


def adapting(algorithm: Algorithm, adaptation: Adaptation) -> Algorithm:
    """Clients keep no model. Each, new or not, makes one whenever it predicts."""

    def change(method: Method) -> Method:
        def personal_model(state: State, client: Client) -> PyTree:
            return method.task.layout.join(**adaptation.run(method, state, client).model)

        return method.extend(personal_model=personal_model)

    return algorithm.varied(change)


def remembering(
    algorithm: Algorithm,
    adaptation: Adaptation,
    keeps: Callable[[Local], Model] = lambda local: local.model,
    predicts_with: Callable[[State, Memory], Model] = lambda state, memory: memory["personal"],
) -> Algorithm:
    """Each client has a model in `memory["personal"]`: the initial one, and then what it `keeps` of each round.

    A client that has never trained takes the server's model as its own, and adapts it, when it has to predict.
    """

    def change(method: Method) -> Method:
        def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
            reply, memory = method.reply(local, client)
            return reply, {**memory, "personal": keeps(local), "trained": jnp.ones((), bool)}

        def personal_model(state: State, client: Client) -> PyTree:
            def adapt(memory: Memory) -> Memory:
                servers = {"params": state.params, "model_state": state.model_state}
                newcomer = client.replace(memory={**memory, "personal": servers})
                return reply(adaptation.run(method, state, newcomer), newcomer)[1]

            memory = when(~client.memory["trained"], adapt, client.memory)
            return method.task.layout.join(**predicts_with(state, memory))

        return method.extend(
            client_state={"personal": lambda setup: setup.model, "trained": lambda _: jnp.zeros((), bool)},
            reply=reply,
            personal_model=personal_model,
        )

    return algorithm.varied(change)
