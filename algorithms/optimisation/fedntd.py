"""FedNTD. Lee et al., Preservation of the Global Knowledge by Not-True Distillation, arXiv 2106.03097."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib.terms import not_true_distillation


@fj.tunable("learning_rate", "beta")
def fedntd(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    beta: fj.Scalar = 1.0,
    temperature: fj.Scalar = 1.0,
    rescale: bool = False,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    method = fj.averaging(task, learning_rate, term, weighting=weighting, **options)
    task.require("predict")
    return method.build("fedntd")
