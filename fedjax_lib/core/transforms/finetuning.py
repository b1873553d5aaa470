"""Local fine-tuning after any method."""

import dataclasses
from collections.abc import Callable

import jax

from fedjax_lib.core.base import parts
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.step.adaptation import PartSolver, adaptation_work, adapted
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.optimizers import per_round
from fedjax_lib.core.step.solver import Solver
from fedjax_lib.core.tasks.filters import Part, as_filter
from fedjax_lib.core.tasks.mixed import MixedTask
from fedjax_lib.core.tasks.task import Task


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
    chosen, work = as_filter("part", part), adaptation_work("", batch_size, epochs, steps)
    sgd = None if learning_rate is None else per_round("", "sgd", learning_rate)
    if work is None:
        return algorithm

    def with_tuning(plain: Algorithm) -> Algorithm:
        if plain.stages:
            stages = [dataclasses.replace(stage, algorithm=with_tuning(stage.algorithm)) for stage in plain.stages]
            return dataclasses.replace(plain, stages=tuple(stages))

        def tuned(task: Task, model: PyTree, client: Client, needed: jax.Array | bool = True) -> PyTree:
            if isinstance(task, MixedTask):
                each = enumerate(zip(task.each, model.each, strict=True))
                return model.replace(each=tuple(tuned(*own, client, model.chosen == index) for index, own in each))
            start = dict(zip(("params", "model_state"), task.layout.split(model), strict=True))
            moving = parts.only(start, chosen.mask(task, start, client.data.sample()))
            solver = PartSolver(Solver(task, sgd or plain.method.solver.optimizer), moving)
            return task.layout.join(**adapted(solver, start, client, work, needed))

        def personal_model(state: State, client: Client) -> PyTree:
            model = plain.personal_model(state, client) if plain.personal_model else plain.global_model(state)
            return tuned(plain.task, model, client)

        def remake(change: Callable[[Method], Method]) -> Algorithm:
            return with_tuning(plain.varied(change))

        return dataclasses.replace(plain, personal_model=personal_model, remake=remake)

    return with_tuning(algorithm)
