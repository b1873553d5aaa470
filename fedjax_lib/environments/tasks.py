"""What the tasks of learning to act have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.tasks.supervised import classification
from fedjax_lib.core.tasks.task import Layout, Task
from fedjax_lib.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class ControlTask(Task):
    """A task of learning to act, which is scored by "return"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.augment is not None or self.compute_dtype is not None:
            raise UsageError("An environment cannot be augmented, or run in another compute_dtype. Leave those out.")


class Actor:
    """A Flax module that reads observations. It runs in inference mode: what acted must be what is differentiated."""

    def __init__(self, module: Any, outputs: int) -> None:
        if getattr(module, "dropout", None):
            raise UsageError("A model that acts cannot use dropout. Set dropout=0.")
        self._task = classification(module)
        self._outputs = outputs
        self.layout: Layout = self._task.layout

    def init(self, key: Key, observations: jax.Array) -> PyTree:
        model = self._task.init(key, {"x": observations, "y": None})
        if jax.tree.leaves(self.layout.split(model)[1]):
            raise UsageError("A model that acts cannot keep untrained state, as BatchNorm does. Use LayerNorm.")
        if (shape := jax.eval_shape(self.apply, model, observations).shape[1:]) != (self._outputs,):
            raise UsageError(f"The model must have source.outputs = {self._outputs} outputs; it gives shape {shape}.")
        return model

    def apply(self, model: PyTree, observations: jax.Array) -> jax.Array:
        assert self._task.predict is not None
        return self._task.predict(model, {"x": observations})


def requiring(*fields: str) -> Callable[[Task, FederatedData], None]:
    """The check that the data is of the task's own kind."""

    def check(task: Task, data: FederatedData) -> None:
        if not data.example.keys() >= set(fields):
            raise UsageError(
                f"This task reads the fields {list(fields)}, and the data has {sorted(data.example)}. "
                "Make the task and the data from one source."
            )

    return check
