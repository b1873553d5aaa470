"""Train models towards an ensemble's predictions, and stop when validation accuracy no longer rises."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.distillation._common import ADAM, divergence
from fedjax_lib.core import kernels

BatchAt = Callable[[jax.Array], tuple[fj.Batch, jax.Array]]
"""From a step's index to its batch, and the ensemble's probabilities for that batch."""


class Student(fj.Record):
    """A model in training, in floats wide enough for Adam's small steps."""

    params: fj.PyTree
    model_state: fj.PyTree
    moments: optax.OptState


class Checkpoint(fj.Record):
    """A student's best model so far, its validation accuracy, and the steps that it had then taken."""

    model: fj.Model
    accuracy: jax.Array
    steps: jax.Array


class Stopping(NamedTuple):
    """A model's `score` is taken `every` so many steps, and must improve within `patience` steps."""

    score: Callable[[fj.Task, fj.PyTree], jax.Array]
    every: int
    patience: int
    start_competes: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Distillation:
    """Adam with a cosine schedule on `KL(target || student)`. The students, one a task, see the same batches."""

    tasks: Sequence[fj.Task]
    steps: int
    learning_rate: fj.Scalar
    clip_norm: fj.Scalar | None
    temperature: fj.Scalar

    def loss(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
        return self.temperature**2 * divergence(target, fj.as_logits(outputs) / self.temperature).mean()

    def run(
        self, models: Sequence[fj.Model], batch_at: BatchAt, key: fj.Key, wanted: jax.Array
    ) -> tuple[list[fj.Model], jax.Array]:
        """The models after all the steps, and their number; none are taken unless `wanted`."""
        taken = jnp.where(wanted, self.steps, 0)
        students = fj.repeat(taken, self.steps, lambda i, now: self._step(now, batch_at, key, i), _as_students(models))
        return _as_models(students, models), taken

    def run_validated(
        self, models: Sequence[fj.Model], batch_at: BatchAt, key: fj.Key, wanted: jax.Array, stopping: Stopping
    ) -> tuple[list[fj.Model], jax.Array]:
        """Each model's best checkpoint, and the steps taken until the last student ran out of patience."""
        score, every, patience, start_competes = stopping

        def checkpoint(task: fj.Task, model: fj.Model, taken: jax.Array) -> Checkpoint:
            return Checkpoint(model, score(task, task.join(model)), taken)

        def is_patient(best: Checkpoint, taken: jax.Array) -> jax.Array:
            return wanted & ((taken - best.steps < patience) | (taken == 0))

        def train_and_validate(students: list[Student], best: list[Checkpoint], taken: jax.Array) -> fj.PyTree:
            count = jnp.minimum(every, self.steps - taken)
            students = fj.repeat(count, every, lambda i, now: self._step(now, batch_at, key, taken + i), students)
            latest = map(checkpoint, self.tasks, _as_models(students, models), [taken + count] * len(models))
            best = [
                trees.select(is_patient(old, taken) & (new.accuracy > old.accuracy), new, old)
                for new, old in zip(latest, best, strict=True)
            ]
            return students, best, taken + count

        def go_on(_: jax.Array, carry: fj.PyTree) -> fj.PyTree:
            _, best, taken = carry
            anyone = jnp.stack([is_patient(each, taken) for each in best]).any()
            return jax.lax.cond(anyone, train_and_validate, lambda *same: same, *carry)

        zero = jnp.zeros((), jnp.int32)
        stretches = -(-self.steps // every)
        best = [
            checkpoint(task, model, zero) if start_competes else Checkpoint(model, jnp.full((), -1, float), zero)
            for task, model in zip(self.tasks, models, strict=True)
        ]
        _, best, taken = fj.repeat(stretches, stretches, go_on, (_as_students(models), best, zero))
        return [each.model for each in best], taken

    def _step(self, students: list[Student], batch_at: BatchAt, key: fj.Key, index: jax.Array) -> list[Student]:
        batch, target = batch_at(index)
        key = fj.derive(key, fj.Purpose.STEPS, index)
        rate = self.learning_rate * (1 + jnp.cos(jnp.pi * index / self.steps)) / 2

        def step(task: fj.Task, student: Student) -> Student:
            def objective(params: fj.PyTree) -> tuple[jax.Array, fj.PyTree]:
                forward = task.forward(task.join(fj.Model(params, student.model_state)), batch, key)
                return self.loss(forward.outputs, target), forward.model_state

            differentiate = kernels.accelerate_backward(jax.grad(objective, has_aux=True), task.convolution)
            gradient, model_state = differentiate(student.params)
            clipped = gradient if self.clip_norm is None else trees.clip(gradient, self.clip_norm)
            direction, moments = ADAM.update(clipped, student.moments)
            return Student(trees.add(student.params, direction, -rate), model_state, moments)

        return list(map(step, self.tasks, students))


def _as_students(models: Sequence[fj.Model]) -> list[Student]:
    widened = [model.replace(params=trees.widen(model.params)) for model in models]
    return [Student(model.params, model.model_state, ADAM.init(model.params)) for model in widened]


def _as_models(students: Sequence[Student], like: Sequence[fj.Model]) -> list[fj.Model]:
    return trees.cast_like([fj.Model(student.params, student.model_state) for student in students], list(like))
