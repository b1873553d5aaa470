"""Adding floats at indices that may repeat, to the same bits in every run.

A GPU adds those of `.at[indices].add` in any order, unless the whole program is compiled to be deterministic. Whole
numbers, maxima and indices that are marked as unique need none of this.
"""

import jax
import jax.numpy as jnp


def add_at(array: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`array.at[indices].add(rows, mode="drop")`, at the cost of sorting the vector `indices`."""
    indices = jnp.where(indices < 0, indices + len(array), indices)
    order = jnp.argsort(indices, stable=True)
    places = jnp.arange(len(indices))
    indices = indices[order]
    rows = rows.at[order].get(unique_indices=True)
    sums = running_sums(rows, indices, longest=len(indices))
    ends_a_run = (indices != jnp.roll(indices, -1)) | (places == len(indices) - 1)
    targets = jnp.where(ends_a_run & (indices >= 0) & (indices < len(array)), indices, len(array) + places)
    return array.at[targets].add(sums, mode="drop", unique_indices=True)


def running_sums(rows: jax.Array, labels: jax.Array, longest: int) -> jax.Array:
    """Each row plus the earlier rows of its label. The labels are sorted, and none has over `longest` rows."""

    def add_earlier(doubling: jax.Array, sums: jax.Array) -> jax.Array:
        reach = 1 << doubling
        alike = (jnp.arange(len(labels)) >= reach) & (labels == jnp.roll(labels, reach))
        return sums + jnp.where(jnp.expand_dims(alike, range(1, sums.ndim)), jnp.roll(sums, reach, axis=0), 0)

    return jax.lax.fori_loop(0, max(longest - 1, 0).bit_length(), add_earlier, rows)
