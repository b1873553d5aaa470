"""A client's memory of old classes: a fixed number of examples, chosen by herding (Rebuffi et al., iCaRL)."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core.step import views

INFERENCE_ROWS = 128
_TIE = 1e-5  # Two examples are equally far from their mean, and rounding should not choose between them.
UNPICKED = 2**31 - 1


class Exemplars(fj.Record):
    """The examples that a client keeps, in the first of a fixed number of places.

    Attributes:
        positions: Where each stood among the client's examples. The data still has it, so it is not copied.
        rounds: The round in which it stood there.
        labels: The class of each.
        ranks: Its position in its class's list; `UNPICKED` in an empty place.
        classes: For each class, whether it is an old one.
    """

    positions: jax.Array
    rounds: jax.Array
    labels: jax.Array
    ranks: jax.Array
    classes: jax.Array

    @classmethod
    def none(cls, places: int, classes: int) -> "Exemplars":
        zeros = jnp.zeros(places, jnp.int32)
        return cls(zeros, zeros, zeros, zeros + UNPICKED, jnp.zeros(classes, bool))

    @property
    def size(self) -> jax.Array:
        return jnp.sum(self.ranks != UNPICKED, dtype=jnp.int32)


class Survey(fj.Record):
    """A client's labels, and a model's features of its examples. The rows after them have the label -1."""

    labels: jax.Array
    features: jax.Array

    def members(self, classes: int) -> jax.Array:
        """For each class, which rows belong to it."""
        return self.labels == jnp.arange(classes)[:, None]


def survey(task: fj.Task, model: fj.PyTree, client: fj.Client) -> Survey:
    """One pass of inference over a client's examples."""
    rows = min(INFERENCE_ROWS, client.data.train.largest)

    @jax.jit
    def of_batch(batch: fj.Batch) -> Survey:
        features = task.infer("features", model, batch)
        return Survey(jnp.where(batch["mask"], fj.labels_of(batch), -1), features.reshape(len(features), -1))

    def add_batch(carry: tuple[jax.Array, Survey], batch: fj.Batch) -> tuple[jax.Array, Survey]:
        return carry[0] + 1, trees.put(carry[1], carry[0], of_batch(batch))

    batches = -(-client.data.train.largest // rows)
    one = jax.eval_shape(lambda: of_batch(client.data.sample()))
    blank = jax.tree.map(lambda leaf: jnp.zeros((batches, rows, *leaf.shape[1:]), leaf.dtype), one)
    _, filled = client.visit(add_batch, (jnp.int32(0), blank.replace(labels=blank.labels - 1)), rows)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), filled)


def herd(features: jax.Array, members: jax.Array, picks: int | jax.Array) -> jax.Array:
    """Each row's position in its class's list of `picks` examples, or `UNPICKED`.

    Pick `j` brings the mean of the picks' unit-length features nearest to the class's mean. All classes pick at once.
    """
    features = trees.safe_divide(features, jnp.linalg.norm(features, axis=1, keepdims=True))
    sizes = members.sum(axis=1)
    labels = members.argmax(axis=0)
    means = trees.safe_divide(jnp.matmul(members, features, precision="highest"), sizes[:, None])

    def pick(rank: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ranks, wanted = carry
        free = members & (ranks == UNPICKED)
        distances = jnp.where(free, jnp.sum((wanted[labels] - features) ** 2, axis=1), jnp.inf)
        rows = jnp.argmax(distances <= distances.min(axis=1, keepdims=True) + _TIE, axis=1)
        ranks = trees.put(ranks, jnp.where(free.any(axis=1), rows, len(ranks)), rank, distinct=True)
        return ranks, wanted + means - features[rows]

    start = jnp.full(len(features), UNPICKED, jnp.int32), means
    return fj.repeat(jnp.minimum(picks, sizes.max()), len(features), pick, start)[0]


def remember(memory: Exemplars, task: fj.Task, model: fj.PyTree, client: fj.Client) -> Exemplars:
    """The memory once the client's present classes are old too. All share it equally, so old lists lose their ends."""
    seen = survey(task, model, client)
    places = len(memory.ranks)
    members = seen.members(len(memory.classes))
    present = members.any(axis=1)
    share = places // jnp.maximum(jnp.sum(memory.classes | present), 1)
    old_ranks = jnp.where(present[memory.labels], UNPICKED, memory.ranks)
    ranks = jnp.concatenate([old_ranks, herd(seen.features, members, share)])
    (kept,) = jnp.nonzero(ranks < share, size=places)
    ranks = jnp.where(jnp.arange(places) < jnp.sum(ranks < share), ranks[kept], UNPICKED)
    labels = jnp.concatenate([memory.labels, seen.labels])[kept]
    return Exemplars(*_locate(memory, places, client, kept), labels, ranks, memory.classes | present)


def replaying(memory: Exemplars, client: fj.Client) -> fj.Client:
    """`client`, with its exemplars shuffled among its examples."""
    size = memory.size + client.size
    largest = len(memory.ranks) + client.data.train.largest

    def read(places: jax.Array) -> fj.Batch:
        return views.prepared(client, views.stored_as_of(client, *_locate(memory, memory.size, client, places)))

    return views.view(client, size, largest, read)


def _locate(
    memory: Exemplars, first: int | jax.Array, client: fj.Client, places: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The positions and rounds of a list that begins with `first` of the memory, and goes on with the client's own."""
    positions, rounds = trees.take((memory.positions, memory.rounds), places)
    now = 0 if client.data.round is None else client.data.round
    is_kept = places < first
    return jnp.where(is_kept, positions, places - first).astype(jnp.int32), jnp.where(is_kept, rounds, now)
