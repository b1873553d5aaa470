"""FedGen and FedProto on MNIST, with their authors' splits and models. It prints rows of docs/results/distillation.md.

Usage: python benchmarks/distillation.py RUN [SEED ...], where RUN is a key of RUNS.
"""

import sys
from functools import partial

import jax
import numpy as np
from flax import linen as nn

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.core.transforms.local_parameters import keeping_private

CLIENTS, CLASSES = 20, 10
TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
Conv, Dense = partial(nn.Conv, kernel_init=TORCH_INIT), partial(nn.Dense, kernel_init=TORCH_INIT)


class FedGenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = x / 127.5 - 1
        for channels in (6, 16):
            x = Conv(channels, (3, 3), strides=2, padding=1)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return Dense(CLASSES)(Dense(32)(x.reshape(len(x), -1)))


class DropoutHead(nn.Module):
    @nn.compact
    def __call__(self, embedding, train):
        return Dense(CLASSES)(nn.Dropout(0.5, deterministic=not train)(embedding))


class FedProtoNet(nn.Module):
    channels: int = 20

    @nn.compact
    def __call__(self, x, train=False):
        x = (x / 255 - 0.1307) / 0.3081
        for channels in (10, self.channels):
            x = nn.relu(nn.max_pool(Conv(channels, (5, 5), padding="VALID")(x), (2, 2), strides=(2, 2)))
        x = nn.Dropout(0.5, broadcast_dims=(1, 2), deterministic=not train)(x)
        return DropoutHead(name="head")(nn.relu(Dense(50)(x.reshape(len(x), -1))), train)


def fedgen_counts(rng):
    """1,500 images a class by Dirichlet(0.1), none to a client that has 1,500, redrawn until all have 10."""
    while True:
        counts = np.zeros((CLIENTS, CLASSES), int)
        for label in rng.permutation(CLASSES):
            shares = rng.dirichlet(np.full(CLIENTS, 0.1)) * (counts.sum(axis=1) < 1500)
            counts[:, label] = np.diff(
                (np.cumsum(shares / shares.sum())[:-1] * 1500).astype(int), prepend=0, append=1500
            )
        if counts.sum(axis=1).min() >= 10:
            return counts


def fedproto_counts(rng):
    """Two to five classes a client, and 100 images of each."""
    return 100 * np.array([rng.permutation(CLASSES) < rng.integers(2, 6) for _ in range(CLIENTS)])


def deal(examples, counts, rng):
    """`counts[k, c]` examples of class `c` for each client `k`."""
    hands = [
        np.split(rng.permutation(np.flatnonzero(examples["y"] == label)), np.cumsum(column))[:-1]
        for label, column in enumerate(counts.T)
    ]
    return [{name: x[np.concatenate(rows)] for name, x in examples.items()} for rows in zip(*hands, strict=True)]


def fedgen_setup(source, rng):
    counts = fedgen_counts(rng)
    test = deal(source.test, (counts > 0) * (np.bincount(source.test["y"]) // CLIENTS), rng)
    data = datasets.from_clients(deal(source.train, counts, rng), test=test)
    return data, {"rounds": 200, "cohort_size": 10, "batch_size": 32, "steps": 20}


def fedproto_setup(source, rng):
    counts = fedproto_counts(rng)
    data = datasets.from_clients(deal(source.train, counts, rng), test=deal(source.test, (counts > 0) * 40, rng))
    return data, {"rounds": 100, "batch_size": 8, "epochs": 1}


def fedgen_as_released():
    return algorithms.fedgen(
        fj.classification(FedGenNet()), 0.01, learning_rate_decay=0.99, ensemble="by_label", labels="uniform",
        noise="uniform", matching_weight=10.0, generated_steps=20, private_model_state=True,
    )  # fmt: skip


def fedavg_as_in_fedgen():
    return keeping_private(fj.averaging(fj.classification(FedGenNet()), 0.01), "untrained").build("fedavg")


def fedproto(*channels):
    return algorithms.fedproto([fj.classification(FedProtoNet(each)) for each in channels], 0.01, momentum=0.5)


RUNS = {
    "fedgen": (fedgen_setup, fedgen_as_released),
    "fedgen_baseline": (fedgen_setup, fedavg_as_in_fedgen),
    "fedgen_paper": (fedgen_setup, lambda: algorithms.fedgen(fj.classification(FedGenNet()), 0.01)),
    "fedgen_paper_baseline": (fedgen_setup, lambda: algorithms.fedavg(fj.classification(FedGenNet()), 0.01)),
    "fedproto": (fedproto_setup, partial(fedproto, 20)),
    "fedproto_mixed": (fedproto_setup, partial(fedproto, 18, 20, 22)),
    "fedproto_baseline": (
        fedproto_setup,
        lambda: algorithms.fedavg(fj.classification(FedProtoNet()), 0.01, momentum=0.5),
    ),
}

if __name__ == "__main__":
    fj.use_all_cores()
    name, *seeds = sys.argv[1:]
    (setup, build), source = RUNS[name], datasets.mnist()
    for seed in map(int, seeds or (0, 1, 2)):
        (data, schedule), algorithm, key = setup(source, np.random.default_rng(seed)), build(), jax.random.key(seed)
        state, history = fj.simulate(algorithm, algorithm.init(key, data), data, key=key, **schedule)
        scores = fj.evaluate(algorithm, state, data, key=key)
        cells = [f"{score} {100 * x:.2f}" for score, x in scores.items() if "accuracy_" in score]
        print(name, f"seed {seed}", *cells, f"bytes_up {history['bytes_up'].sum()}", sep=" | ", flush=True)
