"""The clock of asynchronous training. It reads no model, so a whole buffer's events are known before anyone trains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.exchange.cohort import Participation


class Pending(fj.Record):
    """A table with a row for each client that has a model and has not yet delivered its change.

    Attributes:
        clients: Their ids; `NOBODY` in a free row.
        left: The seconds until each arrives. Unlike a running clock, these keep their precision.
        versions: The server's steps before each was sent its model.
    """

    clients: jax.Array
    left: jax.Array
    versions: jax.Array

    @classmethod
    def empty(cls, rows: int) -> "Pending":
        return cls(jnp.full(rows, fj.NOBODY, jnp.int32), jnp.zeros(rows), jnp.zeros(rows, jnp.int32))


class Timetable(NamedTuple):
    """What happens until the buffer is full.

    Attributes:
        queue: The cohort's ids, in the order in which they would be dispatched.
        contacted: Which of those are sent the model. They come first.
        rows: The row that each of those takes; `NOBODY` if none, as for a drop-out.
        arrivals: The rows that arrive, in order; `NOBODY` once nobody is in flight.
        arrived: What those rows held.
        seconds: The time until the last arrival.
        after: Who is in flight then.
    """

    queue: jax.Array
    contacted: jax.Array
    rows: jax.Array
    arrivals: jax.Array
    arrived: Pending
    seconds: jax.Array
    after: Pending


def timetable(
    pending: Pending,
    members: Participation,
    turns: jax.Array,
    version: jax.Array,
    slots: int,
    buffer_size: int,
    refills: int,
) -> Timetable:
    """Fill the free `slots` from the cohort, and play `buffer_size` arrivals. The first `refills` each free a slot.

    A member's turn takes its entry of `turns`. One that drops out is replaced at once.
    """
    busy = pending.clients != fj.NOBODY
    idle = members.asked & ~jnp.isin(members.clients, pending.clients)
    luck = jax.vmap(lambda key: jax.random.uniform(fj.derive(key, fj.Purpose.SAMPLING)))(members.keys)
    order = jnp.argsort(jnp.where(idle, luck, 1))
    queue, idle, willing, turns = trees.take((members.clients, idle, idle & members.responds, turns), order)

    ahead = jnp.cumsum(willing) - willing
    free_slots = slots - busy.sum()
    contacted = idle & (ahead < free_slots + refills)
    rows = jnp.where(contacted & willing, trees.take(jnp.argsort(busy).astype(jnp.int32), ahead), fj.NOBODY)
    pending = trees.put(pending, rows, Pending(queue, turns, jnp.full_like(queue, version)))
    # How many arrivals come before each row's dispatch.
    waits = trees.put(jnp.where(busy, 0, buffer_size), rows, jnp.maximum(ahead - free_slots + 1, 0))

    def event(carry: tuple[jax.Array, jax.Array], count: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        now, finishes = carry
        finishes = jnp.where(waits == count, now + pending.left, finishes)
        row = jnp.argmin(finishes).astype(jnp.int32)
        anyone = jnp.isfinite(finishes[row])
        return (jnp.where(anyone, finishes[row], now), finishes.at[row].set(jnp.inf)), jnp.where(anyone, row, fj.NOBODY)

    start = varying((jnp.zeros((), pending.left.dtype), jnp.full_like(pending.left, jnp.inf)))
    (now, finishes), arrivals = jax.lax.scan(event, start, jnp.arange(buffer_size))
    waiting = pending.replace(left=finishes - now)
    after = trees.select(jnp.isfinite(finishes), waiting, Pending.empty(len(finishes)))
    arrived = trees.select(arrivals != fj.NOBODY, trees.take(pending, arrivals), Pending.empty(buffer_size))
    return Timetable(queue, contacted, rows, arrivals, arrived, now, after)
