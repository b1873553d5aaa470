"""The splits of MNIST and the models that the authors of FedGen and FedProto released."""

from functools import partial

import jax
import numpy as np
from flax import linen as nn

import fedjax_lib as fj
from fedjax_lib import datasets

CLIENTS = 20
CLASSES = 10
TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Conv = partial(nn.Conv, kernel_init=TORCH_INIT)
Dense = partial(nn.Dense, kernel_init=TORCH_INIT)
Examples = dict[str, np.ndarray]


class FedGenNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x / 127.5 - 1
        for channels in (6, 16):
            x = Conv(channels, (3, 3), strides=2, padding=1)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return Dense(CLASSES)(Dense(32)(x.reshape(len(x), -1)))


class DropoutHead(nn.Module):
    @nn.compact
    def __call__(self, embedding: jax.Array, train: bool) -> jax.Array:
        return Dense(CLASSES)(nn.Dropout(0.5, deterministic=not train)(embedding))


class FedProtoNet(nn.Module):
    channels: int = 20

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = (x / 255 - 0.1307) / 0.3081
        for channels in (10, self.channels):
            x = nn.relu(nn.max_pool(Conv(channels, (5, 5), padding="VALID")(x), (2, 2), strides=(2, 2)))
        x = nn.Dropout(0.5, broadcast_dims=(1, 2), deterministic=not train)(x)
        return DropoutHead(name="head")(nn.relu(Dense(50)(x.reshape(len(x), -1))), train)


def fedavg_with_private_statistics(task: fj.Task, learning_rate: float = 0.01) -> fj.Algorithm:
    """In FedGen's code the clients keep their BatchNorm statistics, under FedAvg too."""
    return fj.keeping_private(fj.averaging(task, learning_rate), "untrained").build("fedavg")


def fedgen_split(seed: int = 0) -> fj.FederatedData:
    source = datasets.mnist()
    rng = np.random.default_rng(seed)
    counts = _fedgen_counts(rng)
    test = _deal(source.test, (counts > 0) * (np.bincount(source.test["y"]) // CLIENTS), rng)
    return datasets.from_clients(_deal(source.train, counts, rng), test=test)


def fedproto_split(seed: int = 0) -> fj.FederatedData:
    """Two to five classes a client, with 100 training images and 40 test images of each."""
    source = datasets.mnist()
    rng = np.random.default_rng(seed)
    held = np.array([rng.permutation(CLASSES) < rng.integers(2, 6) for _ in range(CLIENTS)])
    return datasets.from_clients(_deal(source.train, 100 * held, rng), test=_deal(source.test, 40 * held, rng))


def _fedgen_counts(rng: np.random.Generator) -> np.ndarray:
    """1,500 images a class by Dirichlet(0.1), none to a client that has 1,500, redrawn until all have 10."""
    while True:
        counts = np.zeros((CLIENTS, CLASSES), int)
        for label in rng.permutation(CLASSES):
            shares = rng.dirichlet(np.full(CLIENTS, 0.1)) * (counts.sum(axis=1) < 1500)
            bounds = (np.cumsum(shares / shares.sum())[:-1] * 1500).astype(int)
            counts[:, label] = np.diff(bounds, prepend=0, append=1500)
        if counts.sum(axis=1).min() >= 10:
            return counts


def _deal(examples: Examples, counts: np.ndarray, rng: np.random.Generator) -> list[Examples]:
    """`counts[k, c]` examples of class `c` for each client `k`."""
    by_class = [
        np.split(rng.permutation(np.flatnonzero(examples["y"] == label)), np.cumsum(column))[:-1]
        for label, column in enumerate(counts.T)
    ]
    return [{name: x[np.concatenate(rows)] for name, x in examples.items()} for rows in zip(*by_class, strict=True)]
