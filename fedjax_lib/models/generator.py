"""A network that makes up another model's features."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn


class FeatureGenerator(nn.Module):
    """From a label and noise to a feature vector: dense layers with BatchNorm and ReLU, then a linear one.

    Attributes:
        classes: The number of labels.
        features: The length of its output.
        hidden: The width of each hidden layer.
    """

    classes: int
    features: int
    hidden: Sequence[int] = (256,)

    @nn.compact
    def __call__(self, labels: jax.Array, noise: jax.Array, train: bool = False) -> jax.Array:
        x = jnp.concatenate([noise, jax.nn.one_hot(labels, self.classes)], axis=-1)
        for width in self.hidden:
            # BatchNorm would cancel a bias, whose gradient is then rounding error that Adam magnifies.
            x = nn.Dense(width, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(self.features)(x)
