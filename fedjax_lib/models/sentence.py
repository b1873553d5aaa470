"""A sentence classifier that averages over words, with a narrow branch on top that clients can have a copy of."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError
from fedjax_lib.models.layers import check_layers
from fedjax_lib.models.sequence import embed


class SentenceClassifier(nn.Module):
    """Word embeddings, an encoder, the mean over words, one ReLU layer and the head. Token 0 is padding.

    Attributes:
        outputs: The number of classes or targets.
        vocabulary: The number of tokens. A config takes it from the data.
        embedding: The width of a word's embedding.
        encoder: A bidirectional "gru", or "none" for a bag of words.
        hidden: The width of each direction of the GRU.
        branch: The width of the ReLU layer.
        dropout: The share of the mean's entries that is dropped in training.
    """

    outputs: int
    vocabulary: int | None = None
    embedding: int = 64
    encoder: Literal["gru", "none"] = "gru"
    hidden: int = 32
    branch: int = 32
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_layers(self.dropout, embedding=self.embedding, hidden=self.hidden, branch=self.branch)
        checks.choice("encoder", self.encoder, ("gru", "none"))
        if self.vocabulary is None:
            raise UsageError("vocabulary is needed: the number of tokens, as in source.vocabulary.")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        x = embed(tokens, self.vocabulary or 0, self.embedding, deviation=0.1)
        is_word = tokens != 0
        lengths = is_word.sum(axis=1)
        if self.encoder == "gru":
            forward = nn.RNN(nn.GRUCell(self.hidden))
            backward = nn.RNN(nn.GRUCell(self.hidden))
            x = jnp.asarray(nn.Bidirectional(forward, backward)(x, seq_lengths=lengths))
        mean = jnp.sum(x, axis=1, where=is_word[..., None]) / jnp.maximum(lengths, 1)[:, None]
        mean = nn.Dropout(self.dropout, deterministic=not train)(mean)
        return nn.Dense(self.outputs, name="head")(nn.relu(nn.Dense(self.branch, name="projection")(mean)))
