"""One trip from the server to a cohort and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core import trees
from fedjax_lib.core.client import Client
from fedjax_lib.core.cohort import Cohort, Roll
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.messages import AVERAGED, Channel, Reply, Role
from fedjax_lib.core.randomness import Purpose, derive
from fedjax_lib.core.spread import Results, spread, store
from fedjax_lib.core.state import State
from fedjax_lib.core.traffic import ByteCount
from fedjax_lib.core.types import PyTree, Record
from fedjax_lib.errors import UsageError

Memory = dict[str, PyTree]
_COUNTS = ("replies", "rejected", "dropouts", "stragglers", "steps")


class Inbox(Record):
    """What the server holds after an exchange.

    Attributes:
        combined: The replies as one, each role reduced by its own rule.
        share: The weight of the usable replies, as a fraction of the population's.
        examples: The number of examples that the clients of those replies hold.
        cohort: Who was asked.
        weights: Each member's weight; 0 without a usable reply.
        replies: The replies with one row a member, if the channel keeps them; zeros without a usable reply.
        memory: The members' next memory, still on their devices. `settle` stores it.
        accepted: Whether there were enough replies for the round to count.
        tally: Counts of replies, faults, steps and bytes.
    """

    combined: Reply
    share: jax.Array
    examples: jax.Array
    cohort: Cohort
    weights: jax.Array
    replies: Reply | None
    memory: PyTree
    accepted: jax.Array
    tally: dict[str, Any]

    @property
    def repliers(self) -> jax.Array:
        """The cohort's ids, with one past the end for members without a usable reply. `trees.put` skips those."""
        return jnp.where(self.weights > 0, self.cohort.clients, NOBODY)

    def only(self, chosen: jax.Array) -> "Inbox":
        """The inbox in which the weighted means are those of the `chosen` members. It needs the replies one by one."""
        assert self.replies is not None
        weights = jnp.where(chosen, self.weights, 0)
        shares = trees.safe_divide(weights, weights.sum())
        means = {
            role.value: trees.cast_like(jax.tree.map(lambda leaf: jnp.tensordot(shares, leaf, 1), rows), rows)
            for role, rows in self.replies.payload().items()
            if role in AVERAGED
        }
        return self.replace(
            combined=self.combined.replace(**means),
            share=self.share * trees.safe_divide(weights.sum(), self.weights.sum()),
            weights=weights,
            accepted=self.accepted & (weights > 0).any(),
        )


def exchange(
    state: State,
    cohort: Cohort,
    send: Callable[[State, Client], PyTree],
    respond: Callable[[PyTree, Client], tuple[Reply, Memory]],
    channel: Channel,
) -> Inbox:
    """Send each client `send(state, client)`, have it `respond`, and combine the replies.

    Both functions are written for one client. A client whose reply or memory is not finite is rejected.
    """
    needed = _replies_needed(state, cohort, channel)
    roll = cohort.roll(state.round)
    streamed = AVERAGED if channel.aggregator is None else frozenset()
    sizes: dict[str, Any] = {}

    def visit(member: Roll, state: State, data: FederatedData, chunked: bool) -> Results:
        memory = trees.take(state.clients, data.slot(member.clients))
        client = Client(member.clients, member.keys, state.round, memory, data, cohort.work, member.steps, chunked)
        message = send(state, client)
        reply, memory = respond(message, client)
        sizes["dtypes"] = jax.tree.map(jax.typeof, reply.payload())
        payload = _upload(reply, client, channel)
        sizes.update(down=trees.size_in_bytes(message), up=trees.size_in_bytes(payload))

        untouched = all(stage.covers.isdisjoint(payload) for stage in channel.uplink)
        wire_bytes = jnp.uint32(reply.wire_bytes) if untouched and reply.wire_bytes is not None else None

        finite = trees.all_finite((payload, reply.metrics, memory))
        payload, metrics = jax.tree.map(lambda x: jnp.where(finite, x, jnp.zeros_like(x)), (payload, reply.metrics))
        weight = jnp.where(finite, channel.weight(client), 0)
        examples = jnp.where(weight > 0, client.size, 0)
        sums = {role: trees.scale(trees.widen(payload[role]), weight) for role in payload if role in streamed}
        if Role.STATISTICS in payload:
            sums[Role.STATISTICS] = trees.scale(payload[Role.STATISTICS], weight > 0)
        to_sum = sums, trees.scale(trees.widen(metrics), examples), examples.astype(weight.dtype)
        return Results(to_sum, (weight, finite, wire_bytes, _to_stack(payload, client, channel)), memory)

    homes = cohort.data.homes(cohort.clients)
    (sums, metrics, examples), (weights, finite, wire_bytes, rows), memory = spread(
        visit, roll, roll.steps, homes, state, cohort.data, cohort.execution
    )
    weight, replies = weights.sum(), jnp.sum(weights > 0)
    combined = {role: _divide(sums[role], weight) if role in AVERAGED else sums[role] for role in sums}
    if channel.aggregator is not None:
        combine = channel.aggregator.combine
        combined |= {role: combine(trees.widen(rows[role]), weights) for role in rows if role in AVERAGED}
    counts = (replies, roll.responds & ~finite, roll.asked & ~roll.responds, roll.straggles, roll.steps)
    tally: dict[str, Any] = {name: x.sum().astype(jnp.int32) for name, x in zip(_COUNTS, counts, strict=True)}
    tally["bytes_down"] = ByteCount.of(roll.asked.sum(), sizes["down"])
    alike = wire_bytes is None
    tally["bytes_up"] = ByteCount.of(roll.responds.sum(), sizes["up"]) if alike else ByteCount.total(wire_bytes)
    return Inbox(
        combined=_as_reply(trees.cast_like(combined, sizes["dtypes"])).replace(metrics=_divide(metrics, examples)),
        share=trees.safe_divide(weight, channel.total_weight(cohort.data)),
        examples=examples,
        cohort=cohort,
        weights=weights,
        replies=_as_reply(rows) if channel.keep_replies else None,
        memory=memory,
        accepted=replies >= needed,
        tally=tally,
    )


