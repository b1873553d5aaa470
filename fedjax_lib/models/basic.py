"""The three models of most federated-learning papers."""

from collections.abc import Sequence
from typing import Literal

import jax
from flax import linen as nn

from fedjax_lib.core import checks
from fedjax_lib.errors import UsageError


class Linear(nn.Module):
    """One dense layer: softmax or linear regression.

    Attributes:
        outputs: The number of classes or targets.
    """

    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs, name="head")(x.reshape(len(x), -1))


class MLP(nn.Module):
    """Dense layers with ReLU. The defaults are the "2NN" of the FedAvg paper.

    Attributes:
        outputs: The number of classes or targets.
        hidden: The width of each hidden layer.
        dropout: The share of each hidden layer's units that is dropped in training.
    """

    outputs: int
    hidden: Sequence[int] = (200, 200)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        _check_layers(self.dropout, hidden=self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.outputs, name="head")(_dense_layers(x, self.hidden, self.dropout, train))


class CNN(nn.Module):
    """Convolutions with 2x2 max-pooling, then dense layers. The defaults are the CNN of the FedAvg paper.

    Attributes:
        outputs: The number of classes or targets.
        channels: The channels of each convolution.
        kernel_size: The side of each convolution's window. Padding keeps the image's size.
        hidden: The width of each hidden dense layer.
        norm: The normalisation after each convolution.
        dropout: The share of each hidden dense layer's units that is dropped in training.
    """

    outputs: int
    channels: Sequence[int] = (32, 64)
    kernel_size: int = 5
    hidden: Sequence[int] = (512,)
    norm: Literal["none", "batch", "group"] = "none"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        _check_layers(self.dropout, channels=self.channels, hidden=self.hidden, kernel_size=[self.kernel_size])
        checks.choice("norm", self.norm, ("none", "batch", "group"))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x[..., None] if x.ndim == 3 else x
        if x.ndim != 4 or min(x.shape[1:3]) < 2 ** len(self.channels):
            raise UsageError(
                f"This CNN needs images of (height, width, channels), at least {2 ** len(self.channels)} pixels a "
                f"side; the examples have shape {x.shape[1:]}. Use an MLP, or fewer convolutions."
            )
        for channels in self.channels:
            x = nn.Conv(channels, (self.kernel_size, self.kernel_size))(x)
            if self.norm == "batch":
                x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            elif self.norm == "group":
                x = nn.GroupNorm(num_groups=2 - channels % 2)(x)
            x = nn.relu(nn.max_pool(x, (2, 2), strides=(2, 2)))  # The same as ReLU first, on a quarter as much.
        return nn.Dense(self.outputs, name="head")(_dense_layers(x, self.hidden, self.dropout, train))


def _dense_layers(x: jax.Array, widths: Sequence[int], dropout: float, train: bool) -> jax.Array:
    x = x.reshape(len(x), -1)
    for width in widths:
        x = nn.Dropout(dropout, deterministic=not train)(nn.relu(nn.Dense(width)(x)))
    return x


def _check_layers(dropout: float, **sizes: Sequence[int]) -> None:
    checks.number("dropout", dropout, at_least=0, below=1)
    for name, values in sizes.items():
        for value in values:
            checks.count(name, value)
