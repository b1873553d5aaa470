"""Clients' own models: how they are kept between rounds, and how a client that has none makes one."""

from collections.abc import Callable

import jax.numpy as jnp

from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.state import Model, State
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local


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


def adapting(adaptation: Adaptation, method: Method) -> Method:
    """Clients keep no model. Each, new or not, makes one whenever it predicts."""
    return method.extend(
        personal_model=lambda state, client: method.task.join(adaptation.run(method, state, client).model)
    )


def remembering(
    adaptation: Adaptation,
    method: Method,
    keeps: Callable[[Local], Model] = lambda local: local.model,
    predicts_with: Callable[[State, Memory], Model] = lambda state, memory: memory["personal"],
) -> Method:
    """Each client has a model in `memory["personal"]`: the initial one, and then what it `keeps` of each round.

    A client that has never trained takes the server's model as its own, and adapts it, when it has to predict.
    """

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local, client)
        return reply, {**memory, "personal": keeps(local), "trained": jnp.ones((), bool)}

    def personal_model(state: State, client: Client) -> PyTree:
        def adapt(memory: Memory) -> Memory:
            newcomer = client.replace(memory={**memory, "personal": state.model})
            return reply(adaptation.run(method, state, newcomer), newcomer)[1]

        memory = when(~client.memory["trained"], adapt, client.memory)
        return method.task.join(predicts_with(state, memory))

    return method.extend(
        client_state={"personal": lambda setup: setup.model, "trained": lambda _: jnp.zeros((), bool)},
        reply=reply,
        personal_model=personal_model,
    )
