"""Several short starts from new weights, of which the best carries on."""

import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.round.hooks import Setup
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local


def with_restarts(method: Method, restarts: int, rounds: int) -> Method:
    """`method`, started `1 + restarts` times for `rounds` rounds that count, and then resumed from its best start.

    A start is judged in its last round, by the mean of `local.scratch["first_loss"]`, which clients therefore upload.
    """
    task = method.task

    def first(setup: Setup) -> PyTree:
        assert method.server_model is not None
        return *method.server_model(setup), {name: make(setup) for name, make in method.server_state.items()}

    def fresh(state: State, inbox: Inbox) -> PyTree:
        key, data = inbox.cohort.server_key(state.round), inbox.cohort.data
        model = task.layout.split(task.init(derive(key, Purpose.MODEL), data.sample()))
        return first(Setup(derive(key, Purpose.METHOD), data, *model))

    def no_start_yet(setup: Setup) -> PyTree:
        return {"age": jnp.zeros((), jnp.int32), "loss": jnp.array(jnp.finfo(jnp.float32).max), "best": first(setup)}

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local, client)
        return reply.replace(statistics={**reply.statistics, "loss": local.scratch["first_loss"]}), memory

    def server_update(state: State, inbox: Inbox) -> State:
        state, age = method.server_update(state, inbox), state.server["starts"]["age"] + 1
        loss = trees.safe_divide(inbox.combined.statistics["loss"], inbox.counts["replies"])

        def end_start(carry: PyTree) -> PyTree:
            now, starts = carry
            ended = trees.cast_like({**starts, "loss": loss, "best": now}, starts)
            starts = trees.select(loss < starts["loss"], ended, starts)
            following = trees.cast_like(fresh(state, inbox), now)
            return trees.select(age > restarts * rounds, starts["best"], following), starts

        now = state.params, state.model_state, {name: state.server[name] for name in method.server_state}
        now = trees.cast_like(now, state.server["starts"]["best"])
        ends = (age % rounds == 0) & (age <= (1 + restarts) * rounds)
        (params, model_state, server), starts = when(ends, end_start, (now, {**state.server["starts"], "age": age}))
        return state.replace(params=params, model_state=model_state).with_server(**server, starts=starts)

    return method.extend(server_state={"starts": no_start_yet}, reply=reply, server_update=server_update)
