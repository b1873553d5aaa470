"""What the server holds after an exchange."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import PyTree, Record, Scalar, static, unset
from fedjax_lib.core.data import NOBODY
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.roles import AVERAGED
from fedjax_lib.errors import UsageError


class Inbox(Record):
    """The replies, combined and counted.

    Attributes:
        combined: The replies as one, each role reduced by its own rule.
        share: The weight of the usable replies, as a fraction of the population's. Under an aggregator all weigh alike.
        examples: The number of examples that the clients of those replies hold.
        cohort: Who was asked.
        weights: Each member's weight; 0 without a usable reply.
        usable: Whether each member's reply arrived, is finite and counts.
        replies: The replies with one row a member, if the channel keeps them; zeros without a usable reply.
        reply_bytes: The size of each member's reply.
        memory: The members' next memory, still on their devices. The round stores it.
        accepted: Whether there were enough replies for the round to count.
        counts: Of replies, faults, steps and bytes.
        records: Each member's steps, metrics and update norm, if the cohort records them.
        uplink: The server's next state for the uplink's transforms, if they have any. The round stores it.
        by_cluster: If the channel has a `membership`: the averaged roles, combined within each cluster, one row each.
        cluster_weights: The weight behind each of those rows. A row without any is zeros.
        passed: The names of the transforms that the replies went through.
    """

    combined: Reply
    share: Scalar
    examples: jax.Array = unset()
    cohort: Cohort = unset()
    weights: jax.Array = unset()
    usable: jax.Array = unset()
    replies: Reply | None = None
    reply_bytes: jax.Array = unset()
    memory: PyTree = None
    accepted: jax.Array | bool = True
    counts: dict[str, Any] = dataclasses.field(default_factory=dict)
    records: dict[str, jax.Array] | None = None
    uplink: dict[str, PyTree] | None = None
    by_cluster: Reply = unset()
    cluster_weights: jax.Array = unset()
    passed: tuple[str, ...] = static(default=())

    @property
    def repliers(self) -> jax.Array:
        """The cohort's ids, with one past the end for members without a usable reply. `trees.put` skips those."""
        return jnp.where(self.usable, self.cohort.clients, NOBODY)

    @property
    def rows(self) -> Reply:
        """`replies`, for a server that cannot do without them."""
        if self.replies is None:
            raise UsageError("The server reads single replies, so its channel must keep them: channel.keeping().")
        return self.replies

    def with_combined(self, **roles: PyTree) -> Self:
        """A copy with some roles of the combined reply replaced."""
        return self.replace(combined=self.combined.replace(**roles))

    def only(self, chosen: jax.Array) -> Self:
        """The inbox in which the weighted means are those of the `chosen` members. It needs the replies one by one."""
        weights = jnp.where(chosen, self.weights, 0)
        averaged = {role.value: rows for role, rows in self.rows.payload().items() if role in AVERAGED}
        return self.with_combined(**trees.mean_of_rows(averaged, weights)).replace(
            share=self.share * trees.safe_divide(weights.sum(), self.weights.sum()),
            weights=weights,
            usable=self.usable & chosen,
            accepted=self.accepted & (weights > 0).any(),
        )
