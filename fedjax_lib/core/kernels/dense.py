"""The backward products of a dense layer on a small batch, which XLA's CPU kernels are not made for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FUSED_BATCH = 12
_NARROW = 16
_SMALL_BATCH = 32
_LARGE_LAYER = 4096


def rule(left: jax.Array, right: jax.Array, *, then_transposed: bool, **params: Any) -> jax.Array | None:
    """Stand in for `lax.dot_general` of two matrices."""
    contracted, (batched, _) = params["dimension_numbers"]
    if batched or (left.ndim, right.ndim) != (2, 2) or not left.dtype == right.dtype == jnp.float32:
        return None
    axes = tuple(map(tuple, contracted))
    narrow, wide = sorted((left.shape[1], right.shape[1]))
    if axes == ((0,), (0,)) and 0 < len(left) <= _FUSED_BATCH and narrow <= _NARROW and narrow * wide >= _LARGE_LAYER:
        # The gradient of a narrow layer's weights. As a sum of outer products it fuses into the update.
        # It is built the way round that it will be used, because a fused transpose is several times slower.
        return _outer_products(right, left).T if then_transposed else _outer_products(left, right)
    if axes == ((1,), (1,)) and len(left) <= _SMALL_BATCH and right.size >= _LARGE_LAYER:
        # The inputs' gradient. Transposing the batch is cheaper than transposing the weights.
        product = jnp.dot(right, lax.optimization_barrier(left.T), precision=params["precision"])
        return lax.optimization_barrier(product).T
    return None


def _outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = lax.optimization_barrier((left, right))
    return functools.reduce(jnp.add, (left[row, :, None] * right[row] for row in range(len(left))))
