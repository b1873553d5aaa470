"""What a BatchNorm layer is given, so that its statistics are those of real examples and never of one alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.errors import UsageError

# Enough that a lone example is normalised much as in inference, and few enough that it moves the running statistics.
_STAND_INS = 8
_frozen: ContextVar[Sequence[str]] = ContextVar("frozen", default=())


@contextlib.contextmanager
def keeping_statistics(paths: Sequence[str]) -> Iterator[None]:
    """Tell BatchNorm layers which of the model's untrained arrays are frozen."""
    token = _frozen.set([*_frozen.get(), *paths])
    try:
        yield
    finally:
        _frozen.reset(token)


def is_frozen(layer: str) -> bool:
    """Whether a layer's statistics are frozen. It must then train with them, as it will predict with them."""
    return any(path.endswith(f"model_state/{layer}/mean") for path in _frozen.get())


def normalised(
    layer: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    rows: jax.Array,
    given: jax.Array | None,
    running: tuple[jax.Array, jax.Array],
) -> jax.Array:
    """`layer(x, mask)`, for a layer that takes a batch's statistics.

    One value has no variance, and normalising it leaves nothing of it. So where a feature has one value in a batch,
    stand-ins with the running mean and variance join it.

    Args:
        layer: The BatchNorm layer.
        x: Its input.
        rows: Which of the batch's examples are real.
        given: The module's own mask, if it has one.
        running: The layer's running mean and variance.
    """
    mask = without_padding(rows, x, given)
    mean, variance = running
    if len(x) != len(rows) or x.size != len(x) * mean.size:
        return layer(x, mask)
    signs = jnp.resize(jnp.array([1, -1], mean.dtype), (_STAND_INS,))
    stand_ins = mean.ravel() + signs[:, None] * trees.safe_sqrt(variance.ravel())
    stand_ins = stand_ins.reshape(_STAND_INS, *x.shape[1:]).astype(jnp.result_type(x, 1.0))
    alone = jnp.broadcast_to(mask.sum(axis=0) <= 1, stand_ins.shape)
    return layer(jnp.concatenate([x, stand_ins]), jnp.concatenate([mask, alone]))[: len(x)]


def without_padding(rows: jax.Array, x: jax.Array, given: jax.Array | None) -> jax.Array:
    """The mask that keeps padded examples out of a layer's statistics."""
    rows_each, left_over = divmod(len(x), len(rows))
    if left_over or x.ndim < 2:
        raise UsageError(
            f"A BatchNorm layer got shape {x.shape} in a batch of {len(rows)}, so padding cannot be "
            "kept out of its statistics. Keep examples on the first axis, or use GroupNorm or LayerNorm."
        )
    mask = jnp.repeat(rows, rows_each).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.broadcast_to(mask if given is None else mask & given.astype(bool), x.shape)
