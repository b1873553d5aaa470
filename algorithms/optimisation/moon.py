"""MOON. Li et al., Model-Contrastive Federated Learning, arXiv 2103.16257."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib.terms import model_contrastive


@fj.tunable("learning_rate", "mu")
def moon(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    mu: fj.Scalar = 1.0,
    temperature: fj.Scalar = 0.5,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg, with features drawn towards the global model's and away from those of the client's last model.

        local loss:  CE + mu softplus((cos(z, z_previous) - cos(z, z_global)) / temperature)

    `z` is the input of the model's head; the paper's models end their body with a projection to 256 features. For the
    term alone, see `terms.model_contrastive`.

    Travels: the model down; its change up.
    Clients keep: the model that they last returned.
    Server holds: the model.
    Departures: at its first visit a client takes the global model for its last one, which is our reading.

    Args:
        mu: The term's weight. The paper uses 5 on CIFAR-10.
        temperature: Divides the similarities.
    """
    term = model_contrastive(mu, temperature)
    return fj.averaging(task, learning_rate, term, weighting=weighting, **options).build("moon")