def settle(state: State, proposed: State, *inboxes: Inbox) -> State:
    """End a round: move to `proposed` if every exchange was accepted, store the clients' memory, and count.

    Bytes are summed over the exchanges. The memory and the other metrics are those of the last one.
    """
    last = inboxes[-1]
    old, new = ((each.params, each.model_state, each.server) for each in (state, proposed))
    new = jax.tree.map(lambda a, b: a if a is b else trees.cast_like(a, b), new, old)
    changed = [a for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True) if a is not b]
    accepted, finite = jnp.stack([inbox.accepted for inbox in inboxes]).all(), trees.all_finite(changed)
    applied = accepted & finite
    params, model_state, server = trees.select(applied, new, old)

    writers = jnp.where(applied, last.repliers, NOBODY)
    clients = store(state.clients, last.memory, writers, last.cohort.data, last.cohort.execution)

    metrics = {**proposed.metrics, **last.combined.metrics, **last.tally, "applied": applied}
    for name in ("bytes_down", "bytes_up"):
        metrics[name] = jax.tree.map(lambda *counts: sum(counts), *(inbox.tally[name] for inbox in inboxes))
    all_rejected = [(inbox.tally["rejected"] > 0) & (inbox.tally["replies"] == 0) for inbox in inboxes]
    metrics["diverged"] = jnp.stack(all_rejected).any() | (accepted & ~finite)
    if undeclared := sorted(set(metrics) - set(state.metrics)):
        raise UsageError(f"The method reports {undeclared} without declaring them. Add them to its `metrics`.")
    metrics = trees.cast_like(metrics, state.metrics)
    return State(params, model_state, server, clients, state.round + 1, metrics, state.stage, state.design)


def initial_metrics(*names: str) -> dict[str, Any]:
    """The metrics of a state that has played no round: the engine's counts, and a zero for each name."""
    return {
        **{name: jnp.zeros((), float) for name in names},
        **{name: jnp.zeros((), jnp.int32) for name in _COUNTS},
        **{name: jnp.zeros((), bool) for name in ("applied", "diverged")},
        **{name: ByteCount.of(0, 0) for name in ("bytes_down", "bytes_up")},
    }


def _replies_needed(state: State, cohort: Cohort, channel: Channel) -> int:
    """The fewest replies with which the round counts, after refusing a cohort that cannot work."""
    data = cohort.data
    if data.storage == "host":
        raise UsageError("Data on the host is streamed by simulate. For rounds by hand, keep it on the devices.")
    if table := jax.tree.leaves(state.clients):
        if len(table[0]) != (data.num_clients if data.resident is None else len(data.resident)):
            raise UsageError(
                f"The state was made for {len(table[0])} clients, and the data has {data.num_clients}. "
                "Call algorithm.init with this data, stored as it is now."
            )
        if cohort.repeats:
            raise UsageError("This method's clients keep state, so none may appear twice in a cohort.")
    if channel.aggregator is None:
        return cohort.quorum
    if cohort.size < channel.aggregator.min_replies:
        raise UsageError(
            f"{channel.aggregator.name} needs a cohort of at least {channel.aggregator.min_replies}; "
            f"got {cohort.size}. Sample more clients, or assume fewer attackers."
        )
    return max(cohort.quorum, channel.aggregator.min_replies)


def _upload(reply: Reply, client: Client, channel: Channel) -> dict[Role, PyTree]:
    """The reply as it arrives."""
    payload = reply.payload()
    channel.check_covers(payload)
    for position, stage in enumerate(channel.uplink):
        for index, role in enumerate(Role):
            if role in payload and role in stage.covers:
                key = derive(client.key, Purpose.UPLINK, position, index)
                payload[role] = stage.apply(payload[role], client.replace(key=key))
    return payload


def _to_stack(payload: dict[Role, PyTree], client: Client, channel: Channel) -> dict[Role, PyTree]:
    """The part of a reply that the server needs one by one."""
    if channel.aggregator is None and callable(channel.keep_replies):
        return channel.keep_replies(_as_reply(payload), client).payload()
    return payload if channel.keep_replies or channel.aggregator is not None else {}


def _as_reply(payload: dict[Role, PyTree]) -> Reply:
    return Reply(**{role.value: tree for role, tree in payload.items()})


def _divide(tree: PyTree, total: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: trees.safe_divide(leaf, total), tree)
