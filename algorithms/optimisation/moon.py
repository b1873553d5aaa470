"""MOON. Li et al., Model-Contrastive Federated Learning, arXiv 2103.16257."""

from typing import Unpack

from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.terms import model_contrastive


@tunable("learning_rate", "mu")
def moon(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    mu: Scalar = 1.0,
    temperature: Scalar = 0.5,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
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
    return averaging(task, learning_rate, term, weighting=weighting, **options).build("moon")
