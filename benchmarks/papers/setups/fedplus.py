"""The mixed federation of Fed+."""

import numpy as np

from fedjax_lib import datasets


def half_skewed(clients: int, alpha: float) -> datasets.Partition:
    """Skewed clients, of which half then pool their examples and deal them out again at random."""

    def deal(source: datasets.Source, rng: np.random.Generator) -> datasets.Assignment:
        owners = datasets.dirichlet_by_client(clients, alpha)(source, rng).train
        pooled = owners >= clients // 2
        owners[pooled] = rng.permutation(owners[pooled])
        return datasets.Assignment(clients, owners)

    return deal
