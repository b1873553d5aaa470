"""FedNTD. Lee et al., Preservation of the Global Knowledge by Not-True Distillation, arXiv 2106.03097."""

from typing import Unpack

from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.terms import not_true_distillation


@tunable("learning_rate", "beta")
def fedntd(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    beta: Scalar = 1.0,
    temperature: Scalar = 1.0,
    rescale: bool = False,
    weighting: Weighting = "uniform",
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg that distils the global model's view of the wrong classes, so that clients forget less.

        local loss:  CE + beta sum_{c != y} q'_c log(q'_c / q_c)

    `q` and `q'` are the softmax of the local and the global model's logits over the classes other than the label `y`.
    With two classes the term is 0. For the term alone, see `terms.not_true_distillation`.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none. The authors' code differs in `rescale=True` and `weighting="examples"`.

    Args:
        beta: The term's weight.
        temperature: Divides both models' logits.
        rescale: Multiplies the term by the temperature squared.
    """
    term = not_true_distillation(beta, temperature, rescale=rescale)
    method = averaging(task, learning_rate, term, weighting=weighting, **options)
    task.require("predict")
    return method.build("fedntd")
