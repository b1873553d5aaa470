"""Ditto's model and clients, and the row without an attack."""

import jax
import numpy as np
from flax import linen as nn

import fedjax_lib as fj
from fedjax_lib import attacks, datasets

EXAMPLES_A_CLIENT = 120
CLASSES_A_CLIENT = 5


def idle(attackers: list[int]) -> attacks.Attack:
    """These clients behave, but are left out of the scores, as they are under an attack."""
    return attacks.Attack("idle", attackers)


class DittoNet(nn.Module):
    """The authors' CNN, with TensorFlow's initial weights."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        glorot = {"kernel_init": nn.initializers.glorot_uniform()}
        for channels in (32, 64):
            x = nn.relu(nn.max_pool(nn.Conv(channels, (5, 5), **glorot)(x), (2, 2), (2, 2)))
        return nn.Dense(10, **glorot)(nn.relu(nn.Dense(1024, **glorot)(x.reshape(len(x), -1))))


def five_classes_each(clients: int, seed: int = 0) -> fj.FederatedData:
    """Client k has Fashion-MNIST's classes k to k + 4, in log-normal shares of a log-normal size."""
    source = datasets.fashion_mnist()
    rng = np.random.default_rng(seed)
    mean = source.train["x"].mean(axis=0, dtype=np.float32)
    deviation = source.train["x"].std(axis=0, dtype=np.float32) + np.float32(0.001)
    sizes = rng.lognormal(3, 1, clients) + 10
    mixes = rng.lognormal(1, 1, (clients, CLASSES_A_CLIENT))
    shares = (sizes / sizes.sum())[:, None] * mixes / mixes.sum(axis=1, keepdims=True)
    classes = (np.arange(clients)[:, None] + np.arange(CLASSES_A_CLIENT)) % 10

    def deal(examples: dict[str, np.ndarray], total: int) -> fj.Split:
        """As in the authors' code, a class that runs out is dealt again."""
        counts = (shares * total).astype(int) + 1
        labels = np.repeat(classes.ravel(), counts.ravel())
        rows = np.empty(len(labels), int)
        for label in range(10):
            pool = rng.permutation(np.flatnonzero(examples["y"] == label))
            rows[labels == label] = np.resize(pool, np.sum(labels == label))
        return fj.Split.of(
            {"x": (examples["x"][rows] - mean) / deviation, "y": examples["y"][rows]}, counts.sum(axis=1)
        )

    train = deal(source.train, EXAMPLES_A_CLIENT * clients)
    return fj.FederatedData.of(train, test=deal(source.test, len(source.test["y"])))
