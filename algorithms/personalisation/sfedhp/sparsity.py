"""A smooth penalty that drives weights near zero, and what leaving those out saves in a message."""

import math

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees


@jax.custom_jvp
def _log_cosh(x: jax.Array) -> jax.Array:
    return jnp.logaddexp(x, -x) - math.log(2)


_log_cosh.defjvps(lambda change, _, x: change * jnp.tanh(x))  # Cheaper than the derivative of the above.


def smooth_l1(tree: fj.PyTree, rho: fj.Scalar) -> jax.Array:
    """`rho * sum log cosh(x / rho)`, which is within `rho log 2` of `|x|` for each entry."""
    return rho * jnp.asarray(sum(jnp.sum(_log_cosh(leaf / rho)) for leaf in jax.tree.leaves(trees.widen(tree))))


def pruned(tree: fj.PyTree, threshold: fj.Scalar) -> fj.PyTree:
    """`tree` with zeros for its entries that are smaller than `threshold`."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.abs(leaf) < threshold, 0, leaf), tree)


def sparse_bytes(tree: fj.PyTree) -> jax.Array:
    """The size of `tree` as a bitmap and its nonzero values, or as it is if that is smaller."""
    leaves = jax.tree.leaves(tree)
    bitmap = -(-sum(leaf.size for leaf in leaves) // 8)
    values = sum(jnp.sum(leaf != 0, dtype=jnp.uint32) * leaf.dtype.itemsize for leaf in leaves)
    return jnp.minimum(bitmap + values, jnp.uint32(trees.size_in_bytes(tree)))
