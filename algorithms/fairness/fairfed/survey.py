"""FairFed's two exchanges before training, which tell each client how its disparity compares with the cohort's."""

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.fairness._common.cells import cell_sums
from fedjax_lib.algorithms.fairness._common.weighting import ask
from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Record
from fedjax_lib.core.evaluation.groups import Criterion, count_groups, difference, favoured_and_eligible
from fedjax_lib.core.evaluation.metrics import class_outcomes
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.placement.map_clients import store
from fedjax_lib.core.round.method import Method, Setup
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError


class Standing(Record):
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
    def of(cls, sums: dict[str, PyTree]) -> "Standing":
        accuracy = trees.safe_divide(sums["right"], sums["examples"])
        return cls(*difference(*sums["rates"]), accuracy, jnp.zeros(()), sums.get("cells"))


def survey(
    method: Method, state: State, cohort: Cohort, criterion: Criterion, pools_cells: bool
) -> tuple[State, Inbox, Inbox]:
    """The state in which the cohort remembers its "counts" and the server has their "standing", and both inboxes."""

    def count(client: Client) -> tuple[PyTree, Memory]:
        model = method.personal_model(state, client) if method.personal_model else method.global_model(state)
        counts = cell_sums(client, (2, 1), lambda batch: class_outcomes(method.task, model, batch))[:, 0]
        return _sums(counts, criterion, pools_cells), {"counts": counts}

    census = ask(state, cohort, method.channel, count)
    standing = Standing.of(census.combined.statistics)
    # Only this entry is taken, so that the rest of the clients' table is not copied.
    counts = store(state.clients, census.memory, census.repliers, cohort.data, cohort.execution)["counts"]
    counted = state.replace(clients={**state.clients, "counts": counts})
    gaps = ask(
        counted, cohort, method.channel, lambda client: (gap_of(client.memory["counts"], standing, criterion), {})
    )
    mean_gap = trees.safe_divide(gaps.combined.statistics, gaps.counts["replies"])
    return counted.with_server(standing=standing.replace(mean_gap=mean_gap)), census, gaps


def gap_of(counts: jax.Array, pooled: Standing, criterion: Criterion) -> jax.Array:
    own = Standing.of(_sums(counts, criterion))
    return jnp.abs(jnp.where(own.defined, own.disparity - pooled.disparity, own.accuracy - pooled.accuracy))


def cell_counts(counts: jax.Array) -> jax.Array:
    """The examples by group and label."""
    return counts[:, 0]


def no_counts(task: Task, setup: Setup) -> jax.Array:
    """A client's first `class_outcomes` by group, after refusing a problem that is not binary."""
    groups, sample = count_groups(setup.data, "fairfed"), setup.data.sample()
    classes = jax.eval_shape(lambda: class_outcomes(task, task.layout.join(**setup.model), sample)).shape[-1]
    if (groups, classes) != (2, 2):
        raise UsageError(
            f"fairfed needs two sensitive groups and two classes; got {groups} and {classes}. Merge some, or use gdrfa."
        )
    return jnp.zeros((2, 3, 2), jnp.int32)


def no_standing(pools_cells: bool, setup: Setup) -> Standing:
    return Standing.of(_sums(jnp.zeros((2, 3, 2), jnp.int32), "equal_opportunity", pools_cells))


def _sums(counts: jax.Array, criterion: Criterion, with_cells: bool = False) -> dict[str, PyTree]:
    """No more of a client's counts than the server needs."""
    true, _, right = counts.sum(axis=(0, 2))
    sums = {"rates": favoured_and_eligible(counts, criterion), "right": right, "examples": true}
    return sums | {"cells": cell_counts(counts)} if with_cells else sums
