"""A mixture of groups that cut across clients, and what it means for each client."""

from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.cells import Grid, cell_sums, ones
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.evaluation.groups import count_groups
from fedjax_lib.core.exchange.client_side import Request
from fedjax_lib.core.exchange.server_side import exchange

Axis = Literal["client", "sensitive", "label"]


class GroupMixture(fj.Record):
    """Its arrays have the axes client, sensitive group and label. One that does not divide the groups has length 1.

    Attributes:
        counts: Each client's examples in each cell. Its first axis is always whole.
        sizes: Each group's examples.
        lam: Each group's weight.
    """

    counts: jax.Array
    sizes: jax.Array
    lam: jax.Array

    @classmethod
    def of(cls, counts: jax.Array, by_client: bool) -> "GroupMixture":
        """The mixture that is the pooled data."""
        sizes = counts if by_client else counts.sum(axis=0, keepdims=True)
        return cls(counts, sizes, sizes / sizes.sum())

    @property
    def grid(self) -> Grid:
        return self.counts.shape[1:]

    @property
    def chances(self) -> jax.Array:
        """`pi`: each client's share of the mixture."""
        return jnp.sum(self.counts * trees.safe_divide(self.lam, self.sizes), axis=(1, 2))

    def example_weights(self, client: jax.Array) -> jax.Array:
        """The weights by cell under which a client's mean loss, times its chance, is its part of the mixture's."""
        counts, sizes, lam = trees.take((self.counts, self.sizes, self.lam), client)
        each = trees.safe_divide(lam, sizes)
        return trees.safe_divide(each * counts.sum(), jnp.sum(each * counts))

    def group_means(self, clients: jax.Array, sums: jax.Array) -> jax.Array:
        """Some clients' sums by cell, as their part of each group's mean. Rows without a client must be zeros."""
        totals = add_at(jnp.zeros_like(self.lam), jnp.minimum(clients, len(self.lam) - 1), sums)
        return trees.safe_divide(totals, self.sizes)


def check_axes(groups: Sequence[str]) -> tuple[str, ...]:
    axes = (groups,) if isinstance(groups, str) else tuple(groups)
    if not axes:
        raise fj.UsageError(f"groups must name at least one of {', '.join(get_args(Axis))}; got {groups!r}.")
    for axis in axes:
        checks.choice("groups", axis, get_args(Axis))
    return axes


def first_mixture(task: fj.Task, axes: tuple[str, ...], setup: fj.Setup) -> GroupMixture:
    """Ask every client, once, how many examples it has in each cell."""
    data = setup.data
    if data.storage == "host":
        raise fj.UsageError(
            "gdrfa asks clients outside its cohort, who are not streamed. Keep the data on the devices."
        )
    if data.drift is not None:
        raise fj.UsageError("gdrfa counts its groups once, and this data changes over the rounds. Leave the drift out.")
    groups = count_groups(data, 'groups="sensitive"') if "sensitive" in axes else 1
    grid = groups, _count_classes(task, setup) if "label" in axes else 1
    everyone = fj.make_cohort(data, jnp.arange(data.num_clients), key=setup.key)

    def count(_: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return fj.Reply(statistics=cell_sums(client, grid, ones)), {}

    blank = fj.State(None, None, {}, {}, setup.round, {})
    census = exchange(blank, everyone, Request(lambda *_: {}, count, fj.Channel(keep_replies=True)))
    return GroupMixture.of(census.rows.statistics, "client" in axes)


def _count_classes(task: fj.Task, setup: fj.Setup) -> int:
    sample = setup.data.sample()
    if task.predict is None or "y" not in sample or trees.is_float(sample["y"]):
        raise fj.UsageError('groups="label" needs a classifier and whole-number labels. Try groups="client".')
    return jax.eval_shape(fj.as_logits, task.shapes_of("predict", task.join(setup.model), sample)).shape[-1]
