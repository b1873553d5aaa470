"""How PANM tells peers of a node's own cluster from the rest, and how well it has."""

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import trees

_ITERATIONS = 20
_LEAST_VARIANCE = 1e-12


def cosine(one: fj.PyTree, other: fj.PyTree) -> jax.Array:
    """0 if either is zero."""
    norms = trees.safe_sqrt(trees.dot(one, one)) * trees.safe_sqrt(trees.dot(other, other))
    return trees.safe_divide(trees.dot(one, other), norms)


def best(scores: jax.Array, among: jax.Array, count: jax.Array) -> jax.Array:
    """Marks the `count` highest scores `among` some. Ties go to the first."""
    ranks = jnp.argsort(jnp.argsort(jnp.where(among, -scores, jnp.inf)))
    return among & (ranks < count)


def higher_group(scores: jax.Array, among: jax.Array, first: jax.Array) -> jax.Array:
    """Fit two Gaussians to the scores by hard EM, from the groups `first` and the rest, and mark the higher one.

    EM splits even a single cluster. So the result is `first` unless the means are twice the deviations' sum apart.
    """

    def moments(group: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        count = group.sum()
        mean = trees.safe_divide(jnp.sum(values, where=group), count)
        variance = trees.safe_divide(jnp.sum((values - mean) ** 2, where=group), count)
        return count, mean, jnp.sqrt(jnp.maximum(variance, _LEAST_VARIANCE))

    scores = jnp.where(among, scores, 0)
    _, centre, scale = moments(among, scores)
    scores = (scores - centre) / scale

    def fit(in_first: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return jax.vmap(moments, (0, None))(among & jnp.stack([in_first, ~in_first]), scores)

    def reassign(_: int, in_first: jax.Array) -> jax.Array:
        counts, means, deviations = fit(in_first)
        likelihoods = jnp.log(counts) + jax.scipy.stats.norm.logpdf(scores[:, None], means, deviations)
        return likelihoods[:, 0] >= likelihoods[:, 1]

    in_first = jax.lax.fori_loop(0, _ITERATIONS, reassign, first)
    counts, means, deviations = fit(in_first)
    distinct = (counts > 0).all() & (jnp.abs(means[0] - means[1]) >= 2 * deviations.sum())
    return among & jnp.where(distinct, in_first == (means[0] > means[1]), first)


def neighbour_scores(state: fj.State, data: fj.FederatedData) -> dict[str, float]:
    """The precision and the recall of a node's bag against its true group, averaged over nodes.

    It is empty unless `data.about.groups` holds the truth. A score is left out while no node defines it.
    """
    if data.about.groups is None:
        return {}
    nodes = np.flatnonzero(np.diff(np.asarray(data.train.offsets))[: data.participants])
    groups = data.about.groups[nodes]
    same_group = (groups[:, None] == groups) & ~np.eye(len(nodes), dtype=bool)
    bags = state.clients["bag"][nodes][:, nodes]
    right = (bags & same_group).sum(axis=1)
    sizes = {"neighbour_precision": bags.sum(axis=1), "neighbour_recall": same_group.sum(axis=1)}
    return {name: float(jnp.mean(right / size, where=size > 0)) for name, size in sizes.items() if size.any()}
