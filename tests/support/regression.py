"""Least squares on four unlike clients, in NumPy."""

import numpy as np
from problems import gradient_of, least_squares, regression_clients

from fedjax_lib import datasets

CLIENTS = regression_clients()
DATA, TASK = datasets.from_clients(CLIENTS), least_squares()
SIZES = np.array([len(client["y"]) for client in CLIENTS])
EVERYONE = [0, 1, 2, 3]


def gradient(client, w):
    return gradient_of(CLIENTS[client], w)


def by_examples(rows, cohort):
    return np.average(rows, axis=0, weights=SIZES[cohort])
