"""FairFed's two exchanges before training, which tell each client how its disparity compares with the cohort's."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.fairness._common.cells import cell_sums
from fedjax_lib.core.evaluation.groups import Criterion, count_groups, difference, favoured_and_eligible
from fedjax_lib.core.evaluation.metrics import class_outcomes


class Standing(fj.Record):
    """The received model on some training examples.

    Attributes:
        disparity: The rate of group 0 less that of group 1.
        defined: Whether both groups have a rate.
        accuracy: The share that it gets right.
        mean_gap: The mean of the clients' gaps.
        cells: The examples by group and label, if they are pooled.
    """

    disparity: jax.Array
    defined: jax.Array
    accuracy: jax.Array
    mean_gap: jax.Array
    cells: jax.Array | None

    @classmethod
    def of(cls, sums: dict[str, fj.PyTree]) -> "Standing":
        accuracy = trees.safe_divide(sums["right"], sums["examples"])
        return cls(*difference(*sums["rates"]), accuracy, jnp.zeros(()), sums.get("cells"))


def survey(round: fj.Round, state: fj.State, criterion: Criterion, pools_cells: bool) -> Standing:
    """The cohort's standing. Its members remember their "counts"."""

    def count(_: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        model = round.method.unadapted_model(state, client)
        counts = cell_sums(client, (2, 1), lambda batch: class_outcomes(round.method.task, model, batch))[:, 0]
        return fj.Reply(statistics=_sums(counts, criterion, pools_cells)), {"counts": counts}

    census = round.ask(state, count)
    standing = Standing.of(census.combined.statistics)
    round.record(disparity=jnp.where(standing.defined | ~census.accepted, standing.disparity, jnp.nan))

    def compare(_: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return fj.Reply(statistics=gap_of(client.memory["counts"], standing, criterion)), {}

    gaps = round.ask(state, compare)
    return standing.replace(mean_gap=trees.safe_divide(gaps.combined.statistics, gaps.counts["replies"]))


def gap_of(counts: jax.Array, pooled: Standing, criterion: Criterion) -> jax.Array:
    own = Standing.of(_sums(counts, criterion))
    return jnp.abs(jnp.where(own.defined, own.disparity - pooled.disparity, own.accuracy - pooled.accuracy))


def cell_counts(counts: jax.Array) -> jax.Array:
    """The examples by group and label."""
    return counts[:, 0]


def no_counts(task: fj.Task, setup: fj.Setup) -> jax.Array:
    """A client's first `class_outcomes` by group, after refusing a problem that is not binary."""
    groups = count_groups(setup.data, "fairfed")
    sample = setup.data.sample()
    classes = jax.eval_shape(lambda: class_outcomes(task, task.join(setup.model), sample)).shape[-1]
    if (groups, classes) != (2, 2):
        raise fj.UsageError(
            f"fairfed needs two sensitive groups and two classes; got {groups} and {classes}. Merge some, or use gdrfa."
        )
    return jnp.zeros((2, 3, 2), jnp.int32)


def no_standing(pools_cells: bool, setup: fj.Setup) -> Standing:
    return Standing.of(_sums(jnp.zeros((2, 3, 2), jnp.int32), "equal_opportunity", pools_cells))


def _sums(counts: jax.Array, criterion: Criterion, with_cells: bool = False) -> dict[str, fj.PyTree]:
    """No more of a client's counts than the server needs."""
    true, _, right = counts.sum(axis=(0, 2))
    sums = {"rates": favoured_and_eligible(counts, criterion), "right": right, "examples": true}
    return sums | {"cells": cell_counts(counts)} if with_cells else sums
