"""A model's head apart from its body."""

import jax

from fedjax_lib.core.base import parts
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.tasks.task import Task


def head_of(task: Task, params: PyTree, sample: Batch) -> PyTree:
    """`params`, which may already lack some leaves, with None for those that the head does not read."""
    return parts.only(params, task.in_head(task.init(jax.random.key(0), sample), sample))
