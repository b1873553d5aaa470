"""Who may talk to whom. A graph is a rule for its edges, and takes its size from the data."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError

_MOST_DRAWS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A network, stored by its edges. Its nodes are the clients that train, in the order of their ids.

    Attributes:
        name: For messages.
        edges: `(nodes) ->` a row `(source, target)` for each edge. Repeats, and edges to oneself, are left out.
        directed: Whether messages travel only from source to target.
        shuffled: Whether the nodes take new random places in every round. Only such a graph may be disconnected.
        of_clients: Whether the ends are clients' ids or names. Otherwise they count the nodes, from 0.
    """

    name: str
    edges: Callable[[int], np.ndarray] = dataclasses.field(repr=False)
    directed: bool = False
    shuffled: bool = False
    of_clients: bool = False


def ring(*, directed: bool = False) -> Graph:
    """Each node is linked to the next, and the last to the first."""
    return Graph("ring", lambda nodes: _to_next(np.arange(nodes), axis=0), directed)


def torus(*, directed: bool = False) -> Graph:
    """A grid whose rows and columns are rings. It is as nearly square as the number of nodes allows."""

    def edges(nodes: int) -> np.ndarray:
        rows = max(divisor for divisor in range(1, math.isqrt(nodes) + 1) if nodes % divisor == 0)
        if rows == 1:
            raise UsageError(f"A torus needs rows and columns, and {nodes} nodes fill only one row. Use a ring.")
        grid = np.arange(nodes).reshape(rows, -1)
        return np.concatenate([_to_next(grid, axis) for axis in (0, 1)])

    return Graph("torus", edges, directed)


def complete() -> Graph:
    """Each node is linked to every other."""
    return Graph("complete", lambda nodes: np.column_stack(np.triu_indices(nodes, 1)))


def star() -> Graph:
    """The first node is linked to every other."""
    return Graph("star", lambda nodes: np.column_stack([np.zeros(nodes, int), np.arange(nodes)]))


def erdos_renyi(degree: float | None = None, *, directed: bool = False, seed: int = 0) -> Graph:
    """Each edge exists with chance `degree / (nodes - 1)`. The graph is drawn again until it is connected.

    Args:
        degree: How many others a node hears on average. By default `2 ln(nodes)`, twice what connects a large graph.
        directed: Draws each direction by itself.
        seed: Chooses the graph.
    """
    if degree is not None:
        checks.number("degree", degree, above=0)
    checks.count("seed", seed, at_least=0)

    def edges(nodes: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        mean = degree or 2 * math.log(nodes)
        for _ in range(_MOST_DRAWS):
            count = rng.binomial(nodes**2, min(mean / max(nodes - 1, 1), 1))
            pairs = np.column_stack(np.divmod(rng.choice(nodes**2, count, replace=False), nodes))
            pairs = pairs if directed else pairs[pairs[:, 0] < pairs[:, 1]]
            if not components(adjacency(pairs, nodes, directed)).any():
                return pairs
        raise UsageError(
            f"degree is {mean:.3g}, and none of {_MOST_DRAWS} such graphs on {nodes} nodes was connected. "
            f"Raise it to about {math.ceil(2 * math.log(nodes))}."
        )

    return Graph("erdos_renyi", edges, directed)


def random_matching() -> Graph:
    """The nodes pair off afresh in every round. Of an odd number, one is left alone."""
    return Graph("random_matching", lambda nodes: np.arange(nodes - nodes % 2).reshape(-1, 2), shuffled=True)


def from_edges(edges: Iterable[Sequence[int | str]], *, directed: bool = False) -> Graph:
    """A graph of your own, from pairs `(source, target)` such as the `edges` of a NetworkX graph.

    An end is a client's id. As text it is a client's name, or its id if the clients have no names. The edges of a
    client that never trains, because it is empty or held out, are left out.
    """
    try:
        pairs = np.array(edges if isinstance(edges, np.ndarray) else list(edges))
    except (TypeError, ValueError):
        pairs = np.zeros(0)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iuU":
        raise UsageError(f"edges must be pairs of clients' ids or names, such as [[0, 1], [1, 2]]; got {edges!r:.60}.")
    return Graph("from_edges", lambda nodes: pairs, directed, of_clients=True)


def adjacency(edges: np.ndarray, nodes: int, directed: bool) -> Any:
    """A sparse matrix whose row `i` marks the nodes that `i` hears."""
    from scipy import sparse

    sources, targets = edges[edges[:, 0] != edges[:, 1]].T
    hears = sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), shape=(nodes, nodes))
    return hears if directed else hears + hears.T


def components(hears: Any) -> np.ndarray:
    """A label for each node, from 0. Nodes share one if each can reach the other."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(hears, connection="strong")[1]


def _to_next(grid: np.ndarray, axis: int) -> np.ndarray:
    return np.column_stack([grid.ravel(), np.roll(grid, -1, axis).ravel()])
