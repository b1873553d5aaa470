"""The backward products of a dense layer on a small batch, which XLA's CPU kernels are not made for."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FUSED_BATCH = 12
_NARROW = 16
_SMALL_BATCH = 32
_LARGE_LAYER = 4096


def rule(left: jax.Array, right: jax.Array, *, then_transposed: bool, **params: Any) -> jax.Array | None:
    """Stand in for `lax.dot_general` of two matrices, or of two stacks of them."""
    axes, batched = (tuple(map(tuple, pair)) for pair in params["dimension_numbers"])
    stack = tuple(range(left.ndim - 2))
    if batched != (stack, stack) or not 2 <= left.ndim == right.ndim or not left.dtype == right.dtype == jnp.float32:
        return None
    gradient_size = math.prod(params["results"][0].shape)
    if axes == ((len(stack),),) * 2 and 0 < left.shape[-2] <= _SMALL_BATCH and gradient_size >= _LARGE_LAYER:
        # The weights' gradient. It is built the way round that it will be used: a fused transpose is slow.
        multiply = functools.partial(_transposed_product, precision=params["precision"])
        return multiply(right, left).mT if then_transposed else multiply(left, right)
    if not stack and axes == ((1,), (1,)) and len(left) <= _SMALL_BATCH and right.size >= _LARGE_LAYER:
        # The inputs' gradient. Transposing the batch is cheaper than transposing the weights.
        product = jnp.dot(right, lax.optimization_barrier(left.T), precision=params["precision"])
        return lax.optimization_barrier(product).T
    return None


def _transposed_product(left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """`left.mT @ right`."""
    if left.ndim == 2 and len(left) <= _FUSED_BATCH and min(left.shape[1], right.shape[1]) <= _NARROW:
        # As a sum of outer products, a narrow layer's gradient fuses into the update.
        left, right = lax.optimization_barrier((left, right))
        return functools.reduce(jnp.add, (left[row, :, None] * right[row] for row in range(len(left))))
    # XLA's fast kernel takes a product only once the transpose is made.
    return jnp.matmul(lax.optimization_barrier(left.mT), right, precision=precision)
