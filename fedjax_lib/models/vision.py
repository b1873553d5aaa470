"""Convolutional networks for images."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
from flax import linen as nn

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError
from fedjax_lib.models.layers import Norm, as_images, check_layers, dense_layers, normalise


class CNN(nn.Module):
    """Convolutions with 2x2 max-pooling, then dense layers. The defaults are the CNN of the FedAvg paper.

    Attributes:
        outputs: The number of classes or targets.
        channels: The channels of each convolution.
        kernel_size: The side of each convolution's window.
        hidden: The width of each hidden dense layer.
        norm: The normalisation after each convolution.
        dropout: The share of each hidden dense layer's units that is dropped in training.
        padding: Whether a convolution keeps the image's size ("same") or trims its edge ("valid").
        projection: The width of a linear layer before the head, as in MOON. At 0 there is none.
    """

    outputs: int
    channels: Sequence[int] = (32, 64)
    kernel_size: int = 5
    hidden: Sequence[int] = (512,)
    norm: Norm = "none"
    dropout: float = 0.0
    padding: Literal["same", "valid"] = "same"
    projection: int = 0

    def __post_init__(self) -> None:
        check_layers(self.dropout, self.norm, channels=self.channels, hidden=self.hidden, kernel_size=self.kernel_size)
        checks.choice("padding", self.padding, ("same", "valid"))
        checks.count("projection", self.projection, at_least=0)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        shrinking = 2 ** len(self.channels)
        trimmed = (self.kernel_size - 1) * (self.padding == "valid")
        x = as_images(x, shrinking + (shrinking - 1) * trimmed)
        for channels in self.channels:
            x = nn.Conv(channels, (self.kernel_size, self.kernel_size), padding=self.padding.upper())(x)
            x = _pool(normalise(x, self.norm, train))
            x = nn.relu(x)  # The same as ReLU first, on a quarter as much.
        x = dense_layers(x, self.hidden, self.dropout, train)
        return nn.Dense(self.outputs, name="head")(nn.Dense(self.projection)(x) if self.projection else x)


class LeNet(CNN):
    """LeNet-5 as federated papers use it, with ReLU and max-pooling. Their other small CNNs differ in widths alone.

    Attributes:
        outputs: The number of classes or targets.
        channels: The channels of each convolution: (20, 50) in FedMA, (64, 64) in FedDyn, (16, 32) in pFedHN.
        kernel_size: The side of each convolution's window.
        hidden: The width of each hidden dense layer: (500,) in FedMA, (384, 192) in FedDyn.
        norm: The normalisation after each convolution.
        dropout: The share of each hidden dense layer's units that is dropped in training.
        padding: Whether a convolution keeps the image's size ("same") or trims its edge ("valid").
        projection: The width of a linear layer before the head, as in MOON. At 0 there is none.
    """

    channels: Sequence[int] = (6, 16)
    hidden: Sequence[int] = (120, 84)
    padding: Literal["same", "valid"] = "valid"


class VGG9(nn.Module):
    """The six 3x3 convolutions and three dense layers of the FedMA paper, with its dropout.

    Attributes:
        outputs: The number of classes or targets.
        width: The channels of the first convolution. Every other width is a multiple of it.
        norm: The normalisation after each convolution.
        dropout: The rate before the first and the last dense layer. Half of it drops channels after the second pool.
    """

    outputs: int
    width: int = 32
    norm: Norm = "none"
    dropout: float = 0.1

    def __post_init__(self) -> None:
        check_layers(self.dropout, self.norm, width=self.width)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def block(x: jax.Array, *multiples: int) -> jax.Array:
            for multiple in multiples:
                x = nn.relu(normalise(nn.Conv(multiple * self.width, (3, 3))(x), self.norm, train))
            return _pool(x)

        dropout = partial(nn.Dropout, deterministic=not train)
        x = block(block(as_images(x, 8), 1, 2), 4, 4)
        x = block(dropout(self.dropout / 2, broadcast_dims=(1, 2))(x), 8, 8)
        x = dense_layers(dropout(self.dropout)(x), [16 * self.width] * 2, 0.0, train)
        return nn.Dense(self.outputs, name="head")(dropout(self.dropout)(x))


class ResNet(nn.Module):
    """A residual network of basic blocks for small images (He et al.), with a 3x3 stem and 1x1 shortcuts.

    Attributes:
        outputs: The number of classes or targets.
        depth: 18 has four stages of two blocks. 8, 20, 56, or any other 6n + 2, has three stages of n.
        norm: The normalisation after each convolution.
        width: The channels of the first stage, which each later one doubles. By default 64 at depth 18, or else 16.
    """

    outputs: int
    depth: int = 20
    norm: Norm = "batch"
    width: int | None = None

    def __post_init__(self) -> None:
        check_layers(norm=self.norm, depth=self.depth, width=() if self.width is None else self.width)
        if self.depth != 18 and (self.depth < 8 or self.depth % 6 != 2):
            raise UsageError(f"depth must be 18, or 6n + 2 such as 8, 20 or 56; got {self.depth}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def convolve(x: jax.Array, channels: int, size: int = 3, stride: int = 1) -> jax.Array:
            layer = partial(nn.Conv, use_bias=self.norm == "none", kernel_init=nn.initializers.he_normal())
            return normalise(layer(channels, (size, size), stride, size // 2)(x), self.norm, train)

        stages = 4 if self.depth == 18 else 3
        blocks = 2 if self.depth == 18 else self.depth // 6
        width = self.width or (64 if self.depth == 18 else 16)
        x = nn.relu(convolve(as_images(x, 1), width))
        for stage in range(stages):
            for block in range(blocks):
                channels = width * 2**stage
                stride = 2 if stage and not block else 1
                residual = convolve(nn.relu(convolve(x, channels, stride=stride)), channels)
                x = nn.relu(residual + (x if stride == 1 else convolve(x, channels, 1, stride)))
        return nn.Dense(self.outputs, name="head")(x.mean(axis=(1, 2)))


def _pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (2, 2), strides=(2, 2))
