"""Pooling as element-wise work on strided slices."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_LARGEST_WINDOW = 27


class Reduction(NamedTuple):
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    identity: float


# `jnp.maximum` would share the gradient between ties, where XLA's pooling gives it all to the first.
MAXIMUM = Reduction(lambda best, other: jnp.where((other > best) | jnp.isnan(other), other, best), -math.inf)
SUM = Reduction(jnp.add, 0.0)


def rule(reduction: Reduction, operand: jax.Array, **params: Any) -> jax.Array | None:
    """Stand in for `lax.reduce_window` over a small window."""
    window, strides = params["window_dimensions"], params["window_strides"]
    dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    if dilated or math.prod(window) > _LARGEST_WINDOW or not jnp.issubdtype(operand.dtype, jnp.floating):
        return None
    edges = [(before, after, 0) for before, after in params["padding"]]
    padded = lax.pad(operand, jnp.full((), reduction.identity, operand.dtype), edges)
    spans = [length - size + 1 for length, size in zip(padded.shape, window, strict=True)]
    if min(spans) < 1:
        return None
    views = [
        lax.slice(padded, starts, [start + span for start, span in zip(starts, spans, strict=True)], strides)
        for starts in itertools.product(*map(range, window))
    ]
    return functools.reduce(reduction.combine, views)
