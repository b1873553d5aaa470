"""FedHealth's random split. Neighbouring windows overlap, so it leaks."""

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
