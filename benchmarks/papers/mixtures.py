"""k-FED on separated Gaussians: a table, and then its devices and its server apart, where it does worst.

It trains no model, and so is no comparison of configs.
"""

import math

import jax
import numpy as np
from scipy.spatial.distance import pdist
from scores import cell, line

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.algorithms import clustering

SIZES = ((100, 16), (100, 64), (300, 16), (300, 64), (300, 100))
SEPARATIONS = (10, 30, 100, 300)
DEVICES_A_GROUP = 5
POINTS_A_COMPONENT = 100
DRAWS = 5


def mixture(dimension: int, components: int, separation: float, seed: int) -> tuple[fj.FederatedData, np.ndarray]:
    """Unit Gaussians whose closest means are `separation` apart. Each device has its share of one group of them."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(components, dimension))
    means *= separation / pdist(means).min()
    groups = np.arange(components).reshape(math.isqrt(components), -1)
    truth = np.tile(groups, (1, POINTS_A_COMPONENT)).ravel()
    x = means[truth].astype(np.float32) + rng.standard_normal((len(truth), dimension), np.float32)
    devices = DEVICES_A_GROUP * len(groups)
    return datasets.from_flat({"x": x}, [len(truth) // devices] * devices), truth


def accuracy(dimension: int, components: int, separation: float, seed: int) -> float:
    data, truth = mixture(dimension, components, separation, seed)
    key = jax.random.key(seed)
    found = clustering.one_shot_clustering(data, components, math.isqrt(components), key=key, devices=1)
    return clustering.matched_accuracy(truth, found.labels)


def devices_and_server(dimension: int, components: int, separation: float) -> None:
    local = math.isqrt(components)
    data, truth = mixture(dimension, components, separation, seed=0)
    points = data.train.examples["x"].reshape(data.num_clients, -1, dimension)
    truth = truth.reshape(data.num_clients, -1)
    local_labels = jax.jit(lambda x, key: clustering.local_centres(x, local, key).labels(x))
    keys = jax.random.split(jax.random.key(0), len(points))
    found = list(map(clustering.matched_accuracy, truth, map(local_labels, points, keys)))
    print(f"Devices by themselves: {np.mean(found):.1%}, and {np.sum(np.equal(found, 1))} of {len(found)} exact")
    means = np.array([[x[y == each].mean(axis=0) for each in np.unique(y)] for x, y in zip(points, truth, strict=True)])
    anchors = clustering.choose_anchors(clustering.Centres(means, np.ones(means.shape[:2], int)), components)
    right = clustering.matched_accuracy(truth[:, :local].ravel(), clustering.nearest(means, anchors).ravel())
    print(f"The server, given the devices' true means: {right:.1%}")


if __name__ == "__main__":
    print(line("Dimension", "Components", *(f"{separation} apart" for separation in SEPARATIONS)))
    for size in SIZES:
        columns = [[accuracy(*size, separation, seed) for seed in range(DRAWS)] for separation in SEPARATIONS]
        print(line(*size, *(cell(column, is_share=True) for column in columns)), flush=True)
    devices_and_server(*SIZES[-1], SEPARATIONS[0])
