"""The links that work in one round, and their mixing weights."""

from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Key, Record, Scalar, static
from fedjax_lib.core.data import NOBODY
from fedjax_lib.errors import UsageError
from fedjax_lib.peers.graphs import Graph, adjacency
from fedjax_lib.peers.wiring import DegreeBlock, blocks_of

Weights = Literal["metropolis", "push_sum", "uniform"]


class Links(NamedTuple):
    """A block in one round: the links that carry a message, and the weights of those and of each node itself."""

    nodes: jax.Array
    senders: jax.Array
    arrived: jax.Array
    weights: jax.Array
    own_weight: jax.Array


class Availability(Record):
    """The network in one round.

    Attributes:
        live: For each client, whether it takes part.
        key: Decides which links fail.
        failures: The chance that one does.
        directed: Whether the two directions between a pair fail apart.
    """

    live: jax.Array
    key: Key
    failures: Scalar | None = None
    directed: bool = static(default=False)

    def open(self, blocks: list[DegreeBlock], rule: Weights) -> list[Links]:
        """The links of `blocks`. Weights come from those that work, so what a failed one would carry is not lost."""
        arrivals = [self._carries(block.senders, block.nodes[:, None]) for block in blocks]
        sent = jnp.zeros(len(self.live), jnp.int32)
        for block, arrived in zip(blocks, arrivals, strict=True):
            sent = sent.at[block.senders].add(arrived, mode="drop")
        sent = sent.astype(float)
        return [_weighed(block, arrived, sent, rule) for block, arrived in zip(blocks, arrivals, strict=True)]

    def _carries(self, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        is_live = partial(jnp.take, self.live, mode="fill", fill_value=False)
        carries = (senders >= 0) & (senders != receivers) & is_live(senders) & is_live(receivers)
        if self.failures is None:
            return carries

        @jnp.vectorize
        def luck(one: jax.Array, other: jax.Array) -> jax.Array:
            return jax.random.uniform(derive(self.key, Purpose.FAULTS, one, other), dtype=jnp.float32)

        unordered = jnp.minimum(senders, receivers), jnp.maximum(senders, receivers)
        return carries & (luck(*((senders, receivers) if self.directed else unordered)) >= self.failures)


def shuffled(blocks: list[DegreeBlock], key: Key, clients: int) -> list[DegreeBlock]:
    """The same graph, with its nodes in random places."""
    nodes = jnp.concatenate([block.nodes for block in blocks])
    moved = jnp.arange(clients, dtype=jnp.int32).at[nodes].set(jax.random.permutation(key, nodes), unique_indices=True)
    return jax.tree.map(lambda ids: moved.at[ids].get(mode="fill", fill_value=NOBODY), blocks)


def check_weights(weights: Weights, graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise UsageError(f"graph must be one such as peers.ring() or peers.from_edges(pairs); got {graph!r:.60}.")
    checks.choice("weights", weights, get_args(Weights))
    if graph.directed and weights == "metropolis":
        raise UsageError("Metropolis weights need links that go both ways. On a directed graph use weights='push_sum'.")


def mixing_matrix(graph: Graph, nodes: int, weights: Weights = "metropolis") -> Any:
    """The SciPy sparse matrix `W` by which `nodes` nodes mix when nothing fails: `W[i, j]` weighs what `j` sends `i`.

    With degrees that do not count the node itself, the weights of an edge are:

        "metropolis"   1 / (1 + max(degree_i, degree_j)); rows and columns sum to 1
        "push_sum"     1 / (1 + out-degree_j); columns sum to 1
        "uniform"      1 / (1 + in-degree_i); rows sum to 1
    """
    from scipy import sparse

    check_weights(weights, graph)
    checks.count("nodes", nodes)
    if (edges := graph.edges(nodes)).dtype.kind == "U" or ((edges < 0) | (edges >= nodes)).any():
        raise UsageError(f"The graph's ends must be whole numbers from 0 to {nodes - 1}, as nodes is {nodes}.")
    blocks = blocks_of(adjacency(edges, nodes, graph.directed), np.arange(nodes))
    all_live = Availability(jnp.ones(nodes, bool), jax.random.key(0))
    opened = jax.jit(Availability.open, static_argnums=2)(all_live, blocks, weights)
    entries = []
    for ids, senders, arrived, shares, own in jax.device_get(opened):
        entries += [(own, ids, ids), (shares[arrived], np.repeat(ids, arrived.sum(axis=1)), senders[arrived])]
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=(nodes, nodes))


def _weighed(block: DegreeBlock, arrived: jax.Array, sent: jax.Array, rule: Weights) -> Links:
    theirs = trees.take(sent, block.senders)
    own = sent[block.nodes]
    if rule == "push_sum":
        return Links(*block, arrived, arrived / (1 + theirs), 1 / (1 + own))
    degree = jnp.maximum(theirs, own[:, None]) if rule == "metropolis" else arrived.sum(axis=1, keepdims=True)
    weights = arrived / (1 + degree)
    return Links(*block, arrived, weights, 1 - weights.sum(axis=1))
