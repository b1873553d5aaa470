"""What several models share."""

from collections.abc import Sequence
from typing import Literal, get_args

import jax
from flax import linen as nn

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError

Norm = Literal["none", "batch", "group"]


def normalise(x: jax.Array, norm: Norm, train: bool) -> jax.Array:
    """Group norm has two groups, as in Hsieh et al., arXiv 1910.00189."""
    if norm == "batch":
        return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
    return nn.GroupNorm(num_groups=2 - x.shape[-1] % 2)(x) if norm == "group" else x


def dense_layers(x: jax.Array, widths: Sequence[int], dropout: float, train: bool) -> jax.Array:
    x = x.reshape(len(x), -1)
    for width in widths:
        x = nn.Dropout(dropout, deterministic=not train)(nn.relu(nn.Dense(width)(x)))
    return x


def as_images(x: jax.Array, smallest: int) -> jax.Array:
    """`x` with a channel axis, after refusing anything but images of at least that side."""
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or min(x.shape[1:3]) < smallest:
        raise UsageError(
            f"This model needs images of (height, width, channels), at least {smallest} pixels a side; the "
            f"examples have shape {x.shape[1:]}. Use an MLP, or fewer convolutions."
        )
    return x


def check_layers(dropout: float = 0.0, norm: Norm = "none", **sizes: int | Sequence[int]) -> None:
    checks.number("dropout", dropout, at_least=0, below=1)
    checks.choice("norm", norm, get_args(Norm))
    for name, values in sizes.items():
        for value in values if isinstance(values, Sequence) else [values]:
            checks.count(name, value)
