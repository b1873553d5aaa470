"""Attacks that send another update than training gave."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtri

from fedjax_lib.attacks.attack import Attack, Attackers
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Key, PyTree, Scalar


def random_update(attackers: Attackers = 0.2, *, deviation: Scalar | Literal["own"] = 1.0, seed: int = 0) -> Attack:
    """Attackers send Gaussian noise, drawn anew in each round.

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        deviation: The noise's deviation, or "own" for that of the entries of the update that it replaces, as in
            Ditto's code.
        seed: Decides who attacks.
    """
    if isinstance(deviation, str):
        checks.choice("deviation", deviation, ["own"])
    else:
        checks.number("deviation", deviation, at_least=0)

    def forge(update: PyTree, key: Key) -> PyTree:
        entries, as_tree = ravel_pytree(trees.widen(update))
        scale = trees.safe_sqrt(entries.var()) if isinstance(deviation, str) else deviation
        return as_tree(scale * jax.random.normal(key, entries.shape, entries.dtype))

    return Attack("random_update", attackers, seed, forge=forge)


def sign_flip(attackers: Attackers = 0.2, *, scale: Scalar = 1.0, seed: int = 0) -> Attack:
    """Attackers train honestly, and send the opposite of their update.

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        scale: What they also multiply it by.
        seed: Decides who attacks.
    """
    checks.number("scale", scale, above=0)
    return Attack("sign_flip", attackers, seed, forge=lambda update, key: trees.scale(update, -scale))


def alie(attackers: Attackers = 0.2, *, z: Scalar | None = None, seed: int = 0) -> Attack:
    """A Little Is Enough (Baruch et al., NeurIPS 2019): attackers see the honest updates, and hide at their edge.

        each sends, by coordinate:  mean + z deviation   of the round's honest updates

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        z: By default the paper's, from each round's numbers of replies and attackers. That is near 0 for few
            attackers, where 1.5 is a common choice.
        seed: Decides who attacks.
    """
    if z is not None:
        checks.number("z", z)

    def collude(rows: PyTree, weights: jax.Array, hostile: jax.Array) -> PyTree:
        honest = (weights > 0) & ~hostile
        count = honest.sum()
        reach = hidden_reach(count, hostile.sum()) if z is None else z

        def forged(leaf: jax.Array) -> jax.Array:
            among = honest.reshape(-1, *[1] * (leaf.ndim - 1))
            mean = trees.safe_divide(jnp.where(among, leaf, 0).sum(axis=0), count)
            variance = jnp.sum(jnp.where(among, leaf - mean, 0) ** 2, axis=0) / jnp.maximum(count - 1, 1)
            return jnp.broadcast_to(mean + reach * trees.safe_sqrt(variance), leaf.shape)

        return jax.tree.map(forged, rows)

    return Attack("alie", attackers, seed, collude=collude)


def hidden_reach(honest: jax.Array, attackers: jax.Array) -> jax.Array:
    """The deviations beyond which lie as many honest updates as the attackers need for a majority.

    The paper's formula is infinite where they need none or all. A sampled cohort can be such, and gets the nearest
    case that is finite.
    """
    honest = jnp.maximum(honest, 2)
    supporters = jnp.clip((honest + attackers) // 2 + 1 - attackers, 1, honest - 1)
    return ndtri((honest - supporters) / honest)
