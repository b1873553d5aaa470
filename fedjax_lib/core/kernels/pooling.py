"""Pooling as element-wise work on strided slices."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]
_LARGEST_WINDOW = 27


class Reduction(NamedTuple):
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    identity: float


# `jnp.maximum` would share the gradient between ties, where XLA's pooling gives it all to the first.
MAXIMUM = Reduction(lambda best, other: jnp.where((other > best) | jnp.isnan(other), other, best), -math.inf)
SUM = Reduction(jnp.add, 0.0)


def rule(reduction: Reduction, operand: jax.Array, **params: Any) -> jax.Array | None:
    """Stand in for `lax.reduce_window` over a small window."""
    window = params["window_dimensions"]
    strides = params["window_strides"]
    dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    if dilated or math.prod(window) > _LARGEST_WINDOW or not jnp.issubdtype(operand.dtype, jnp.floating):
        return None
    edges = [(before, after, 0) for before, after in params["padding"]]
    padded = lax.pad(operand, jnp.full((), reduction.identity, operand.dtype), edges)
    if any(length < size for length, size in zip(padded.shape, window, strict=True)):
        return None
    if reduction is MAXIMUM and window == strides:
        whole_tiles = [length // size * size for length, size in zip(padded.shape, window, strict=True)]
        return _tile_maximum(window, lax.slice(padded, [0] * padded.ndim, whole_tiles))
    return functools.reduce(reduction.combine, _views(padded, window, strides))


def _views(array: jax.Array, window: Shape, strides: Shape) -> list[jax.Array]:
    """For each place in the window, the entries at that place."""
    spans = [length - size + 1 for length, size in zip(array.shape, window, strict=True)]
    return [
        lax.slice(array, starts, [start + span for start, span in zip(starts, spans, strict=True)], strides)
        for starts in itertools.product(*map(range, window))
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tile_maximum(window: Shape, array: jax.Array) -> jax.Array:
    return functools.reduce(MAXIMUM.combine, _views(array, window, window))


@_tile_maximum.defjvp
def _tile_maximum_jvp(window: Shape, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Transposed, this is one broadcast and one select, where strided slices would each pad with zeros."""
    maximum = _tile_maximum(window, *primals)
    views = _views(primals[0], window, window)
    winner = jnp.zeros(maximum.shape, jnp.int8)
    for place, view in reversed(list(enumerate(views))):
        winner = jnp.where(view == maximum, place, winner)
    within = range(1, 2 * len(window), 2)
    across = range(0, 2 * len(window), 2)
    places = np.expand_dims(np.arange(len(views), dtype=np.int8).reshape(window), tuple(across))
    tiles = tangents[0].reshape([n for pair in zip(maximum.shape, window, strict=True) for n in pair])
    return maximum, jnp.where(jnp.expand_dims(winner, within) == places, tiles, 0).sum(tuple(within))
