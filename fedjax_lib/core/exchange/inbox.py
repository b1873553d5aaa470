"""What the server holds after an exchange."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import PyTree, Record, static
from fedjax_lib.core.data import NOBODY
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.roles import AVERAGED


class Inbox(Record):
    """The replies, combined and counted. In a loop of your own, most methods need only the first two fields.

    Attributes:
        combined: The replies as one, each role reduced by its own rule.
        share: The weight of the usable replies, as a fraction of the population's. Under an aggregator all weigh alike.
        examples: The number of examples that the clients of those replies hold.
        cohort: Who was asked.
        weights: Each member's weight; 0 without a usable reply.
        replies: The replies with one row a member, if the channel keeps them; zeros without a usable reply.
        memory: The members' next memory, still on their devices. `settle` stores it.
        accepted: Whether there were enough replies for the round to count.
        counts: Of replies, faults, steps and bytes.
        uplink: The server's next state for the uplink's stages, if they have any. `settle` stores it.
        by_cluster: If the channel has a `membership`: the averaged roles, combined within each cluster, one row each.
        cluster_weights: The weight behind each of those rows. A row without any is zeros.
        passed: The names of the uplink's stages that the replies went through.
    """

    combined: Reply
    share: Any = 1.0
    examples: Any = None
    cohort: Cohort = None  # type: ignore[assignment]
    weights: Any = None
    replies: Reply | None = None
    memory: PyTree = None
    accepted: Any = True
    counts: dict[str, Any] = dataclasses.field(default_factory=dict)
    uplink: dict[str, PyTree] | None = None
    by_cluster: Any = None
    cluster_weights: Any = None
    passed: tuple[str, ...] = static(default=())

    @property
    def repliers(self) -> jax.Array:
        """The cohort's ids, with one past the end for members without a usable reply. `trees.put` skips those."""
        return jnp.where(self.weights > 0, self.cohort.clients, NOBODY)

    def only(self, chosen: jax.Array) -> "Inbox":
        """The inbox in which the weighted means are those of the `chosen` members. It needs the replies one by one."""
        assert self.replies is not None
        weights = jnp.where(chosen, self.weights, 0)
        means = {
            role.value: trees.mean_of_rows(rows, weights)
            for role, rows in self.replies.payload().items()
            if role in AVERAGED
        }
        return self.replace(
            combined=self.combined.replace(**means),
            share=self.share * trees.safe_divide(weights.sum(), self.weights.sum()),
            weights=weights,
            accepted=self.accepted & (weights > 0).any(),
        )
