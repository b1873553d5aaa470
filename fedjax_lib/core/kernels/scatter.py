"""The gradient of an indexing, such as an embedding's or a label's, without a scatter.

A GPU scatters with atomic additions, whose order differs from run to run, or else one index at a time.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LARGEST_ONE_HOT = 2**26


def rule(operand: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any) -> jax.Array | None:
    """Stand in for `lax.scatter_add` of whole slices, by a product with the indices' one-hot rows."""
    numbers = params["dimension_numbers"]
    batch = numbers.operand_batching_dims
    indexed = numbers.scatter_dims_to_operand_dims
    window = [axis for axis in range(operand.ndim) if axis not in (*batch, *indexed)]
    batch_shape, indexed_shape, window_shape = ([operand.shape[i] for i in axes] for axes in (batch, indexed, window))
    if sorted(indexed) != list(numbers.inserted_window_dims) or not jnp.issubdtype(operand.dtype, jnp.floating):
        return None
    places = math.prod(indexed_shape)
    is_whole = window_shape == [updates.shape[axis] for axis in numbers.update_window_dims]
    if not is_whole or not 0 < indices.size * places <= _LARGEST_ONE_HOT or not operand.size:
        return None

    # Indices become (batch, update, 1), and updates (batch, update, window).
    updates = jnp.moveaxis(updates, numbers.update_window_dims, range(-len(window), 0))
    indices, updates = (
        jnp.moveaxis(array, numbers.scatter_indices_batching_dims, range(len(batch))) for array in (indices, updates)
    )
    indices = indices.reshape(math.prod(batch_shape), -1, len(indexed))
    updates = updates.reshape(*indices.shape[:2], -1)
    inside = (params["mode"] == lax.GatherScatterMode.CLIP) | ((indices >= 0) & (indices < np.array(indexed_shape)))
    flat = jnp.ravel_multi_index(tuple(jnp.unstack(indices.astype(jnp.int32), axis=-1)), indexed_shape, mode="clip")
    one_hot = (flat[..., None] == jnp.arange(places)) & inside.all(axis=-1, keepdims=True)
    if updates.shape[1] == 1:
        sums = jnp.where(one_hot.mT, updates, 0)
    else:
        sums = jnp.matmul(one_hot.mT.astype(updates.dtype), updates, precision="highest")
    sums = sums.reshape(*batch_shape, *indexed_shape, *window_shape)
    return operand + jnp.transpose(sums, np.argsort([*batch, *indexed, *window]).tolist())
