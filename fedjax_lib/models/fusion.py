"""A model for inputs that are several arrays."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedjax_lib.errors import UsageError
from fedjax_lib.models.layers import check_layers, dense_layers


class Fusion(nn.Module):
    """One branch for each array of a dict, and dense layers on them all.

    Ids are embedded, sequences and images pass a convolution and are pooled, and flat numbers go in as they are.

    Attributes:
        outputs: The number of classes or targets.
        vocabulary: The number of ids, if integers are ids. A config takes it from the data.
        channels: The width of an embedding, and the channels of a convolution.
        hidden: The width of each hidden dense layer.
        dropout: The share of each hidden dense layer's units that is dropped in training.
    """

    outputs: int
    vocabulary: int | None = None
    channels: int = 32
    hidden: Sequence[int] = (200,)
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_layers(self.dropout, channels=self.channels, hidden=self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Mapping[str, jax.Array], train: bool = False) -> jax.Array:
        if not isinstance(inputs, Mapping):
            raise UsageError("This model reads a dict of arrays, and the examples have one array.")
        branches = []
        for name in sorted(inputs):
            x = inputs[name]
            if self.vocabulary is not None and jnp.issubdtype(x.dtype, jnp.integer):
                x = nn.Embed(self.vocabulary, self.channels)(x)
            if x.ndim > 2:
                axes = tuple(range(1, x.ndim - 1))
                x = nn.relu(nn.Conv(self.channels, (3,) * len(axes))(x))
                x = jnp.concatenate([x.mean(axes), x.max(axes)], axis=-1)
            branches.append(x.reshape(len(x), -1))
        joined = jnp.concatenate(branches, axis=-1)
        return nn.Dense(self.outputs, name="head")(dense_layers(joined, self.hidden, self.dropout, train))
