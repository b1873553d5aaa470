"""What the gradients at a cut reveal of the labels, and two defences.

Li et al., Label Leakage and Protection in Two-party Split Learning, arXiv 2102.08504. Each function takes one
batch: `gradients` with one row an example, and `mask`, which is false on padding.
"""

from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees

Defence = Literal["none", "isotropic", "max_norm"]

_MOST_ROWS_TO_PAIR = 512


def direct_leak(gradients: jax.Array, labels: jax.Array, mask: jax.Array) -> fj.Weighted:
    """The share of labels that gradients of logits give away: only the true class's entry is negative."""
    rows = _flat(gradients)
    guesses = rows.argmin(axis=1) if rows.shape[1] > 1 else rows[:, 0] < 0
    return fj.Weighted(trees.safe_divide(jnp.sum(mask & (guesses == labels)), mask.sum()), mask.sum())


def norm_leak(gradients: jax.Array, positive: jax.Array, mask: jax.Array) -> fj.Weighted:
    """How well a row's norm tells the `positive` rows from the rest: from 0.5, not at all, to 1."""
    return _separation(_squared_norms(gradients, mask), positive, mask)


def direction_leak(gradients: jax.Array, positive: jax.Array, mask: jax.Array) -> fj.Weighted:
    """Likewise its cosine with the first positive row, whose label counts as known, and which is not scored."""
    rows = _flat(gradients)
    known = jnp.argmax(positive & mask)
    products = jnp.matmul(rows, rows[known], precision="highest")
    cosines = trees.safe_divide(products, trees.safe_sqrt(_squared_norms(rows, mask)))
    return _separation(cosines, positive, mask & (jnp.arange(len(mask)) != known))


def defend(defence: Defence, gradients: jax.Array, mask: jax.Array, key: fj.Key, noise: fj.Scalar) -> jax.Array:
    """The gradients as they are sent. Neither defence changes their mean, and neither is differential privacy."""
    if defence == "none":
        return gradients
    return isotropic(gradients, mask, key, noise) if defence == "isotropic" else max_norm(gradients, mask, key)


def isotropic(gradients: jax.Array, mask: jax.Array, key: fj.Key, noise: fj.Scalar) -> jax.Array:
    """Add to each real row Gaussian noise whose expected squared norm is `noise` times the largest row's."""
    rows = _flat(gradients)
    deviation = trees.safe_sqrt(noise * _squared_norms(rows, mask).max() / rows.shape[1])
    draws = jnp.where(mask[:, None], jax.random.normal(key, rows.shape), 0)
    return (rows + deviation * draws).astype(gradients.dtype).reshape(gradients.shape)


def max_norm(gradients: jax.Array, mask: jax.Array, key: fj.Key) -> jax.Array:
    """Scale each row at random, so that its expected squared norm is the largest row's. Zero rows stay zero."""
    rows = _flat(gradients)
    squares = _squared_norms(gradients, mask)
    # Along the unit vector, as the ratio of the norms overflows for a row that is nearly zero.
    directions = jnp.where(squares[:, None] > 0, trees.safe_divide(rows, trees.safe_sqrt(squares)[:, None]), 0)
    lengths = trees.safe_sqrt(jnp.maximum(squares.max() - squares, 0))[:, None] * jax.random.normal(key, (len(rows), 1))
    return (rows + lengths * directions).astype(gradients.dtype).reshape(gradients.shape)


def auc(scores: jax.Array, positive: jax.Array, mask: jax.Array) -> fj.Weighted:
    """The chance that a positive row scores above another, with ties as half. With one class: 0.5, of weight 0."""
    negative = ~positive & mask
    positive = positive & mask
    others = jnp.where(negative, scores, jnp.inf)
    if len(scores) <= _MOST_ROWS_TO_PAIR:  # Quicker than a sort.
        twice_below = jnp.sum((others < scores[:, None]).astype(float) + (others <= scores[:, None]), axis=1)
    else:
        ordered = jnp.sort(others)
        twice_below = jnp.searchsorted(ordered, scores, "left") + jnp.searchsorted(ordered, scores, "right")
    pairs = positive.sum(dtype=float) * negative.sum()
    area = trees.safe_divide(jnp.sum(twice_below, where=positive, dtype=float), 2 * pairs)
    return fj.Weighted(jnp.where(pairs > 0, area, 0.5), (pairs > 0).astype(jnp.int32))


def _separation(scores: jax.Array, positive: jax.Array, mask: jax.Array) -> fj.Weighted:
    area, weight = auc(jax.lax.stop_gradient(scores), positive, mask)
    return fj.Weighted(jnp.maximum(area, 1 - area), weight)


def _flat(gradients: jax.Array) -> jax.Array:
    return trees.widen(gradients).reshape(len(gradients), -1)


def _squared_norms(gradients: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(mask[:, None], _flat(gradients), 0) ** 2, axis=1)
