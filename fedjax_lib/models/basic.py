"""Models of dense layers."""

from collections.abc import Sequence

import jax
from flax import linen as nn

from fedjax_lib.models.layers import check_layers, dense_layers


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
        check_layers(self.dropout, hidden=self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.outputs, name="head")(dense_layers(x, self.hidden, self.dropout, train))
