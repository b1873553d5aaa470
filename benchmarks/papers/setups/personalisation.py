"""FedHealth's random split of overlapping windows, which leaks, and the mixed federation of Fed+."""

import dataclasses

import numpy as np

from fedjax_lib import datasets


def pooled_windows(server: int = 25) -> datasets.Source:
    """`har` without a test set: each user's last recording joins the others. The server's people keep theirs out."""
    source = datasets.har(whole_bouts=False)
    of_users = source.test_clients >= server
    train = {name: np.concatenate([rows, source.test[name][of_users]]) for name, rows in source.train.items()}
    owners = np.concatenate([source.train_clients, source.test_clients[of_users]])
    return dataclasses.replace(source, train=train, train_clients=owners, test=None, test_clients=None)


def half_skewed(clients: int, alpha: float) -> datasets.Partition:
    """Skewed clients, of which half then pool their examples and deal them out again at random."""

    def deal(source: datasets.Source, rng: np.random.Generator) -> datasets.Assignment:
        owners = datasets.dirichlet_by_client(clients, alpha)(source, rng).train
        pooled = owners >= clients // 2
        owners[pooled] = rng.permutation(owners[pooled])
        return datasets.Assignment(clients, owners)

    return deal
