"""The linear assignment problem, by shortest augmenting paths from a greedy start (Jonker and Volgenant).

Each step of a path is a handful of tiny operations, whose launches are the cost. optax's solver walks a path for
every row; this one only for the rows whose cheapest column is taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_NONE = -1


class _Matching(NamedTuple):
    column_of: jax.Array
    row_of: jax.Array
    prices: jax.Array


class _Search(NamedTuple):
    """Dijkstra's search over columns: each one's distance, the row that it is reached from, and whether it is final."""

    distances: jax.Array
    sources: jax.Array
    final: jax.Array
    nearest: jax.Array


def assign(costs: jax.Array) -> jax.Array:
    """A column of its own for each row, at the least total cost. Costs are finite, and columns not fewer."""
    rows, columns = (jnp.arange(length, dtype=jnp.int32) for length in costs.shape)

    def add_a_row(matching: _Matching) -> _Matching:
        column_of, row_of, prices = matching

        def go_on(search: _Search) -> _Search:
            row = row_of[search.nearest]
            final = search.final | (columns == search.nearest)
            reduced = costs[row] - prices
            detours = search.distances[search.nearest] + (reduced - reduced[search.nearest])
            shorter = (detours < search.distances) & ~final
            distances = jnp.where(shorter, detours, search.distances)
            return _Search(distances, jnp.where(shorter, row, search.sources), final, _least(distances, final))

        def hand_over(carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            column, column_of, row_of = carry
            row = found.sources[column]
            return column_of[row], column_of.at[row].set(column), row_of.at[column].set(row)

        row = jnp.argmax(column_of == _NONE).astype(jnp.int32)
        final = jnp.zeros(len(columns), bool)
        start = _Search(costs[row] - prices, jnp.full_like(columns, row), final, _least(costs[row] - prices, final))
        lacks = column_of[row] == _NONE  # Under `vmap`, a problem that is solved still takes the others' turns.
        found = lax.while_loop(lambda search: lacks & (row_of[search.nearest] != _NONE), go_on, start)
        path_end = jnp.where(lacks, found.nearest, _NONE)
        _, *pairs = lax.while_loop(lambda carry: carry[0] != _NONE, hand_over, (path_end, column_of, row_of))
        lowered = prices - jnp.where(found.final, found.distances[found.nearest] - found.distances, 0)
        return _Matching(pairs[0], pairs[1], lowered)

    wanted = costs.argmin(axis=1).astype(jnp.int32)
    row_of = jnp.full_like(columns, _NONE).at[wanted].max(rows)
    greedy = _Matching(jnp.where(row_of[wanted] == rows, wanted, _NONE), row_of, jnp.zeros_like(costs[0]))
    return lax.while_loop(lambda matching: jnp.any(matching.column_of == _NONE), add_a_row, greedy).column_of


def _least(distances: jax.Array, final: jax.Array) -> jax.Array:
    # Overflow must not let a final column win, or the search would never end.
    return jnp.argmin(jnp.where(final, jnp.inf, jnp.nan_to_num(distances))).astype(jnp.int32)
