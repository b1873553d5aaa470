"""A tier of edge servers between the clients and the cloud. Whatever the edges hold has them as its first axis."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks

LINKS = ("bytes_client_edge", "bytes_edge_cloud")
"""The metrics that split a round's traffic, down and up together, by kind of link."""


@dataclasses.dataclass(frozen=True)
class Edges:
    """`count` edges, and the edge of each client. A short `assignment` repeats; without one the edges take turns."""

    count: int
    assignment: Sequence[int] = ()

    def __post_init__(self) -> None:
        checks.count("edges", self.count)
        for edge in self.assignment:
            checks.count("assignment", edge, at_least=0)
            if edge >= self.count:
                raise fj.UsageError(f"assignment must number the edges from 0 to {self.count - 1}; got {edge}.")

    def of(self, clients: jax.Array) -> jax.Array:
        if len(self.assignment) == 0:
            return clients % self.count
        return jnp.asarray(self.assignment)[clients % len(self.assignment)]

    def serving(self, clients: jax.Array, chosen: jax.Array) -> jax.Array:
        """For each edge, whether one of its clients is among the `chosen`."""
        return jnp.zeros(self.count, bool).at[self.of(clients)].max(chosen)

    def gathering(self, channel: fj.Channel) -> fj.Channel:
        """The channel on which each edge combines the replies of its own clients."""
        return channel.replace(membership=lambda state, client, reply: self.of(client.id) == jnp.arange(self.count))

    def copies(self, tree: fj.PyTree) -> fj.PyTree:
        return jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (self.count,)), tree)
