"""The stages between a client's reply and the server: attacks, compression, privacy, masking and loss.

A stage has a client's half, `pack`, and may have a server's half, `unpack`. Replies are packed in the order of the
stages' positions, then summed, and the sum is unpacked in the reverse order.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Record, static
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort, Participation
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.sampling import Sampler
from fedjax_lib.core.step.client import Client

UPLINK = "uplink"
"""The entry of `state.server`, and of a client's memory, that holds the stages' own state by their names."""


class Position(enum.IntEnum):
    """Where a stage stands. The central clip follows compression, so that its bound holds for what is sent."""

    ATTACK = enum.auto()
    ALTER = enum.auto()
    LOCAL_NOISE = enum.auto()
    COMPRESS = enum.auto()
    CLIP = enum.auto()
    MASK = enum.auto()
    LINK = enum.auto()


class Packet(Record):
    """One reply on its way.

    Attributes:
        payload: What the method uploads, by role.
        weight: What its averaged roles are multiplied by in the sum.
        heaviest: A public bound on any client's weight.
        notes: What stages add, by name. Notes travel, and are summed as they are, in their own dtype.
        sizes: The bytes of a role or a note, where its arrays misstate them.
        metrics: Numbers for the simulator's records, averaged over examples. They do not travel.
        memory: What the client keeps for the running stage.
        server: What the server keeps for the running stage.
        places: The size of the cohort.
        size: The bytes of the whole, where its parts misstate them.
        lost: On a link that loses packets, whether this one never arrives. Its client then keeps its old state.
    """

    payload: Payload
    weight: jax.Array
    heaviest: Any
    notes: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    memory: PyTree = None
    server: PyTree = None
    places: Any = 1
    size: Any = None
    lost: Any = None

    @property
    def wire_bytes(self) -> Any:
        if self.size is not None:
            return self.size
        parts: dict[Any, PyTree] = {**self.payload, **self.notes}
        return sum(self.sizes.get(name, trees.size_in_bytes(part)) for name, part in parts.items())


class Arrivals(Record):
    """The sum of an exchange's packets. The method gets `sums / weight`, and the plain sum of the statistics.

    Attributes:
        sums: The weighted sum of each averaged role, in floats, and the sum of the statistics. Under an aggregator,
            only the statistics.
        notes: The sum of each note.
        weight: The sum of the weights.
        heaviest: The packets' bound on a weight.
        share: That sum as a fraction of the population's.
        accepted: Whether there were enough replies for the round to count.
        aborted: Whether a protocol failed, so that the round does not count whatever `accepted` says.
        rounding: A bound on the Euclidean distance by which encoding may have moved one weighted reply.
        note_rows: The notes with one row a member, if a stage `needs_rows`.
        counts: Of replies, faults, steps and bytes.
        metrics: The means of the packets' metrics, and any that the server's halves add.
        state: The state before this exchange.
        cohort: Who was asked.
        participation: Which of them answered.
        lost: On a link that loses packets, the weight of each member's if it did not arrive, and else 0.
        key: The running stage's key for this round.
        server: What the server keeps for the running stage.
        secret: Whether a stage counts on the cohort's staying secret, and none has given it away so far.
    """

    sums: Payload
    notes: dict[str, PyTree]
    weight: jax.Array
    heaviest: Any
    share: jax.Array
    accepted: jax.Array
    note_rows: dict[str, PyTree] | None
    counts: dict[str, Any]
    metrics: dict[str, Any]
    state: State
    cohort: Cohort
    participation: Participation
    aborted: Any = False
    rounding: Any = 0.0
    lost: Any = None
    key: Any = None
    server: PyTree = None
    secret: bool = static(default=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Uplink:
    """Something that happens to a reply on its way. A simple stage needs only a name and `apply`.

    Attributes:
        name: For messages, and the key of its state.
        apply: `(tree, client) -> tree`, called for each role that it covers, with a `client.key` of its own.
            Bytes are counted from what it returns.
        covers: The roles that it acts on.
        protects: Whether it makes a guarantee, which a role that it does not cover would void. A method
            that uploads such a role is then refused.
        position: Its place among the stages. Those of one position keep the order in which they were given.
        pack: `(packet, client) -> packet`, after `apply`, for a stage that needs the whole reply or has state.
        collude: `(rows, weights, cohort) -> rows`, for attackers who see the others' replies. It comes before every
            stage's `apply`. `rows` is the payload with one row a member; zeros and weight 0 without a usable reply.
        unpack: `(arrivals) -> arrivals`.
        needs_rows: Whether `unpack` needs the notes one by one.
        hides_replies: Whether the server may learn only the sum, so that a rule which reads replies is refused.
        on_host: Whether `unpack` calls the host, so that the round cannot be exported.
        client_state: `(payload, data) ->` a client's first memory, given a payload of zeros.
        server_state: Likewise the server's first state. What `unpack` makes of it is kept even if the round does
            not count, since the replies have been sent all the same.
        metrics: The names of the numbers that its halves report.
        check: `(method)`, called when a method is built, to refuse one for which it is unsound.
        audit: `(method, state, inbox)`, called while the usual round is traced, to refuse a server that reads what
            it must not. A method of several stages cannot be audited, and is refused.
        horizon: The last round that may be played with it.
        report: `(its server state, state, data) ->` figures that the host computes, such as epsilon.
        secret_sampler: `(rate) ->` the default sampler, for a stage whose guarantee gains from secret cohorts.
    """

    name: str
    apply: Callable[[PyTree, Client], PyTree] | None = None
    covers: frozenset[Role] = frozenset({Role.DELTA})
    protects: bool = False
    position: Position = Position.ALTER
    pack: Callable[[Packet, Client], Packet] | None = None
    collude: Callable[[Payload, jax.Array, Cohort], Payload] | None = None
    unpack: Callable[[Arrivals], Arrivals] | None = None
    needs_rows: bool = False
    hides_replies: bool = False
    on_host: bool = False
    client_state: Callable[[Payload, FederatedData], PyTree] | None = None
    server_state: Callable[[Payload, FederatedData], PyTree] | None = None
    metrics: tuple[str, ...] = ()
    check: Callable[[Any], None] | None = None
    audit: Callable[[Any, State, Any], None] | None = None
    horizon: int | None = None
    report: Callable[[PyTree, State, FederatedData], dict[str, float]] | None = None
    secret_sampler: Callable[[float], Sampler] | None = None

    @property
    def has_state(self) -> bool:
        return self.client_state is not None or self.server_state is not None


def pack(
    stages: Sequence[Uplink], packet: Packet, client: Client, memory: dict[str, PyTree], server: dict[str, PyTree]
) -> tuple[Packet, dict[str, PyTree], jax.Array]:
    """The packet as it leaves, the client's next memory for the stages, and whether all that was masked was finite."""
    memory, finite = dict(memory), jnp.ones((), bool)
    for stage in stages:
        key = derive(client.key, Purpose.UPLINK, *_address(stages, stage))
        if stage.position is Position.MASK:
            finite &= trees.all_finite((packet.payload, packet.notes))
        if stage.apply is not None:
            changed = {
                role: stage.apply(packet.payload[role], client.replace(key=derive(key, Purpose.UPLINK, index)))
                for index, role in enumerate(Role)
                if role in packet.payload and role in stage.covers
            }
            sizes = {name: size for name, size in packet.sizes.items() if name not in changed}
            packet = packet.replace(payload=packet.payload | changed, sizes=sizes)
        if stage.pack is not None:
            own = packet.replace(memory=memory.get(stage.name), server=server.get(stage.name))
            packet = stage.pack(own, client.replace(key=key))
            if stage.name in memory:
                memory[stage.name] = trees.cast_like(packet.memory, own.memory)
    return packet, memory, finite


def unpack(stages: Sequence[Uplink], arrivals: Arrivals) -> tuple[Arrivals, dict[str, PyTree]]:
    """What the method gets, and the server's next state for the stages."""
    server = dict(arrivals.state.server.get(UPLINK, {}))
    for stage in reversed(stages):
        if stage.unpack is not None:
            key = derive(arrivals.cohort.server_key(arrivals.state.round), Purpose.UPLINK, *_address(stages, stage))
            arrivals = stage.unpack(arrivals.replace(key=key, server=server.get(stage.name)))
            if stage.name in server:
                server[stage.name] = arrivals.server
    return arrivals, server


def _address(stages: Sequence[Uplink], stage: Uplink) -> tuple[int, int]:
    """What a stage's keys depend on. A stage of another kind, added or taken away, changes none of them."""
    return stage.position, [each for each in stages if each.position is stage.position].index(stage)
