"""A model's head apart from its body."""

import jax

import fedjax_lib as fj
from fedjax_lib import parts


def head_of(task: fj.Task, params: fj.PyTree, sample: fj.Batch) -> fj.PyTree:
    """`params`, which may already lack some leaves, with None for those that the head does not read."""
    return parts.only(params, task.in_head(task.init(jax.random.key(0), sample), sample))
