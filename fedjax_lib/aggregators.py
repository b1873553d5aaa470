"""Robust rules in place of the weighted mean.

They count every usable reply equally, because an attacker can report any size. Each role of a reply (the
delta, the model state, a control variate) is combined by itself, so that none is a way around the rule.
"""

import jax
import jax.numpy as jnp

from fedjax_lib.core import checks, trees
from fedjax_lib.core.messages import Aggregator
from fedjax_lib.core.types import PyTree

__all__ = ["krum", "median", "trimmed_mean"]


def median() -> Aggregator:
    """The median of each coordinate."""

    def combine(stacked: PyTree, weights: jax.Array) -> PyTree:
        return _middle(stacked, weights > 0, trim=(jnp.sum(weights > 0) - 1) // 2)

    return Aggregator("median", combine)


def trimmed_mean(attackers: int = 1) -> Aggregator:
    """The mean of each coordinate without its highest and lowest values.

    Args:
        attackers: How many values to leave out at each end.
    """
    checks.count("attackers", attackers, at_least=0)

    def combine(stacked: PyTree, weights: jax.Array) -> PyTree:
        return _middle(stacked, weights > 0, trim=attackers)

    return Aggregator(f"trimmed_mean(attackers={attackers})", combine, min_replies=2 * attackers + 1)


def krum(attackers: int = 1) -> Aggregator:
    """Of `m` replies, the one with the least squared distance to its `m - attackers - 2` nearest others.

    Args:
        attackers: How many replies may be hostile. The guarantee needs `m >= 2 * attackers + 3`.
    """
    checks.count("attackers", attackers, at_least=0)

    def combine(stacked: PyTree, weights: jax.Array) -> PyTree:
        usable, places = weights > 0, jnp.arange(len(weights))
        others = usable & (places != places[:, None])
        nearest_first = jnp.sort(jnp.where(others, _squared_distances(stacked), jnp.inf), axis=1)
        scores = jnp.sum(nearest_first, axis=1, where=places < usable.sum() - attackers - 2)
        return trees.take(stacked, jnp.lexsort((scores, ~usable))[0])

    return Aggregator(f"krum(attackers={attackers})", combine, min_replies=attackers + 3)


def _middle(stacked: PyTree, usable: jax.Array, trim: int | jax.Array) -> PyTree:
    """The mean of each coordinate's usable values, without the `trim` highest and lowest."""
    ranks = jnp.arange(len(usable))
    kept = (ranks >= trim) & (ranks < usable.sum() - trim)

    def middle(leaf: jax.Array) -> jax.Array:
        ordered = jnp.sort(jnp.where(usable, jnp.moveaxis(leaf, 0, -1), jnp.inf), axis=-1)
        return trees.safe_divide(jnp.sum(ordered, axis=-1, where=kept), kept.sum())

    return jax.tree.map(middle, stacked)


def _squared_distances(stacked: PyTree) -> jax.Array:
    # Differences, not a Gram matrix: its cancellation would drown the distances between close replies.
    def from_one(row: PyTree) -> jax.Array:
        squares = jax.tree.map(lambda a, b: jnp.sum((a - b).reshape(len(a), -1) ** 2, axis=1), stacked, row)
        return jnp.asarray(sum(jax.tree.leaves(squares)))

    return jax.lax.map(from_one, jax.lax.stop_gradient(stacked))
