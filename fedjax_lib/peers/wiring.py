"""A graph laid over a federation's clients, in arrays that cost by the edges. This runs once, on the host."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.errors import UsageError
from fedjax_lib.peers.graphs import Graph, adjacency, components


class DegreeBlock(NamedTuple):
    """Nodes of like degree, with a row for each of the nodes that it hears. `NOBODY` fills a row up.

    Degrees in a block differ by less than a factor of two, so even a star takes at most two places an edge.
    """

    nodes: Any
    senders: Any


def wire(graph: Graph, data: FederatedData) -> list[DegreeBlock]:
    """The graph's blocks, in clients' ids. A fixed graph that is not connected is refused."""
    if checks.is_traced(data):
        raise UsageError("The graph is laid out on the host, so init needs data that is not traced. Close over it.")
    members = np.flatnonzero(np.diff(np.asarray(data.train.offsets))[: data.participants])
    edges = graph.edges(len(members))
    names = data.about.clients
    if graph.of_clients:
        hears = adjacency(_ids(edges, data.num_clients, names), data.num_clients, graph.directed)[members][:, members]
    else:
        hears = adjacency(edges, len(members), graph.directed)
    if not graph.shuffled and (part := components(hears)).any():
        apart = members[0], members[np.argmax(part != part[0])]
        one, other = (names[each] if names else int(each) for each in apart)
        raise UsageError(
            f"The graph is not connected: no path of clients that train leads from {one!r} to {other!r} and back, "
            "so their models could never agree. Add edges."
        )
    return blocks_of(hears, members)


def blocks_of(hears: Any, ids: np.ndarray) -> list[DegreeBlock]:
    """The blocks of an adjacency matrix whose nodes have these `ids`."""
    degrees = np.diff(hears.indptr)
    doublings = np.ceil(np.log2(np.maximum(degrees, 1)))

    def block(nodes: np.ndarray) -> DegreeBlock:
        filled = np.arange(max(degrees[nodes].max(), 1)) < degrees[nodes, None]
        senders = np.full(filled.shape, NOBODY, np.int32)
        senders[filled] = ids[hears[nodes].sorted_indices().indices]
        return DegreeBlock(ids[nodes].astype(np.int32), senders)

    return [block(np.flatnonzero(doublings == each)) for each in np.unique(doublings)]


def _ids(edges: np.ndarray, clients: int, names: tuple[str, ...] | None) -> np.ndarray:
    ends, places = np.unique(edges, return_inverse=True)
    if names and edges.dtype.kind == "U":
        id_of = {name: index for spelt in (map(_as_seen, names), names) for index, name in enumerate(spelt)}
        ids = [id_of.get(end, id_of.get(_as_seen(end), -1)) for end in ends]
        valid = f"have names such as {', '.join(map(repr, names[:3]))}"
    else:  # Spreadsheets and NumPy write a whole number with decimals too.
        numbers = [float(end) if re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", str(end)) else -1.0 for end in ends]
        ids = [int(each) if each.is_integer() else -1 for each in numbers]
        valid = f"are numbered 0 to {clients - 1}"
    for end, index in zip(ends.tolist(), ids, strict=True):
        if not 0 <= index < clients:
            raise UsageError(f"edges has the end {end!r}, which is no client. The clients {valid}.")
    return np.array(ids)[places].reshape(edges.shape)


def _as_seen(name: str) -> str:
    """One spelling for the ways to store an accent or a space."""
    return " ".join(unicodedata.normalize("NFC", name).split())
