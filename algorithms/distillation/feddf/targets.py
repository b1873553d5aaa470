"""The batches that students are shown, and what the teachers make of them."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib.algorithms.distillation.feddf import server_data, teachers
from fedjax_lib.algorithms.distillation.feddf.students import BatchAt


@dataclasses.dataclass(frozen=True, eq=False)
class Targets:
    """Where inputs come from, and how the teachers' outputs become a target. See `feddf` for the settings."""

    pool: server_data.Pool
    batch_size: int
    augment: Callable[[fj.Batch, fj.Key], fj.Batch] | None
    ensemble: Literal["logits", "probabilities"]
    temperature: fj.Scalar

    def for_round(self, groups: Sequence[fj.Group], shares: jax.Array, steps: int, key: fj.Key) -> BatchAt:
        """One round's batches and targets, for at most `steps` steps, from teachers that count by `shares`."""
        examples = groups[0].state.server["pool"]
        data = groups[0].inbox.cohort.data

        def target(vote: teachers.Question, inputs: fj.Batch) -> jax.Array:
            mean = teachers.weighted_sum(groups, shares, vote, inputs)
            return jax.nn.softmax(mean) if self.ensemble == "logits" else mean

        def rows_at(index: jax.Array) -> jax.Array:
            size = server_data.size_of(examples)
            rows = min(self.batch_size, size)
            epoch, place = jnp.divmod(index, size // rows)
            positions = place * rows + jnp.arange(rows)
            return fj.permute(fj.derive(key, fj.Purpose.SHUFFLING), positions, size, variant=epoch)

        def asking_at_each_step(index: jax.Array) -> tuple[fj.Batch, jax.Array]:
            if examples is None:
                batch = server_data.generate(self.pool, fj.derive(key, fj.Purpose.STEPS, index), self.batch_size, data)
            else:
                batch = server_data.gather(examples, rows_at(index), data)
            if self.augment is not None:
                batch = {**self.augment(batch, fj.derive(key, fj.Purpose.AUGMENTATION, index)), "mask": batch["mask"]}
            return batch, target(self._vote, batch)

        if examples is None or self.augment is not None or server_data.size_of(examples) > steps * self.batch_size:
            return asking_at_each_step

        def vote_on_all(task: fj.Task, model: fj.PyTree, examples: fj.Batch) -> jax.Array:
            return server_data.for_each_row(partial(self._vote, task, model), examples, data)

        targets = target(vote_on_all, examples)

        def looking_up(index: jax.Array) -> tuple[fj.Batch, jax.Array]:
            rows = rows_at(index)
            return server_data.gather(examples, rows, data), targets[rows]

        return looking_up

    def _vote(self, task: fj.Task, model: fj.PyTree, batch: fj.Batch) -> jax.Array:
        logits = fj.as_logits(task.infer("predict", model, batch)) / self.temperature
        return logits if self.ensemble == "logits" else jax.nn.softmax(logits)
