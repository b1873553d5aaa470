"""The clients' half of an exchange: each hears its message, replies and packs, and the packets are added up."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import costly
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort, Participation
from fedjax_lib.core.exchange.messages import Channel, Reply
from fedjax_lib.core.exchange.roles import AVERAGED, Payload, Role
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import UPLINK, Packet, pack
from fedjax_lib.core.placement.balancing import is_worth_moving
from fedjax_lib.core.placement.map_clients import Results, map_clients
from fedjax_lib.core.step.client import Client, Work

Memory = dict[str, PyTree]
Send = Callable[[State, Client], PyTree]
Respond = Callable[[PyTree, Client], tuple[Reply, Memory]]


class Sums(NamedTuple):
    """What is added up chunk by chunk. Averaged roles count by their weight, and metrics by their examples."""

    payload: Payload
    by_cluster: Payload | None
    notes: dict[str, PyTree]
    metrics: dict[str, Any]
    examples: jax.Array


class Rows(NamedTuple):
    """What is kept of each member's packet. Its `size` is None where all have the same."""

    weight: jax.Array
    cluster_weights: jax.Array | None
    heaviest: jax.Array | None
    finite: jax.Array
    size: jax.Array | None
    lost: jax.Array | None
    payload: PyTree
    notes: PyTree


class Collection(NamedTuple):
    """The cohort's packets, the members' next memory, the payload's shapes before any stage, and the traffic."""

    sums: Sums
    rows: Rows
    memory: PyTree
    shapes: Payload
    bytes_down: ByteCount
    bytes_up: ByteCount


def collect(
    state: State, cohort: Cohort, participation: Participation, send: Send, respond: Respond, channel: Channel
) -> Collection:
    """Visit the members of `participation` that respond."""
    seen: dict[str, Any] = {}  # What tracing finds, which is the same for every member.

    def visit(turn: tuple[Participation, Any], state: State, data: FederatedData, chunked: bool) -> Results:
        member, answered = turn
        client, for_stages = _client(member, state, data, cohort.work, chunked)
        message = send(state, client)
        reply, memory = answered or respond(message, client)
        channel.check_covers(payload := reply.payload())
        packet = Packet(payload, channel.weight(client), channel.heaviest(data), metrics=reply.metrics)
        untouched = all(stage.covers.isdisjoint(payload) for stage in channel.uplink)
        packet = packet.replace(places=cohort.size, size=reply.wire_bytes if untouched else None)
        packet, kept, finite = pack(channel.uplink, packet, client, for_stages or {}, state.server.get(UPLINK, {}))
        memory = memory if for_stages is None else {**memory, UPLINK: kept}

        size = packet.wire_bytes
        seen["shapes"] = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), payload)
        seen.update(down=trees.size_in_bytes(message), up=size)
        finite &= trees.all_finite((packet.payload, packet.notes, packet.metrics, memory))
        sums, row = _contribution(packet, finite, state, client, channel)
        return Results(sums, row._replace(size=None if isinstance(size, int) else jnp.uint32(size)), memory)

    colluding = any(stage.collude for stage in channel.uplink)
    answers = _after_collusion(state, cohort, participation, send, respond, channel) if colluding else None
    sums, rows, memory = _spread(visit, (participation, answers), participation, state, cohort)
    # With these kept, a derivative goes back through the server's update without training the cohort once more.
    sums, numbers = costly((sums, rows._replace(payload=None, notes=None)))
    up = ByteCount.of(participation.responds.sum(), seen["up"]) if rows.size is None else ByteCount.total(rows.size)
    rows = numbers._replace(payload=rows.payload, notes=rows.notes)
    return Collection(sums, rows, memory, seen["shapes"], ByteCount.of(participation.asked.sum(), seen["down"]), up)


