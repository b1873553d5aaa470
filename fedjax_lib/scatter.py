"""Adding floats at indices that may repeat, to the same bits in every run.

A GPU adds those of `.at[indices].add` in any order, unless the whole program is compiled to be deterministic. Whole
numbers, maxima and indices that are marked as unique need none of this.
"""

import jax
import jax.numpy as jnp


def add_at(array: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`array.at[indices].add(rows, mode="drop")`, at the cost of sorting the vector `indices`."""
    indices = jnp.where(indices < 0, indices + len(array), indices)
    order, places = jnp.argsort(indices, stable=True), jnp.arange(len(indices))
    indices, rows = indices[order], rows.at[order].get(unique_indices=True)

    def add_earlier(doubling: jax.Array, sums: jax.Array) -> jax.Array:
        """Each row sums twice as far back as before, within its run of equal indices."""
        reach = 1 << doubling
        in_run = (places >= reach) & (indices == jnp.roll(indices, reach))
        return sums + jnp.where(jnp.expand_dims(in_run, range(1, sums.ndim)), jnp.roll(sums, reach, axis=0), 0)

    sums = jax.lax.fori_loop(0, (len(indices) - 1).bit_length(), add_earlier, rows)
    ends_a_run = (indices != jnp.roll(indices, -1)) | (places == len(indices) - 1)
    targets = jnp.where(ends_a_run & (indices >= 0) & (indices < len(array)), indices, len(array) + places)
    return array.at[targets].add(sums, mode="drop", unique_indices=True)
