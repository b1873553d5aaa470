"""Arithmetic on pytrees. A result keeps the dtypes of the first tree."""

import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from fedjax_lib.core.base.platforms import on_accelerator
from fedjax_lib.core.base.types import PyTree, Scalar

__all__ = [
    "add",
    "all_finite",
    "cast_like",
    "clip",
    "dot",
    "held",
    "mean_of_rows",
    "put",
    "safe_divide",
    "scale",
    "select",
    "size_in_bytes",
    "subtract",
    "take",
    "zeros_like",
]
SMALL_LEAF = 2**16
"""With fewer entries than this, a pass over an array costs less than a further kernel."""
_SMALL_ON_CPU = 2**12


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def add(tree: PyTree, other: PyTree, times: Scalar = 1) -> PyTree:
    """`tree + times * other`."""
    return jax.tree.map(lambda a, b: (a + times * b).astype(a.dtype), tree, other)


def subtract(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: (a - b).astype(a.dtype), tree, other)


def scale(tree: PyTree, factor: Scalar) -> PyTree:
    return jax.tree.map(lambda leaf: (factor * leaf).astype(leaf.dtype), tree)


def widen(tree: PyTree) -> PyTree:
    """Floats of at least 32 bits, in which sums are safe."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)), tree)


def cast_like(tree: PyTree, template: PyTree) -> PyTree:
    """Give `tree` the dtypes of `template`, rounding where those are whole numbers."""

    def cast(leaf: ArrayLike, like: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if leaf.dtype == like.dtype and not jax.typeof(leaf).weak_type:
            return leaf
        rounds = is_float(leaf) and not is_float(like)
        return (jnp.round(leaf) if rounds else leaf).astype(like.dtype)

    return jax.tree.map(cast, tree, template)


def dot(tree: PyTree, other: PyTree) -> jax.Array:
    products = jax.tree.map(lambda a, b: jnp.sum(a * b), widen(tree), widen(other))
    return jnp.asarray(sum(jax.tree.leaves(products)))


def mean_of_rows(rows: PyTree, weights: jax.Array) -> PyTree:
    """The weighted mean over the first axis, in the rows' dtypes; zeros if there is no weight."""
    shares = safe_divide(weights, weights.sum())
    return cast_like(jax.tree.map(lambda leaf: jnp.tensordot(shares, leaf, 1, precision="highest"), rows), rows)


def clip(tree: PyTree, max_norm: Scalar) -> PyTree:
    """Shrink `tree` to a Euclidean norm of at most `max_norm`. The gradient is finite at zero."""
    return scale(tree, max_norm / jnp.sqrt(jnp.maximum(dot(tree, tree), max_norm**2)))


def select(condition: jax.Array | bool, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`chosen` if `condition` holds. Leaves that both trees share pass through at no cost."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def take(tree: PyTree, index: ArrayLike | tuple[ArrayLike, ...]) -> PyTree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[index].get(mode="clip"), tree)


def put(tree: PyTree, index: jax.Array, rows: PyTree, *, distinct: bool = False) -> PyTree:
    """Write rows of every leaf. A row whose index is past the end is not written.

    `distinct` promises that no row is written twice. Without that, a GPU must write them one by one to repeat itself.
    """

    def write(leaf: jax.Array, new: ArrayLike) -> jax.Array:
        places = jnp.where(index < len(leaf), index, len(leaf) + jnp.arange(len(index))) if distinct else index
        return jnp.asarray(leaf).at[places].set(new, mode="drop", unique_indices=distinct)

    return jax.tree.map(write, tree, rows)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no entry is NaN or infinite. A large leaf is tested fastest by its sum, and fails if that overflows."""
    leaves = [widen(leaf) for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    # Small leaves share a kernel, which an accelerator launches once and a CPU compiles once.
    limit = SMALL_LEAF if on_accelerator() else min(SMALL_LEAF, _SMALL_ON_CPU)
    sums = [jnp.sum(leaf) if leaf.size >= limit else leaf for leaf in leaves]
    return jnp.isfinite(jnp.concatenate([jnp.zeros(0), *(each.ravel() for each in sums)])).all()


def is_float(leaf: PyTree) -> bool:
    """Of an array, or of anything that describes one."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def safe_divide(numerator: Scalar, denominator: ArrayLike) -> jax.Array:
    """The quotient, taking a denominator of zero as one, so that no NaN reaches a gradient."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def safe_sqrt(value: jax.Array) -> jax.Array:
    """The square root, with a gradient of zero in place of infinity at zero."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def held(tree: PyTree) -> PyTree:
    """A constant to the gradient of the loss that it is in. Unlike `stop_gradient`, it keeps hypergradients whole."""
    return jax.tree.map(_held, tree)


@jax.custom_jvp
def _held(leaf: PyTree) -> PyTree:
    return leaf


# The rule returns the leaf itself, so the mark is gone by the time that anything differentiates the gradient.
_held.defjvp(lambda leaf, _: (leaf[0], SymbolicZero(jax.typeof(leaf[0]).to_tangent_aval())), symbolic_zeros=True)
