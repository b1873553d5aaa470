"""A Flax module of either kind, as pure functions."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.tasks.task import Layout
from fedjax_lib.errors import UsageError

# The names by which modules ask for their mode, each with its value in training.
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Visit(NamedTuple):
    """A layer about to be called: its path, such as "block/Dense_0", and its first argument."""

    layer: str
    is_dense: bool
    inputs: PyTree


Watch = Callable[[Visit], PyTree]
"""Sees each layer's inputs, and returns those that the layer is to get."""


class Adapter(NamedTuple):
    """`init(key, x) -> model`, and `apply(model, x, mask, key, watch) -> (outputs, model_state)`.

    `apply` trains when it has a key, and infers when the key is None.
    """

    init: Callable[[Key, PyTree], PyTree]
    apply: Callable[[PyTree, PyTree, jax.Array | None, Key | None, Watch], tuple[PyTree, PyTree]]
    layout: Layout


def mode_flags(function: Callable[..., Any], training: bool) -> dict[str, Any]:
    """The arguments that tell `function` whether this is training."""
    parameters = inspect.signature(function).parameters
    return {name: value == training for name, value in MODE_FLAGS.items() if name in parameters}


def narrow_types(params: PyTree) -> dict[jax.tree_util.KeyPath, DTypeLike]:
    """The type of each parameter of fewer than 32 bits, by its path."""
    leaves = jax.tree.leaves_with_path(params)
    return {path: leaf.dtype for path, leaf in leaves if trees.is_float(leaf) and leaf.dtype.itemsize < 4}


def in_types(params: PyTree, types: dict[jax.tree_util.KeyPath, DTypeLike]) -> PyTree:
    """`params`, with those whose paths are in `types` converted."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.astype(types[path]) if path in types else leaf, params)


def refuse_sown_loss(collection: str) -> None:
    """Such a loss is one number for a batch, padding included, and its weight is unknown."""
    if re.search("loss(es)?$|regulari[sz]|penalt", collection.lower()):
        raise UsageError(
            f"The module sows {collection!r}, which would not be trained on. Use fj.Task(init=..., loss=...) with a "
            "loss that adds it, one value an example. If it is only to be looked at, sow it as an intermediate."
        )
