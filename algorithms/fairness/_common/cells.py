"""A client's examples in a grid of cells, by sensitive group and by label. An axis of length 1 divides nothing."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core.evaluation.groups import group_of
from fedjax_lib.core.evaluation.passes import BATCH_ROWS

Grid = tuple[int, ...]
"""The number of groups, and of labels."""


def cell_of(batch: fj.Batch, grid: Grid) -> jax.Array:
    """Each example's place in the flattened grid."""
    groups, labels = grid
    first = jnp.zeros(len(batch["mask"]), jnp.int32)
    return (group_of(batch) if groups > 1 else first) * labels + (fj.labels_of(batch) if labels > 1 else first)


def cell_sums(client: fj.Client, grid: Grid, values: Callable[[fj.Batch], fj.PyTree]) -> fj.PyTree:
    """The sums of `values(batch)`, arrays with one row an example, over the client's training examples in each cell."""

    def sums(batch: fj.Batch) -> fj.PyTree:
        members = jax.nn.one_hot(cell_of(batch, grid), math.prod(grid), dtype=bool) & batch["mask"][:, None]

        def total(rows: jax.Array) -> jax.Array:
            within = members.reshape(*members.shape, *[1] * (rows.ndim - 1))
            return jnp.where(within, rows[:, None], 0).sum(axis=0, dtype=rows.dtype).reshape(*grid, *rows.shape[1:])

        return jax.tree.map(total, values(batch))

    nothing = trees.zeros_like(jax.eval_shape(lambda: sums(client.data.sample())))
    return client.visit(lambda total, batch: trees.add(total, sums(batch)), nothing, _rows(client))


def ones(batch: fj.Batch) -> jax.Array:
    """The values whose sums are counts."""
    return jnp.ones(len(batch["mask"]), jnp.int32)


def weighing_cells(method: fj.Method, weights_of: Callable[[fj.Local], jax.Array]) -> fj.Method:
    """`method`, with each example's loss multiplied by its cell's entry of `weights_of(local)`."""

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        weights = weights_of(local)
        own = trees.take(weights.ravel(), cell_of(batch, weights.shape))
        return method.step(local, {**batch, "example_weight": own * batch.get("example_weight", 1)})

    return method.extend(step=step)


def _rows(client: fj.Client) -> int:
    """The round's batch size, for which the chunk's memory was planned. A full batch would pad to the largest."""
    return client.work.batch_size or BATCH_ROWS
