"""Rules that give every training example to exactly one client."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedjax_lib.core import checks
from fedjax_lib.datasets.source import Source
from fedjax_lib.errors import UsageError


class Assignment(NamedTuple):
    """The client of each training example, and of each test example where the rule knows it."""

    num_clients: int
    train: np.ndarray
    test: np.ndarray | None = None


Partition = Callable[[Source, np.random.Generator], Assignment]


def iid(clients: int = 20) -> Partition:
    """Shuffle, and deal equal parts.

    Args:
        clients: The number of clients.
    """
    checks.count("clients", clients)

    def partition(source: Source, rng: np.random.Generator) -> Assignment:
        _require_examples(source, clients, 1, "one example")
        return Assignment(clients, rng.permutation(source.size) % clients)

    return partition


def dirichlet(clients: int = 20, alpha: float = 0.5, min_size: int = 1) -> Partition:
    """Split each class among the clients by shares drawn from a Dirichlet distribution.

    Args:
        clients: The number of clients.
        alpha: The concentration. At 0.1 a client has few classes, and at 100 nearly the pooled mix.
        min_size: Smaller clients are filled up to this with examples of the largest. Nothing is redrawn, so
            it works for any alpha.
    """
    checks.count("clients", clients)
    checks.number("alpha", alpha, above=0)
    checks.count("min_size", min_size, at_least=0)

    def partition(source: Source, rng: np.random.Generator) -> Assignment:
        _require_examples(source, clients, min_size, f"min_size={min_size} examples")
        labels, owners = _labels(source, "dirichlet"), np.empty(source.size, np.int64)
        for rows in rows_by_group(labels, rng):
            bounds = np.cumsum(rng.dirichlet(np.full(clients, float(alpha))))
            owners[rows] = np.searchsorted(bounds[:-1], (np.arange(len(rows)) + rng.random()) / len(rows))
        return Assignment(clients, _fill_up(owners, labels, clients, min_size, rng))

    return partition


def shards(clients: int = 20, shards_per_client: int = 2) -> Partition:
    """Sort by label, cut into equal shards, and deal a few to each client, as in the FedAvg paper.

    Args:
        clients: The number of clients.
        shards_per_client: How many shards, and so roughly how many classes, a client gets.
    """
    checks.count("clients", clients)
    checks.count("shards_per_client", shards_per_client)

    def partition(source: Source, rng: np.random.Generator) -> Assignment:
        _require_examples(source, clients, shards_per_client, f"shards_per_client={shards_per_client} examples")
        count, owners = clients * shards_per_client, np.empty(source.size, np.int64)
        by_label = np.concatenate(rows_by_group(_labels(source, "shards"), rng))
        owners[by_label] = (rng.permutation(count) % clients)[np.arange(source.size) * count // source.size]
        return Assignment(clients, owners)

    return partition


def natural(clients: int | None = None) -> Partition:
    """Keep the clients that the data comes with.

    Args:
        clients: How many there must be, if you want that checked.
    """

    def partition(source: Source, rng: np.random.Generator) -> Assignment:
        if source.train_clients is None:
            raise UsageError("This data set has no clients of its own. Use the partition iid, dirichlet or shards.")
        count = 1 + max(int(ids.max()) for ids in (source.train_clients, source.test_clients) if ids is not None)
        if clients not in (None, count):
            raise UsageError(f"clients is {clients}, but the data comes with {count}. Leave it out.")
        return Assignment(count, source.train_clients, source.test_clients)

    return partition


PARTITIONS: dict[str, Callable[..., Partition]] = {rule.__name__: rule for rule in (dirichlet, iid, natural, shards)}


def rows_by_group(groups: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of each value that occurs, in order of value, and shuffled within each."""
    order = np.lexsort((rng.random(len(groups)), groups))
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def ranks_within(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place in a random order of its group."""
    order = np.lexsort((rng.random(len(groups)), groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _fill_up(
    owners: np.ndarray, labels: np.ndarray, clients: int, minimum: int, rng: np.random.Generator
) -> np.ndarray:
    missing = np.maximum(minimum - np.bincount(owners, minlength=clients), 0)
    if missing.any():
        # The highest ranks are the largest clients' surplus. Handed out by label, they keep the skew.
        given = np.argsort(-ranks_within(owners, rng), kind="stable")[: missing.sum()]
        takers = rng.permutation(clients)
        owners[given[np.argsort(labels[given], kind="stable")]] = np.repeat(takers, missing[takers])
    return owners


def _labels(source: Source, rule: str) -> np.ndarray:
    if source.classes is None or source.train["y"].ndim != 1:
        raise UsageError(f"The {rule} partition needs one class label an example, which this data lacks. Use iid.")
    return source.train["y"]


def _require_examples(source: Source, clients: int, each: int, what: str) -> None:
    if clients * each > source.size:
        raise UsageError(
            f"{source.size} examples cannot give clients={clients} at least {what} each. "
            f"Use at most {source.size // each} clients."
        )
