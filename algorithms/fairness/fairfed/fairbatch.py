"""FairBatch on each client. Roh et al., FairBatch: Batch Selection for Model Fairness, arXiv 2012.01696."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.fairness._common.cells import cell_of
from fedjax_lib.algorithms.fairness._common.losses import loss_sums

_GRID = (2, 2)


def with_fairbatch(method: fj.Method, step_size: fj.Scalar, equalised_odds: bool) -> fj.Method:
    """`method`, drawing each batch with replacement so as to favour the group whose loss is higher.

    For each label, a client's memory keeps as "lam_shift" how far the share of group 1 is from the natural one.
    It moves before each epoch: for the positives, or with `equalised_odds` for the label with the wider gap.
    """
    task = method.task

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        order, counts = _sorted_by_cell(client)
        per_epoch = jnp.maximum(client.work.batches_per_epoch(client.data.train, client.size), 1)

        def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
            def adjust(shift: jax.Array) -> jax.Array:
                sums = loss_sums(task, task.join(jax.lax.stop_gradient(local.model)), client, _GRID)
                return next_shift(shift, counts, sums, step_size, equalised_odds).astype(shift.dtype)

            shift = fj.when(local.steps % per_epoch == 0, adjust, local.memory["lam_shift"])
            key = fj.derive(local.key, fj.Purpose.SAMPLING, local.steps)
            positions = trees.take(order, draw(key, counts, shift, len(batch["mask"])))
            local = local.replace(memory={**local.memory, "lam_shift": shift})
            return method.step(local, _batch_at(client, positions, batch["mask"]))

        return client.train(step, local)

    return method.extend(client_state={"lam_shift": lambda _: jnp.zeros(2)}, train=train)


def next_shift(
    shift: jax.Array, counts: jax.Array, loss_sums: jax.Array, step_size: fj.Scalar, equalised_odds: bool
) -> jax.Array:
    """`counts` and `loss_sums` are by group and label. A tie holds the share, and so does an empty cell."""
    means = trees.safe_divide(loss_sums, counts)
    natural = _natural_shares(counts)
    gaps = jnp.where((counts > 0).all(axis=0), means[1] - means[0], 0)
    label = jnp.where(equalised_odds & (jnp.abs(gaps[0]) > jnp.abs(gaps[1])), 0, 1)
    return jnp.clip(shift.at[label].add(step_size * jnp.sign(gaps[label])), -natural, 1 - natural)


def draw(key: fj.Key, counts: jax.Array, shift: jax.Array, rows: int) -> jax.Array:
    """Places among examples that are sorted by cell. Labels keep their natural shares."""
    for_label, for_group, within = jax.random.uniform(key, (3, rows))
    lam = jnp.where((counts > 0).all(axis=0), shift, 0) + _natural_shares(counts)
    labels = (for_label < trees.safe_divide(counts[:, 1].sum(), counts.sum())).astype(jnp.int32)
    cells = 2 * (for_group < lam[labels]) + labels
    sizes = counts.ravel()[cells]
    return _starts(counts.ravel())[cells] + jnp.minimum((within * sizes).astype(jnp.int32), sizes - 1)


def _natural_shares(counts: jax.Array) -> jax.Array:
    return trees.safe_divide(counts[1], counts.sum(axis=0))


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes) - sizes


def _sorted_by_cell(client: fj.Client) -> tuple[jax.Array, jax.Array]:
    """The positions of the client's examples, cell after cell, and the cells' sizes. It is a counting sort."""
    positions = jnp.arange(client.data.train.largest, dtype=jnp.int32)
    batch = _batch_at(client, positions, positions < client.size)  # Only the labels and groups are ever gathered.
    members = jax.nn.one_hot(cell_of(batch, _GRID), 4, dtype=jnp.int32) * batch["mask"][:, None]
    sizes = members.sum(axis=0)
    places = jnp.sum(members * (_starts(sizes) + jnp.cumsum(members, axis=0) - 1), axis=1)
    order = trees.put(jnp.zeros_like(positions), jnp.where(batch["mask"], places, len(positions)), positions)
    return order, sizes.reshape(_GRID)


def _batch_at(client: fj.Client, positions: jax.Array, mask: jax.Array) -> fj.Batch:
    data = client.data
    return data.batch(data.train, data.first_row(data.train, client.id) + positions, mask)
