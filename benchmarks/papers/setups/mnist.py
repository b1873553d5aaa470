"""MNIST as the papers on FEDL, pFedMe, edge servers and digital twins divide it."""

import dataclasses

import numpy as np

from fedjax_lib import datasets
from fedjax_lib.datasets.dealing import apportion

TWIN_SIZES = np.random.default_rng(0).integers(100, 1001, 20).tolist()


def standardised() -> datasets.Source:
    """All 70,000 images, standardised pixel by pixel."""
    mnist = datasets.mnist()
    x, y = (np.concatenate([mnist.train[field], mnist.test[field]]) for field in "xy")
    x = x.reshape(len(x), -1).astype(np.float32)
    return datasets.Source({"x": (x - x.mean(axis=0)) / (x.std(axis=0) + 0.001), "y": y}, classes=10)


def first_images(count: int) -> datasets.Source:
    mnist = datasets.mnist()
    return dataclasses.replace(mnist, train={name: rows[:count] for name, rows in mnist.train.items()})


def one_digit_each(clients: int = 50) -> datasets.Partition:
    """The clients are numbered in the order of their digits, so that a list can assign them to edges."""

    def deal(source: datasets.Source, rng: np.random.Generator) -> datasets.Assignment:
        owners = datasets.classes(clients, 1)(source, rng).train
        _, first_rows = np.unique(owners, return_index=True)
        ranks = np.argsort(np.argsort(source.train["y"][first_rows], stable=True))
        return datasets.Assignment(clients, ranks[owners])

    return deal


def three_digits_each(clients: int = 100) -> datasets.Partition:
    """FEDL's: client k holds the digits k, k + 1 and k + 2; ten of each, and a log-normal share of the rest."""

    def deal(source: datasets.Source, rng: np.random.Generator) -> datasets.Assignment:
        owners = np.empty(source.size, int)
        for digit in range(10):
            holders = np.flatnonzero((digit - np.arange(clients)) % 10 < 3)
            rows = np.flatnonzero(source.train["y"] == digit)
            sizes = apportion(len(rows), rng.lognormal(0, 2, len(holders)), least=10)
            owners[rng.permutation(rows)] = np.repeat(holders, sizes)
        return datasets.Assignment(clients, owners)

    return deal


def two_digits_each(released: bool = False, seed: int = 1) -> datasets.Source:
    """pFedMe's: client k of 20 holds the digits k and k + 1.

    The authors' `released` generator hands out the parts of all digits in turn, so one that was cut from one digit is
    asked of another. Where too few of those are left, the client gets none, and holds a single digit.
    """
    images = standardised().train
    labels = images["y"]
    rng = np.random.RandomState(seed)
    parts = np.array([_four_unequal_parts(total, rng) for total in np.bincount(labels)])
    in_turn = iter(parts.T.flat)
    by_digit = [iter(row) for row in parts]
    owners = np.full(len(labels), -1)
    for client in range(20):
        for digit in (client % 10, (client + 1) % 10):
            size = next(in_turn if released else by_digit[digit])
            free = np.flatnonzero((labels == digit) & (owners < 0))
            if size <= len(free) - released:
                owners[free[:size]] = client
    dealt = owners >= 0
    return datasets.Source(
        {name: rows[dealt] for name, rows in images.items()}, classes=10, train_clients=owners[dealt]
    )


def _four_unequal_parts(total: int, rng: np.random.RandomState) -> list[int]:
    """Each but the last is from a fifth to a half of what is left."""
    parts = []
    for _ in range(3):
        left = total - sum(parts)
        parts.append(rng.randint(left // 5, left // 2))
    return [*parts, total - sum(parts)]
