"""Models whose weights have only a few bits."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

_MOST_BITS = 16
_READ_THE_MODEL = ("loss", "predict", "features", "head", "metrics")


@dataclasses.dataclass(frozen=True, eq=False)
class QuantisedTask(Task):
    """What `quantised` returns."""

    bits: int = _MOST_BITS


def quantised(task: Task, bits: int) -> Task:
    """`task`, computing with its matrices and kernels rounded to `bits` bits a weight.

    The parameters stay floats, and gradients pass straight through the rounding. A tensor's levels are evenly
    spaced up to its largest magnitude; with one bit they are plus and minus its mean magnitude.
    """
    checks.count("bits", bits)
    if task.has_frozen_part:
        raise UsageError("This task has a frozen part. Quantise it first, and then freeze it.")
    if bits > _MOST_BITS:
        raise UsageError(f"bits must be at most {_MOST_BITS}; got {bits}. For full precision, leave it out.")

    def on_rounded(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def call(model: PyTree, *arguments: PyTree) -> PyTree:
            params, model_state = task.layout.split(model)
            fixed = jax.lax.stop_gradient(params)
            straight_through = trees.add(round_weights(fixed, bits), trees.subtract(params, fixed))
            return function(task.layout.join(straight_through, model_state), *arguments)

        return call

    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(Task)}
    fields |= {name: on_rounded(fields[name]) for name in _READ_THE_MODEL if fields[name] is not None}
    return QuantisedTask(**fields, bits=bits)


def uploading_rounded(method: Method) -> Method:
    """`method`, whose clients upload only the codes of their weights if its task is `quantised`."""
    if not isinstance(method.task, QuantisedTask):
        return method
    bits = method.task.bits

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local.replace(params=round_weights(local.params, bits)), client)
        others = trees.size_in_bytes(reply.replace(delta=None).payload())
        weights = sum(_coded_bytes(leaf, bits) for leaf in jax.tree.leaves(reply.delta))
        return reply.replace(wire_bytes=weights + others), memory

    return method.extend(reply=reply)


def round_weights(params: PyTree, bits: int) -> PyTree:
    """The nearest weights of `bits` bits. Vectors, such as biases, are left as they are."""

    def nearest(weights: jax.Array) -> jax.Array:
        if bits == 1:
            return jnp.where(weights < 0, -1, 1) * jnp.abs(weights).mean()
        largest = jnp.abs(weights).max()
        gap = 2 * largest / (2**bits - 1)
        return jnp.round(trees.safe_divide(weights + largest, gap)) * gap - largest

    rounded = jax.tree.map(lambda leaf: nearest(leaf) if _is_coded(leaf) else leaf, trees.widen(params))
    return trees.cast_like(rounded, params)


def _is_coded(leaf: jax.Array) -> bool:
    return leaf.ndim > 1


def _coded_bytes(leaf: jax.Array, bits: int) -> int:
    """The codes and one scale."""
    return math.ceil(leaf.size * bits / 8) + leaf.dtype.itemsize if _is_coded(leaf) else trees.size_in_bytes(leaf)
