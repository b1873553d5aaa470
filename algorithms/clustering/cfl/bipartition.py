"""Cutting a set of clients in two by the directions of their updates."""

from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees

Linkage = Literal["single", "complete"]


def similarities(updates: fj.PyTree) -> jax.Array:
    """The cosine of each pair of rows. That of a row of zeros is 0."""
    rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(trees.widen(updates))]
    products = jnp.asarray(sum(jnp.matmul(leaf, leaf.T, precision="highest") for leaf in rows))
    norms = trees.safe_sqrt(jnp.diagonal(products))
    return trees.safe_divide(products, jnp.outer(norms, norms))


def bipartition(similarity: jax.Array, members: jax.Array, linkage: Linkage = "single") -> jax.Array:
    """Merge the most similar sets of `members` until two remain, and return the one without the first member.

    Two sets are as similar as their closest pair under "single" linkage, which minimises the largest similarity
    across the cut, and as their farthest under "complete" linkage.
    """
    places = jnp.arange(len(members))
    link = jnp.maximum if linkage == "single" else jnp.minimum

    def merge(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        links, leaders = carry
        leads = members & (leaders == places)
        pairs = leads & leads[:, None] & (places[:, None] < places)
        kept, gone = jnp.divmod(jnp.argmax(jnp.where(pairs, links, -jnp.inf)), len(members))
        merged = link(links[kept], links[gone])
        return links.at[kept].set(merged).at[:, kept].set(merged), jnp.where(leaders == gone, kept, leaders)

    _, leaders = fj.repeat(jnp.maximum(members.sum() - 2, 0), len(members), merge, (similarity, places))
    return members & (leaders != jnp.argmax(members))
