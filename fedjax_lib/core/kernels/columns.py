"""Work on a matrix of few rows and many columns, such as a cohort's replies.

On a CPU, XLA sorts each short column by itself, with a call for every comparison. A sorting network compares whole
rows instead, and a block of columns stays in the cache for all of its layers.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base.platforms import on_accelerator
from fedjax_lib.core.base.types import PyTree

_BLOCK_ENTRIES = 2**15


def by_blocks(function: Callable[[jax.Array], PyTree], matrix: jax.Array) -> PyTree:
    """The results of `function` on blocks of neighbouring columns, stacked. Zeros fill the last block.

    An accelerator takes the whole matrix as one block.
    """
    rows, columns = matrix.shape
    blocks = 1 if on_accelerator() else -(-matrix.size // _BLOCK_ENTRIES)
    width = -(-columns // blocks)
    padded = jnp.pad(matrix, ((0, 0), (0, blocks * width - columns)))
    return jax.lax.map(
        lambda at: function(jax.lax.dynamic_slice(padded, (0, at), (rows, width))), width * jnp.arange(blocks)
    )


def sort_columns(matrix: jax.Array) -> jax.Array:
    """`jnp.sort(matrix, axis=0)`, for a matrix without NaN."""
    places = jnp.arange(len(matrix))

    def exchange(rows: jax.Array, partners: jax.Array) -> tuple[jax.Array, None]:
        others = rows.at[partners].get(mode="promise_in_bounds")
        swaps = jnp.where((places < partners)[:, None], others < rows, others > rows)
        return jnp.where(swaps, others, rows), None

    return jax.lax.scan(exchange, matrix, jnp.asarray(_bitonic_layers(len(matrix))))[0]


def _bitonic_layers(rows: int) -> np.ndarray:
    """For each layer, the row that each row is compared with.

    In this form of Batcher's network the lower row always gets the lesser value, so rows past the end can be
    imagined infinite and left out.
    """
    places = np.arange(rows, dtype=np.int32)
    flips = []
    for level in range((rows - 1).bit_length()):
        flips += [2 ** (level + 1) - 1, *(2**below for below in reversed(range(level)))]
    partners = places ^ np.array(flips, np.int32)[:, None]
    return np.where(partners < rows, partners, places)
