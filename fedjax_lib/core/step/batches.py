"""The loop over a client's batches, in the form that suits the platform."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import most, repeat
from fedjax_lib.core.base.platforms import on_accelerator
from fedjax_lib.core.base.types import Batch, Count, PyTree, T
from fedjax_lib.core.data import nested_fields
from fedjax_lib.core.kernels.gram import GramForm

_SHORTEST_BLOCK = 4
_NEARLY_ALL = 0.75


class Batches(NamedTuple):
    """The batches that one client is to read.

    Attributes:
        locate: `(step) -> (rows, mask)`. The mask of a step past the last is all false.
        read: `(rows, mask) -> batch`.
        steps: How many there are.
        bound: The most that any client has.
        typical: How many a client of the mean size has; 0 if that is unknown.
        chunked: Whether other clients run beside this one.
    """

    locate: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    read: Callable[[jax.Array, jax.Array], Batch]
    steps: jax.Array
    bound: int
    typical: int
    chunked: bool


def fold(step: Callable[[T, Batch], T], carry: T, batches: Batches) -> T:
    """`carry` after a `step` on each batch. A chunk moves in step until its busiest client is done.

    An accelerator must wait for its host to learn whether a loop goes on. So there a loop has a fixed length, and its
    last steps may be padding: all the steps where clients are alike, and else a block of them at a time.
    """
    longest = most(batches.steps) if batches.chunked else batches.steps
    alike = batches.typical > _NEARLY_ALL * batches.bound
    if not on_accelerator():
        return _block(step, carry, batches, 0, longest, batches.bound, padded=batches.chunked, shuffle_once=alike)

    length = batches.bound if alike else min(batches.bound, max(_SHORTEST_BLOCK, batches.typical // 4))

    def play_block(index: Count, carry: T) -> T:
        return _block(step, carry, batches, index * length, length, length, padded=True, shuffle_once=True)

    if length == batches.bound:
        return play_block(0, carry)
    return repeat(most(-(-longest // length)), -(-batches.bound // length), play_block, carry)


def _block(
    step: Callable[[T, Batch], T],
    carry: T,
    batches: Batches,
    first: Count,
    times: Count,
    bound: int,
    *,
    padded: bool,
    shuffle_once: bool,
) -> T:
    """Take `times` steps, at most `bound`, from step `first` on."""
    bound = max(bound, 1)
    places = jax.vmap(batches.locate)(first + jnp.arange(bound, dtype=jnp.int32)) if shuffle_once else None

    def batch_at(index: jax.Array) -> tuple[Batch, jax.Array | None]:
        batch = batches.read(*(batches.locate(first + index) if places is None else trees.take(places, index)))
        return _filled(batch) if padded else (batch, None)

    form = GramForm(step, carry, jax.eval_shape(batch_at, jax.ShapeDtypeStruct((), jnp.int32))[0], bound)

    def take_step(index: jax.Array, now: PyTree) -> PyTree:
        return form.step(now, index, *batch_at(index))

    return form.finish(repeat(times, bound, take_step, form.start(), innermost=True))


def skipping_padding(step: Callable[[T, Batch], T]) -> Callable[[T, Batch], T]:
    """Make `step` change nothing on a batch that is all padding."""

    def guarded(carry: T, batch: Batch) -> T:
        batch = nested_fields(batch)
        if "mask" not in batch:
            return step(carry, {**batch, "mask": jnp.ones(len(jax.tree.leaves(batch)[0]), bool)})
        batch, real = _filled(batch)
        return trees.select(real, step(carry, batch), carry)

    return guarded


def _filled(batch: Batch) -> tuple[Batch, jax.Array]:
    """The batch, and whether any row is real. If none is, all count, because statistics of no rows are NaN."""
    mask = jnp.asarray(batch["mask"], bool)
    real = mask.any()
    return {**batch, "mask": mask | ~real}, real
