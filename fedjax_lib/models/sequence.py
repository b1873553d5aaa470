"""Models for text and signals."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedjax_lib.errors import UsageError
from fedjax_lib.models.layers import Norm, check_layers, dense_layers, normalise


class CharLSTM(nn.Module):
    """An LSTM that predicts every next character, for `fj.next_token`. The defaults are the FedAvg paper's.

    Attributes:
        outputs: The number of symbols.
        embedding: The width of a symbol's embedding.
        hidden: The width of each LSTM layer.
        vocabulary: The number of input tokens, where they are tagged with other classes. A config takes it from the
            data.
    """

    outputs: int
    embedding: int = 8
    hidden: Sequence[int] = (256, 256)
    vocabulary: int | None = None

    def __post_init__(self) -> None:
        check_layers(embedding=self.embedding, hidden=self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = embed(tokens, self.vocabulary or self.outputs, self.embedding, deviation=1.0)
        for width in self.hidden:
            x = jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(width))(x))
        return nn.Dense(self.outputs, name="head")(x)


class TextClassifier(nn.Module):
    """Word embeddings, a convolution, and each channel's maximum over the text (Kim, 2014). Token 0 is padding.

    Attributes:
        outputs: The number of classes or targets.
        vocabulary: The number of tokens. A config takes it from the data.
        embedding: The width of a word's embedding.
        channels: The channels of the convolution.
        kernel_size: How many words it sees at once.
        dropout: The share of features that is dropped in training.
    """

    outputs: int
    vocabulary: int | None = None
    embedding: int = 32
    channels: int = 64
    kernel_size: int = 3
    dropout: float = 0.5

    def __post_init__(self) -> None:
        check_layers(self.dropout, embedding=self.embedding, channels=self.channels, kernel_size=self.kernel_size)
        if self.vocabulary is None:
            raise UsageError("vocabulary is needed: the number of tokens, as in source.vocabulary.")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        words = embed(tokens, self.vocabulary or 0, self.embedding, deviation=0.1)
        is_word = (tokens != 0)[..., None]
        x = nn.relu(nn.Conv(self.channels, (self.kernel_size,))(words * is_word)) * is_word
        return nn.Dense(self.outputs, name="head")(nn.Dropout(self.dropout, deterministic=not train)(x.max(axis=1)))


class CNN1D(nn.Module):
    """Convolutions over time with max-pooling, then dense layers, for signals of (time, channels).

    Attributes:
        outputs: The number of classes or targets.
        channels: The channels of each convolution.
        kernel_size: The length of each convolution's window. Padding keeps the signal's length.
        hidden: The width of each hidden dense layer.
        norm: The normalisation after each convolution.
        dropout: The share of each hidden dense layer's units that is dropped in training.
    """

    outputs: int
    channels: Sequence[int] = (32, 64)
    kernel_size: int = 9
    hidden: Sequence[int] = (100,)
    norm: Norm = "none"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_layers(self.dropout, self.norm, channels=self.channels, hidden=self.hidden, kernel_size=self.kernel_size)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x[..., None] if x.ndim == 2 else x
        if x.ndim != 3 or x.shape[1] < 2 ** len(self.channels):
            raise UsageError(
                f"This model needs signals of (time, channels), at least {2 ** len(self.channels)} steps long; the "
                f"examples have shape {x.shape[1:]}."
            )
        for channels in self.channels:
            x = normalise(nn.Conv(channels, (self.kernel_size,))(x), self.norm, train)
            x = nn.relu(nn.max_pool(x, (2,), strides=(2,)))
        return nn.Dense(self.outputs, name="head")(dense_layers(x, self.hidden, self.dropout, train))


def embed(tokens: jax.Array, vocabulary: int, width: int, deviation: float) -> jax.Array:
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise UsageError(f"This model reads sequences of token ids; the examples are {tokens.dtype}{tokens.shape[1:]}.")
    return nn.Embed(vocabulary, width, embedding_init=nn.initializers.normal(deviation))(tokens)
