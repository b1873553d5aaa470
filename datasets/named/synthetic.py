"""The Synthetic(alpha, beta) federation of Li et al., arXiv 1812.06127."""

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.records import require_size
from fedjax_lib.datasets.source import Source


def synthetic(
    alpha: float = 1.0,
    beta: float = 1.0,
    iid: bool = False,
    clients: int = 30,
    features: int = 60,
    classes: int = 10,
    seed: int = 0,
) -> Source:
    """FedProx's generated clients, each with its own inputs and its own linear labelling, and of very unequal size.

    Nine tenths of each client's examples are for training. As in the authors' code, `alpha` and `beta` are
    standard deviations, and Synthetic(0, 0) is not IID.

    Args:
        alpha: The spread of the mean of each client's weights. It shifts all logits alike, so it changes no label.
        beta: The spread of the mean of each client's inputs.
        iid: Gives all clients the same labelling and the same distribution of inputs.
        clients: The number of clients.
        features: The number of inputs.
        classes: The number of classes.
        seed: Decides everything that is drawn.
    """
    checks.number("alpha", alpha, at_least=0)
    checks.number("beta", beta, at_least=0)
    checks.count("clients", clients)
    checks.count("features", features)
    checks.count("classes", classes, at_least=2)
    checks.count("seed", seed, at_least=0)
    # The clients' mean size is 50 + e^6, and each has a labelling of its own to draw.
    expected = 4 * clients * (450 * (features + classes) + features * classes)
    require_size(f"clients={clients} with features={features} and classes={classes}", expected, "Lower one of them.")
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(4, 2, clients).astype(int) + 50
    deviations = np.arange(1, features + 1) ** -0.6
    shared = rng.normal(size=(features + 1, classes))
    inputs = []
    labels = []
    for size in sizes:
        weights = shared if iid else alpha * rng.normal() + rng.normal(size=shared.shape)
        centre = 0 if iid else beta * rng.normal() + rng.normal(size=features)
        x = centre + deviations * rng.normal(size=(size, features))
        inputs.append(x.astype(np.float32))
        labels.append(np.argmax(x @ weights[:-1] + weights[-1], axis=1).astype(np.int32))
    x = np.concatenate(inputs)
    y = np.concatenate(labels)
    owners = np.repeat(np.arange(clients), sizes)
    train = np.concatenate([np.arange(size) < size * 9 // 10 for size in sizes])
    return Source(
        {"x": x[train], "y": y[train]}, {"x": x[~train], "y": y[~train]}, classes, owners[train], owners[~train]
    )
