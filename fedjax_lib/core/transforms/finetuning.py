"""Local fine-tuning after any method."""

import dataclasses

from fedjax_lib.core.base import parts
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.round.algorithm import Algorithm, Method
from fedjax_lib.core.step.adaptation import PartSolver, adaptation_work, adapted
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.optimizers import per_round
from fedjax_lib.core.step.solver import Solver
from fedjax_lib.core.tasks.filters import Part, as_filter


def finetuned(
    algorithm: Algorithm,
    part: Part = "all",
    *,
    epochs: int = 1,
    steps: int | None = None,
    batch_size: int = 10,
    learning_rate: Rate | None = None,
) -> Algorithm:
    """The same algorithm, whose clients fine-tune a copy of their model on their training examples before they predict.

    They descend on the task's loss, without the method's terms. Nothing travels and nothing is stored, so the rounds
    and the states are those of `algorithm`, and a state that is trained already can be scored with this.

    Args:
        algorithm: Any method, also one of several stages or architectures.
        part: What is tuned: a filter, or its text such as "head".
        epochs: Passes over a client's examples.
        steps: Steps in place of those epochs.
        batch_size: Examples a step.
        learning_rate: The step size of plain SGD. By default the method's own optimiser and step size.
    """
    chosen = as_filter("part", part)
    work = adaptation_work("", batch_size, epochs, steps)
    sgd = None if learning_rate is None else per_round("", "sgd", learning_rate)
    if work is None:
        return algorithm

    def with_tuning(method: Method) -> Method:
        task = method.scoring_task
        solver = Solver(task, sgd) if sgd else dataclasses.replace(method.solver, task=task, terms=())

        def adapt(model: PyTree, client: Client) -> PyTree:
            start = task.split(method.adapt(model, client) if method.adapt else model)
            moving = parts.only(start, chosen.mask(task, start, client.data.sample()))
            return task.join(adapted(PartSolver(solver, moving), {**start}, client, work))

        return method.extend(adapt=adapt)

    return algorithm.varied(with_tuning)
