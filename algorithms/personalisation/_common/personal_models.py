"""Clients' own models: how they are kept between rounds, and how a client that has none makes one."""

from collections.abc import Callable

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib.core.step.adaptation import adaptation_work


class Adaptation:
    """What a client does on its training examples just before it predicts. Nothing is uploaded or stored.

    It takes `steps` of the method's own steps, or of another `step`.
    """

    def __init__(
        self, steps: int, batch_size: int, step: Callable[[fj.Local, fj.Batch], fj.Local] | None = None
    ) -> None:
        self.work = adaptation_work("adaptation_", batch_size, 0, steps)
        self.step = step

    def run(self, method: fj.Method, state: fj.State, client: fj.Client) -> fj.Local:
        """Train as in a round, from the server's latest message."""
        local = method.local_init(method.send(state, client), client)
        return client.train(self.step or method.step, local, self.work) if self.work else local


def adapting(adaptation: Adaptation, method: fj.Method) -> fj.Method:
    """Clients keep no model. Each, new or not, makes one whenever it predicts."""
    return method.extend(
        personal_model=lambda state, client: method.task.join(adaptation.run(method, state, client).model)
    )


def remembering(
    adaptation: Adaptation,
    method: fj.Method,
    keeps: Callable[[fj.Local], fj.Model] = lambda local: local.model,
    predicts_with: Callable[[fj.State, fj.Memory], fj.Model] = lambda state, memory: memory["personal"],
) -> fj.Method:
    """Each client has a model in `memory["personal"]`: the initial one, and then what it `keeps` of each round.

    A client that has never trained takes the server's model as its own, and adapts it, when it has to predict.
    """

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        return reply, {**memory, "personal": keeps(local), "trained": jnp.ones((), bool)}

    def personal_model(state: fj.State, client: fj.Client) -> fj.PyTree:
        def adapt(memory: fj.Memory) -> fj.Memory:
            newcomer = client.replace(memory={**memory, "personal": state.model})
            return reply(adaptation.run(method, state, newcomer), newcomer)[1]

        memory = fj.when(~client.memory["trained"], adapt, client.memory)
        return method.task.join(predicts_with(state, memory))

    return method.extend(
        client_state={"personal": lambda setup: setup.model, "trained": lambda _: jnp.zeros((), bool)},
        reply=reply,
        personal_model=personal_model,
    )
