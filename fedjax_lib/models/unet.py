"""A model with one output for every pixel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedjax_lib.errors import UsageError
from fedjax_lib.models.layers import Norm, check_layers, normalise


class UNet(nn.Module):
    """A U-Net (Ronneberger et al., 2015) that segments signals, images or volumes of any size, channels last.

    Attributes:
        outputs: The number of classes.
        channels: The channels at each scale, from the finest.
        norm: The normalisation after each convolution.
    """

    outputs: int
    channels: Sequence[int] = (16, 32, 64)
    norm: Norm = "group"

    def __post_init__(self) -> None:
        check_layers(norm=self.norm, channels=self.channels)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if (axes := x.ndim - 2) < 1:
            raise UsageError(f"This model needs signals or images, channels last; the examples are {x.shape[1:]}.")

        def block(x: jax.Array, channels: int) -> jax.Array:
            for _ in range(2):
                x = nn.relu(normalise(nn.Conv(channels, (3,) * axes)(x), self.norm, train))
            return x

        finer = []
        for channels in self.channels[:-1]:
            finer.append(block(x, channels))
            x = nn.max_pool(finer[-1], (2,) * axes, strides=(2,) * axes, padding="SAME")
        x = block(x, self.channels[-1])
        for skipped in reversed(finer):
            for axis in range(1, 1 + axes):
                x = jax.lax.slice_in_dim(x.repeat(2, axis), 0, skipped.shape[axis], axis=axis)
            x = block(jnp.concatenate([skipped, x], axis=-1), skipped.shape[-1])
        return nn.Dense(self.outputs, name="head")(x)
