"""Scores by sensitive group, from sums that add up over batches and clients."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.data import MOST_GROUPS, FederatedData
from fedjax_lib.errors import UsageError

Criterion = Literal["equal_opportunity", "statistical_parity"]
CRITERIA: tuple[Criterion, ...] = get_args(Criterion)


def count_groups(data: FederatedData, asker: str) -> int:
    """The number of sensitive groups, after refusing data that has none."""
    if not data.sensitive_groups:
        raise UsageError(
            f'{asker} needs a field "sensitive" that holds each example\'s group, a whole number from 0 to '
            f"{MOST_GROUPS - 1}. For a table, name its column with data.sensitive (in Python, sensitive=)."
        )
    return data.sensitive_groups


def group_of(batch: Batch) -> jax.Array:
    if "sensitive" not in batch:
        raise UsageError(f'This needs the field "sensitive" in every batch; got {sorted(batch)}. Keep that field.')
    return jnp.asarray(batch["sensitive"]).astype(jnp.int32)


def sum_by_group(rows: PyTree, batch: Batch, groups: int) -> PyTree:
    """Arrays with one row an example, and zeros on padding, as arrays with one row a group."""
    members = group_of(batch) == jnp.arange(groups)[:, None]

    def sums(values: jax.Array) -> jax.Array:  # A GPU's scatter would add in any order.
        return jax.vmap(lambda own: jnp.sum(values.T, axis=-1, where=own, dtype=values.dtype).T)(members)

    return jax.tree.map(sums, rows)


def favoured_and_eligible(counts: jax.Array, criterion: Criterion) -> tuple[jax.Array, jax.Array]:
    """For each group, the two sides of the rate that `criterion` compares. `counts` sums `class_outcomes` by group."""
    if counts.shape[-1] != 2:
        raise UsageError(
            f"{criterion} needs a classifier of two classes, with 1 the favourable one; got {counts.shape[-1]} classes."
        )
    true, said, right = jnp.unstack(counts, axis=1)
    return (right[:, 1], true[:, 1]) if criterion == "equal_opportunity" else (said[:, 1], true.sum(axis=1))


def difference(favoured: jax.Array, eligible: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rate of group 0 less that of everyone else, and whether both are defined."""
    first, rest = (trees.safe_divide(favoured[part].sum(), eligible[part].sum()) for part in (0, slice(1, None)))
    return first - rest, (eligible[0] > 0) & (eligible[1:].sum() > 0)


def disparity_scores(counts: jax.Array, extras: tuple[str, ...]) -> dict[str, jax.Array]:
    """For each criterion among `extras`, its signed difference and its widest gap between two groups."""
    scores = {}
    for criterion in (each for each in CRITERIA if each in extras):
        favoured, eligible = favoured_and_eligible(counts, criterion)
        signed, defined = difference(favoured, eligible)
        rates = favoured / eligible
        gap = jnp.nanmax(rates) - jnp.nanmin(rates)
        scores[f"{criterion}_difference"] = jnp.where(defined, signed, jnp.nan)
        scores[f"{criterion}_gap"] = jnp.where(jnp.sum(eligible > 0) > 1, gap, jnp.nan)
    return scores


def group_scores(metric: str, sums: jax.Array, weights: jax.Array, sign: int) -> dict[str, jax.Array]:
    """A metric in each group, and in the one where `sign` times it is lowest. A group without examples is NaN."""
    means = trees.safe_divide(sums, weights)
    scores = {f"group_{index}_{metric}": mean for index, mean in enumerate(jnp.where(weights > 0, means, jnp.nan))}
    return scores | {f"worst_group_{metric}": sign * jnp.min(sign * means, where=weights > 0, initial=jnp.inf)}
