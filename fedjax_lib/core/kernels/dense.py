"""The backward products of a dense layer on a small batch, which XLA's kernels are not made for."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_FUSED_BATCH = 12
_FUSED_BATCH_ON_ACCELERATOR = 20
_NARROW = 16
_SMALL_BATCH = 32
_LARGE_LAYER = 4096


def cpu_rule(left: jax.Array, right: jax.Array, **params: Any) -> jax.Array | None:
    """Stand in for `lax.dot_general` of two matrices, or of two stacks of them."""
    if _sums_over_a_batch(left, right, params, _SMALL_BATCH):
        narrow = left.ndim == 2 and len(left) <= _FUSED_BATCH and min(left.shape[1], right.shape[1]) <= _NARROW
        return _as_used(left, right, narrow, params)
    is_small = left.ndim == 2 and len(left) <= _SMALL_BATCH and right.size >= _LARGE_LAYER
    if is_small and _contracts(left, right, params, axis=-1):
        # The inputs' gradient. Transposing the batch is cheaper than transposing the weights.
        product = jnp.dot(right, lax.optimization_barrier(left.T), precision=params["precision"])
        return lax.optimization_barrier(product).T
    return None


def accelerator_rule(left: jax.Array, right: jax.Array, **params: Any) -> jax.Array | None:
    """Likewise. Memory bounds such a step, so a gradient that is never written saves more than its arithmetic costs."""
    if left.ndim == 2 and _sums_over_a_batch(left, right, params, _FUSED_BATCH_ON_ACCELERATOR):
        return _as_used(left, right, True, params)
    return None


def is_weight_gradient(equation: core.JaxprEqn) -> bool:
    """Whether an equation is what these rules make of `left.mT @ right`."""
    return equation.primitive.name == "jit" and equation.params["name"] == "_weight_gradient"


def _sums_over_a_batch(left: jax.Array, right: jax.Array, params: dict[str, Any], most_rows: int) -> bool:
    is_large = math.prod(params["results"][0].shape) >= _LARGE_LAYER
    return is_large and _contracts(left, right, params, axis=-2) and 0 < left.shape[-2] <= most_rows


def _contracts(left: jax.Array, right: jax.Array, params: dict[str, Any], axis: int) -> bool:
    """Whether two float32 matrices, or stacks of them, are multiplied along the same `axis` of both."""
    axes, batched = (tuple(map(tuple, pair)) for pair in params["dimension_numbers"])
    stack = tuple(range(left.ndim - 2))
    alike = 2 <= left.ndim == right.ndim and left.dtype == right.dtype == jnp.float32
    return alike and batched == (stack, stack) and axes == ((left.ndim + axis,),) * 2


def _as_used(left: jax.Array, right: jax.Array, fused: bool, params: dict[str, Any]) -> jax.Array:
    """The weights' gradient is built the way round that it will be used: a fused transpose is slow."""
    multiply = functools.partial(_weight_gradient, fused=fused, precision=params["precision"])
    return multiply(right, left).mT if params["then_transposed"] else multiply(left, right)


@functools.partial(jax.jit, static_argnames=("fused", "precision"))
def _weight_gradient(left: jax.Array, right: jax.Array, fused: bool, precision: Any) -> jax.Array:
    """`left.mT @ right`."""
    if fused:  # As a sum of outer products, the gradient fuses into the update.
        left, right = lax.optimization_barrier((left, right))
        return functools.reduce(jnp.add, (left[row, :, None] * right[row] for row in range(len(left))))
    # XLA's fast CPU kernel takes a product only once the transpose is made.
    return jnp.matmul(lax.optimization_barrier(left.mT), right, precision=precision)
