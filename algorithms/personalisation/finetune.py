"""FedAvg, then local fine-tuning: the baseline that a personalised method must beat."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib import checks, filters
from fedjax_lib.core.step.adaptation import adaptation_work


@fj.tunable("learning_rate", finetune_learning_rate="log:0.003:0.3")
def finetune(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    part: filters.Part = "all",
    finetune_epochs: int = 1,
    finetune_steps: int | None = None,
    finetune_batch_size: int = 10,
    finetune_learning_rate: fj.Rate | None = None,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg, after which each client trains a copy of the global model on its own examples.

    The copy is made whenever the client is scored, and is neither kept nor sent. For fine-tuning after another
    method, use `fj.finetuned(algorithm)` or the config's `finetune` section.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none; it is a baseline.

    Args:
        part: What is tuned: "all", "head", "last:N" layers, or paths such as "Dense_1". A list is their union.
        finetune_epochs: Passes over a client's training examples.
        finetune_steps: Steps in place of those epochs.
        finetune_batch_size: Examples a step.
        finetune_learning_rate: The step size of plain SGD. By default the optimiser and step size of training.
    """
    adaptation_work("finetune_", finetune_batch_size, finetune_epochs, finetune_steps)  # For errors with these names.
    if finetune_learning_rate is not None:
        checks.rate("finetune_learning_rate", finetune_learning_rate)
    return fj.finetuned(
        fj.averaging(task, learning_rate, weighting=weighting, **options).build("finetune"),
        part,
        epochs=finetune_epochs,
        steps=finetune_steps,
        batch_size=finetune_batch_size,
        learning_rate=finetune_learning_rate,
    )
