"""Several short starts from new weights, of which the best carries on."""

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees


def with_restarts(method: fj.Method, restarts: int, rounds: int) -> fj.Method:
    """`method`, started `1 + restarts` times for `rounds` rounds that count, and then resumed from its best start.

    A start is judged in its last round, by the mean of `local.scratch["first_loss"]`, which clients therefore upload.
    """
    task = method.task

    def first(setup: fj.Setup) -> fj.PyTree:
        assert method.server_model is not None
        return *method.server_model(setup), {name: make(setup) for name, make in method.server_state.items()}

    def fresh(state: fj.State, inbox: fj.Inbox) -> fj.PyTree:
        key = inbox.cohort.server_key(state.round)
        data = inbox.cohort.data
        model = task.layout.split(task.init(fj.derive(key, fj.Purpose.MODEL), data.sample()))
        return first(fj.Setup(fj.derive(key, fj.Purpose.METHOD), data, *model))

    def no_start_yet(setup: fj.Setup) -> fj.PyTree:
        return {"age": jnp.zeros((), jnp.int32), "loss": jnp.array(jnp.finfo(jnp.float32).max), "best": first(setup)}

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        return reply.replace(statistics={**reply.statistics, "loss": local.scratch["first_loss"]}), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        state = method.server_update(state, inbox)
        age = state.server["starts"]["age"] + 1
        loss = trees.safe_divide(inbox.combined.statistics["loss"], inbox.counts["replies"])

        def end_start(carry: fj.PyTree) -> fj.PyTree:
            now, starts = carry
            ended = trees.cast_like({**starts, "loss": loss, "best": now}, starts)
            starts = trees.select(loss < starts["loss"], ended, starts)
            following = trees.cast_like(fresh(state, inbox), now)
            return trees.select(age > restarts * rounds, starts["best"], following), starts

        now = state.params, state.model_state, {name: state.server[name] for name in method.server_state}
        now = trees.cast_like(now, state.server["starts"]["best"])
        ends = (age % rounds == 0) & (age <= (1 + restarts) * rounds)
        (params, model_state, server), starts = fj.when(ends, end_start, (now, {**state.server["starts"], "age": age}))
        return state.with_model(fj.Model(params, model_state)).with_server(**server, starts=starts)

    return method.extend(server_state={"starts": no_start_yet}, reply=reply, server_update=server_update)
