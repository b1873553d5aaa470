"""A Flax module of either kind, as pure functions."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.task import Layout
from fedjax_lib.core.types import Key, PyTree
from fedjax_lib.errors import UsageError

# The names by which modules ask for their mode, each with its value in training.
_MODE_FLAGS = {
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
    inputs: Any


Watch = Callable[[Visit], Any]
"""Sees each layer's inputs, and returns those that the layer is to get."""


class Network(NamedTuple):
    """`init(key, x) -> model`, and `apply(model, x, mask, key, watch) -> (outputs, model_state)`.

    `apply` trains when it has a key, and infers when the key is None.
    """

    init: Callable[[Key, PyTree], PyTree]
    apply: Callable[[PyTree, PyTree, jax.Array | None, Key | None, Watch], tuple[Any, PyTree]]
    layout: Layout


def mode_flags(function: Callable[..., Any], training: bool) -> dict[str, Any]:
    """The arguments that tell `function` whether this is training."""
    parameters = inspect.signature(function).parameters
    return {name: value == training for name, value in _MODE_FLAGS.items() if name in parameters}


def batch_norm_mask(mask: jax.Array, activations: jax.Array, given: jax.Array | None) -> jax.Array:
    """The mask that keeps padded examples out of a BatchNorm layer's statistics."""
    rows_each, left_over = divmod(len(activations), len(mask))
    if left_over or activations.ndim < 2:
        raise UsageError(
            f"A BatchNorm layer got shape {activations.shape} in a batch of {len(mask)}, so padding cannot be "
            "kept out of its statistics. Keep examples on the first axis, or use GroupNorm or LayerNorm."
        )
    mask = jnp.repeat(mask, rows_each).reshape(-1, *[1] * (activations.ndim - 1))
    return jnp.broadcast_to(mask if given is None else mask & given.astype(bool), activations.shape)
