"""The two halves of k-FED as pure functions: a device's centres, and the server's anchors among them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.base.randomness import as_key

_LLOYD_ITERATIONS = 100
_CORE_RATIO = 3


class Centres(NamedTuple):
    """What a device sends: the mean and the size of each local cluster. One of size 0 is padding, and is not sent."""

    means: jax.Array
    sizes: jax.Array

    def labels(self, points: jax.Array) -> jax.Array:
        """The local cluster of each point."""
        return nearest(points, self.means, self.sizes > 0)


def nearest(points: jax.Array, centres: jax.Array, among: jax.Array | bool = True) -> jax.Array:
    """The index of each point's nearest centre. Ties go to the lowest."""
    return jnp.argmin(jnp.where(among, _squared_distances(points, centres), jnp.inf), axis=-1).astype(jnp.int32)


def local_centres(
    points: jax.Array, count: int, key: fj.Key, *, mask: ArrayLike | None = None, used: ArrayLike | None = None
) -> Centres:
    """A device's k-means, after Awasthi and Sheffet. With no more points than centres, it returns the points.

    The points are projected on their top singular vectors, and k-means++ picks rough centres among them. Each has
    a core: the points that are three times closer to it than to any other. Lloyd's algorithm starts from the cores'
    means, in the full space.

    Args:
        points: One row a point.
        count: The number of centres.
        key: For k-means++.
        mask: False on rows that are padding.
        used: A smaller number of centres, which may be traced. The rest are padding.
    """
    checks.count("count", count)
    mask = jnp.ones(len(points), bool) if mask is None else jnp.asarray(mask, bool)
    points = jax.lax.stop_gradient(jnp.where(mask[:, None], trees.widen(jnp.asarray(points)), 0))
    if count == 1:
        return means_of(points, mask[:, None], jnp.zeros_like(points[:1]))
    live = jnp.arange(count) < jnp.minimum(count if used is None else used, mask.sum())
    axes = jnp.linalg.svd(points, full_matrices=False)[2][:count]
    axes *= live[: len(axes), None]
    projected = jnp.matmul(points, axes.T, precision="highest")
    rough = _seeds(projected, mask, count, as_key(key))

    distances = jnp.where(live, _squared_distances(projected, rough), jnp.inf)
    closest, second = jnp.sort(distances, axis=1)[:, :2].T
    in_core = mask & (_CORE_RATIO**2 * closest <= second)
    cores = means_of(projected, in_core[:, None] & (distances.argmin(axis=1)[:, None] == jnp.arange(count)), rough)
    return lloyd(points, mask, jnp.matmul(cores.means, axes, precision="highest"), live)


def choose_anchors(received: Centres, count: int, *, refine: bool = False) -> jax.Array:
    """One centre for each of `count` global clusters, from those received, which have one row a device.

    The anchors are the centres of the first device that sent any, and then, in turn, the centre that is farthest from
    its nearest anchor. So an outlier can cost a true cluster. With `refine` they are then moved by Lloyd's algorithm
    on the centres, as in the authors' code.
    """
    checks.count("count", count)
    sent = received.sizes > 0
    from_first = (sent & (jnp.arange(len(sent)) == jnp.argmax(sent.any(axis=1)))[:, None]).ravel()
    means = jax.lax.stop_gradient(trees.widen(jnp.asarray(received.means)).reshape(sent.size, -1))
    sent = sent.ravel()

    def add_anchor(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        gaps, waiting = carry
        chosen = jnp.where(waiting.any(), jnp.argmax(waiting), jnp.argmax(gaps))
        gaps = jnp.minimum(gaps, _squared_distances(means, means[chosen][None])[:, 0])
        return (gaps, waiting.at[chosen].set(False)), means[chosen]

    gaps = jnp.where(sent, jnp.inf, -1).astype(means.dtype)
    anchors = jax.lax.scan(add_anchor, (gaps, from_first), length=count)[1]
    return lloyd(means, sent, anchors).means if refine else anchors


def lloyd(points: jax.Array, mask: jax.Array, centres: jax.Array, live: jax.Array | bool = True) -> Centres:
    """Lloyd's algorithm, until no centre moves or for 100 iterations."""

    def iterate(carry: tuple[Centres, jax.Array, jax.Array]) -> tuple[Centres, jax.Array, jax.Array]:
        before, _, turns = carry
        members = mask[:, None] & (nearest(points, before.means, live)[:, None] == jnp.arange(len(centres)))
        after = means_of(points, members, before.means)
        return after, jnp.any(after.means != before.means), turns + 1

    start = Centres(centres, jnp.zeros(len(centres), jnp.int32)), jnp.ones((), bool), jnp.zeros((), jnp.int32)
    return jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < _LLOYD_ITERATIONS), iterate, varying(start))[0]


def means_of(points: jax.Array, weights: jax.Array, otherwise: jax.Array) -> Centres:
    """The mean of the points under each column of whole `weights`. An empty cluster keeps its row of `otherwise`."""
    sizes = weights.sum(axis=0, dtype=jnp.int32)
    sums = jnp.matmul(weights.T.astype(points.dtype), points, precision="highest")
    return Centres(jnp.where(sizes[:, None] > 0, trees.safe_divide(sums, sizes[:, None]), otherwise), sizes)


def _seeds(points: jax.Array, mask: jax.Array, count: int, key: fj.Key) -> jax.Array:
    """k-means++: each is drawn in proportion to its squared distance from those before."""

    def draw(gaps: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        seed = points[jax.random.choice(jax.random.fold_in(key, turn), len(points), p=gaps)]
        distances = _squared_distances(points, seed[None])[:, 0] * mask
        return jnp.where(turn == 0, distances, jnp.minimum(gaps, distances)), seed

    return jax.lax.scan(draw, varying(mask.astype(points.dtype)), jnp.arange(count))[1]


def _squared_distances(points: jax.Array, centres: jax.Array) -> jax.Array:
    # Differences, not a product: its cancellation would drown the distances within a cluster far from the origin.
    return jnp.sum((points[..., None, :] - centres) ** 2, axis=-1)
