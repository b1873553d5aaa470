"""What all aggregation protocols share as uplink transforms: clients encode, a protocol sums, the server decodes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.roles import AVERAGED, Role
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import Arrivals, Position, Uplink, Upload
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError
from fedjax_lib.secure.encoding import FixedPoint, weighted


class Summed(NamedTuple):
    """How a protocol ended. `bytes_up` is all that clients sent, and `bytes_down` what the server sent for it."""

    words: list[jax.Array]
    aborted: jax.Array
    bytes_up: ByteCount
    bytes_down: ByteCount


Summation = Callable[[Arrivals, list[jax.Array]], Summed]
"""A protocol. It gets the words with one row a member if it runs on the host, and else their sum."""


def masking_transform(
    name: str, encoding: FixedPoint, summation: Summation, *, room: int, on_host: bool, aborts: bool = True
) -> Uplink:
    """The transform of a protocol in which a sum may reach `room` in magnitude."""

    def pack(upload: Upload, client: Client) -> Upload:
        contents = weighted(upload.payload, upload.notes, trees.safe_divide(upload.weight, upload.heaviest))
        encoded, clipped = encoding.encode(contents, client.key)
        metrics = {**upload.metrics, "out_of_range": clipped.astype(float)}
        sizes = {name: trees.size_in_bytes(encoded.words)}  # Carries travel only in a round that needs them.
        return upload.replace(payload={}, notes={name: encoded}, sizes=sizes, metrics=metrics)

    def unpack(arrivals: Arrivals) -> Arrivals:
        _require_room(name, encoding, arrivals.cohort.size, room)
        encoded = arrivals.notes[name]
        summed, carries = _sums(summation, _with_stand_ins(arrivals) if aborts else arrivals, name)
        total = encoded.replace(words=summed.words, carries=carries)
        payload, notes, weight = encoding.decode(jax.tree.map(lambda words: jnp.where(summed.aborted, 0, words), total))
        # Without replies the bound reads 0, and noise that is scaled by `rounding` must not show that.
        heaviest = jnp.where(arrivals.heaviest > 0, arrivals.heaviest, 1)
        bytes_down = jax.tree.map(jnp.add, arrivals.counts["bytes_down"], summed.bytes_down)
        secret = arrivals.secret and not (aborts and arrivals.lost is not None)  # Some clients lose more than others.
        return arrivals.replace(
            sums={role: trees.scale(tree, heaviest) if role in AVERAGED else tree for role, tree in payload.items()},
            notes=notes,
            note_rows=None,
            weight=weight * heaviest,
            rounding=arrivals.rounding + encoding.rounding(encoded) * heaviest,
            aborted=arrivals.aborted | summed.aborted,
            secret=secret,
            counts={**arrivals.counts, "bytes_up": summed.bytes_up, "bytes_down": bytes_down},
            metrics={**arrivals.metrics, "aborted": summed.aborted.astype(float)},
        )

    return Uplink(
        name,
        covers=frozenset(Role),
        protects=True,
        position=Position.MASK,
        pack=pack,
        unpack=unpack,
        needs_rows=on_host,
        traits=frozenset({Trait.HIDES_REPLIES, Trait.RUNS_ON_THE_HOST} if on_host else {Trait.HIDES_REPLIES}),
        metrics=("out_of_range", "aborted"),
    )


def _with_stand_ins(arrivals: Arrivals) -> Arrivals:
    """Whether a protocol aborts depends on how many take part, and so would give a secret cohort away.

    The clients who hold its empty places therefore take part too, and send zeros.
    """
    if not arrivals.secret or arrivals.cohort.faults is None or arrivals.lost is not None:
        return arrivals
    return arrivals.replace(members=arrivals.cohort.participation(arrivals.state.round, every_place=True))


def _sums(summation: Summation, arrivals: Arrivals, name: str) -> tuple[Summed, list[jax.Array]]:
    """The sum of the words and that of the carries, with the traffic of both.

    To the protocol, a client whose upload is lost has dropped out. What was sent in vain still counts.
    """
    encoded = (arrivals.note_rows or arrivals.notes)[name]
    total = arrivals.notes[name]
    in_vain = ByteCount.of(0, 0)
    if arrivals.lost is not None:
        heard = arrivals.members.responds & (arrivals.lost == 0)
        arrived = ByteCount.of(heard.sum(), trees.size_in_bytes(total.words))
        in_vain = trees.subtract(arrivals.counts["bytes_up"], arrived)
        arrivals = arrivals.replace(members=arrivals.members.replace(responds=heard))
    first = summation(arrivals, encoded.words)
    first = first._replace(bytes_up=trees.add(first.bytes_up, in_vain))
    if not encoded.carries:
        return first, []

    def carry() -> Summed:
        return summation(arrivals.replace(key=derive(arrivals.key, Purpose.UPLINK)), encoded.carries)

    needed = (first.words[-1] > 0) & ~first.aborted
    second = jax.lax.cond(needed, carry, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(carry)))
    up = trees.add(first.bytes_up, second.bytes_up)
    down = trees.add(first.bytes_down, second.bytes_down)
    return Summed(first.words, first.aborted | second.aborted, up, down), second.words


def _require_room(name: str, encoding: FixedPoint, places: int, room: int) -> None:
    if places * encoding.largest > room:
        raise UsageError(
            f"{name} cannot sum {places} replies of {encoding.bits} bits without overflow. "
            f"Set its bits to {(room // places).bit_length()} or fewer, or sample fewer clients."
        )
