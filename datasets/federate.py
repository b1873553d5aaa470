"""From a pooled data set and a partition to a federation."""

import numpy as np

from fedjax_lib.core import checks
from fedjax_lib.core.data import FederatedData, Split, count_rows
from fedjax_lib.datasets.partitions import Partition, ranks_within, rows_by_group
from fedjax_lib.datasets.source import Source


def federate(source: Source, partition: Partition, *, seed: int = 0, validation: float = 0.0) -> FederatedData:
    """Divide a data set among clients. No example is lost or repeated.

    Each client's test examples have the label mix of its training examples, so that a personal model is
    scored on its own distribution. Together they are the source's whole test set.

    Args:
        source: The data set.
        partition: The rule for the training examples.
        seed: Decides everything that is drawn.
        validation: The share of each client's training examples that is held out for validation.
    """
    checks.count("seed", seed, at_least=0)
    checks.number("validation", validation, at_least=0, below=1)
    train_rng, test_rng, validation_rng = np.random.default_rng(seed).spawn(3)
    clients, owners, test_owners = partition(source, train_rng)

    def split(examples: dict[str, np.ndarray], owners: np.ndarray, keep: np.ndarray | bool = True) -> Split:
        rows = np.flatnonzero(np.broadcast_to(keep, owners.shape))
        rows = rows[np.argsort(owners[rows], kind="stable")]
        sizes = np.bincount(owners[rows], minlength=clients + 1)[:clients]
        return Split.of({field: column[rows] for field, column in examples.items()}, sizes)

    test = None
    if source.test is not None:
        test = split(
            source.test, _matching_owners(source, owners, clients, test_rng) if test_owners is None else test_owners
        )
    if validation == 0:
        return FederatedData.of(split(source.train, owners), None, test, source.preprocess)
    sizes = np.bincount(owners, minlength=clients)
    held_out = ranks_within(owners, validation_rng) < np.minimum(np.rint(validation * sizes), sizes - 1)[owners]
    train, held = split(source.train, owners, ~held_out), split(source.train, owners, held_out)
    return FederatedData.of(train, held, test, source.preprocess)


def _matching_owners(source: Source, owners: np.ndarray, nobody: int, rng: np.random.Generator) -> np.ndarray:
    """Deal each class's test examples in proportion to the clients' training examples of that class."""
    assert source.test is not None
    test_size = count_rows(source.test, "The test set")
    if source.classes is not None and source.train["y"].ndim == 1:
        train_labels, test_labels = source.train["y"], source.test["y"]
    else:
        train_labels, test_labels = np.zeros(source.size, int), np.zeros(test_size, int)
    holders = {train_labels[rows[0]]: np.sort(owners[rows]) for rows in rows_by_group(train_labels, rng)}
    test_owners = np.full(test_size, nobody)
    for rows in rows_by_group(test_labels, rng):
        if len(rows) and (known := holders.get(test_labels[rows[0]])) is not None:
            evenly = (np.arange(len(rows)) * len(known) + rng.integers(len(known))) // len(rows)
            test_owners[rows] = known[evenly]
    return test_owners