def _contribution(
    packet: Packet, finite: jax.Array, state: State, client: Client, channel: Channel
) -> tuple[Sums, Rows]:
    """One member's term of the sums, and its row. A packet that is lost or not finite is zeros, of no weight."""
    sent = packet.payload, packet.notes, packet.metrics
    usable = finite if packet.lost is None else finite & ~packet.lost
    payload, notes, metrics = jax.tree.map(lambda leaf: jnp.where(usable, leaf, jnp.zeros_like(leaf)), sent)
    weight = jnp.where(usable, jnp.asarray(packet.weight, float), 0)
    examples, notes = jnp.where(weight > 0, client.size, 0).astype(weight.dtype), trees.scale(notes, weight > 0)

    streamed = sorted(AVERAGED & {*payload}) if channel.aggregator is None else ()
    sums = {role: trees.scale(trees.widen(payload[role]), weight) for role in streamed}
    within = channel.membership and channel.membership(state, client, Reply.of(payload)).astype(weight.dtype)
    by_cluster = None if within is None else jax.vmap(trees.scale, (None, 0))(sums, within)
    if Role.STATISTICS in payload:
        sums[Role.STATISTICS] = trees.scale(payload[Role.STATISTICS], weight > 0)
    return Sums(sums, by_cluster, notes, trees.scale(trees.widen(metrics), examples), examples), Rows(
        weight=weight,
        cluster_weights=None if within is None else weight * within,
        heaviest=jnp.asarray(packet.heaviest, float) if channel.uplink else None,
        finite=finite,
        size=None,
        lost=None if packet.lost is None else jnp.where(packet.lost, jnp.asarray(packet.weight, float), 0),
        payload=_to_stack(payload, client, channel),
        notes=notes if any(stage.needs_rows for stage in channel.uplink) else None,
    )


def _to_stack(payload: Payload, client: Client, channel: Channel) -> Payload:
    """The part of a reply that the server needs one by one."""
    if channel.aggregator is None and callable(channel.keep_replies):
        return channel.keep_replies(Reply.of(payload), client).payload()
    return payload if channel.keep_replies or channel.aggregator is not None else {}


def _after_collusion(
    state: State, cohort: Cohort, participation: Participation, send: Send, respond: Respond, channel: Channel
) -> tuple[Reply, Memory]:
    """Every member's reply and memory, made ahead so that forged replies pass the stages and checks like any other."""

    def visit(member: Participation, state: State, data: FederatedData, chunked: bool) -> Results:
        client, _ = _client(member, state, data, cohort.work, chunked)
        answer = respond(send(state, client), client)
        return Results(stacked=(answer, jnp.where(trees.all_finite(answer), channel.weight(client), 0)))

    (replies, memory), weights = _spread(visit, participation, participation, state, cohort).stacked
    own, where_usable = replies.payload(), partial(jax.vmap(trees.select), weights > 0)
    rows = where_usable(own, trees.zeros_like(own))
    for stage in channel.uplink:
        rows = stage.collude(rows, weights, cohort) if stage.collude else rows
    return replies.replace(**{role.value: tree for role, tree in where_usable(rows, own).items()}), memory


def _spread(
    visit: Callable[..., Results], members: PyTree, participation: Participation, state: State, cohort: Cohort
) -> Results:
    """A client without a memory is free to train on any device."""
    data, clients = cohort.data, cohort.clients
    movable = clients if not jax.tree.leaves(state.clients) and is_worth_moving(data, cohort.size) else None
    full = cohort.law.kind != "poisson" and cohort.faults is None
    return map_clients(
        visit,
        members,
        participation.steps,
        data.homes(clients),
        state,
        data,
        cohort.execution,
        movable=movable,
        mostly_present=full,
    )


def _client(
    member: Participation, state: State, data: FederatedData, work: Work, chunked: bool
) -> tuple[Client, PyTree]:
    """A member as the method sees it, and its memory for the uplink's stages."""
    memory = trees.take(state.clients, data.slot(member.clients))
    for_stages = memory.pop(UPLINK, None)
    client = Client(member.clients, member.keys, state.round, memory, data, work, member.steps, chunked, member.steps)
    return client, for_stages
