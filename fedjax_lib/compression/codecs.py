"""Stochastic quantisation, top-k and half precision."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_lib.compression.transform import Codec, compressing
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Key
from fedjax_lib.core.exchange.uplink import Uplink

_FLOAT_BITS = 32


def quantise(levels: int = 127, bucket: int = 512, error_feedback: bool = False) -> Uplink:
    """Rounds each entry at random to a few levels of its bucket's norm, without bias (QSGD, arXiv 1610.02132).

    A bucket takes 32 bits for its norm, and each entry a sign and `ceil(log2(levels + 1))` bits.

    Args:
        levels: The magnitudes above zero. 127 makes 8 bits an entry, 15 makes 5, and 1 makes 2.
        bucket: How many neighbouring entries share a norm.
        error_feedback: Whether a client adds to its next upload what this one lost. The code is then shrunk by
            one plus its relative variance, without which the residual could grow without bound.
    """
    checks.count("levels", levels)
    checks.count("bucket", bucket)

    def round_trip(vector: jax.Array, key: Key) -> jax.Array:
        width = min(bucket, vector.size)
        fixed = lax.stop_gradient(vector)
        rounded = round_to_levels(fixed, key, levels, width) + (vector - fixed)  # It has the gradient of its mean.
        variance = min(width / (4 * levels**2), math.sqrt(width) / levels)
        return rounded / (1 + variance) if error_feedback else rounded

    def bits(length: int) -> int:
        return -(-length // bucket) * _FLOAT_BITS + length * (1 + int(levels).bit_length())

    return compressing(Codec("quantise", round_trip, bits), error_feedback)


def top_k(fraction: float = 0.01, error_feedback: bool = True) -> Uplink:
    """Sends only the entries of the largest magnitude, and keeps the rest for later (arXiv 1809.07599).

    Each takes 32 bits for its value, and `ceil(log2(length))` for its position.

    Args:
        fraction: The share of the entries that is sent, over the whole model. It decides a shape.
        error_feedback: Whether a client adds to its next upload what this one lost.
    """
    checks.number("fraction", fraction, above=0, at_most=1)

    def kept(length: int) -> int:
        return max(1, math.ceil(round(fraction * length, 6)))  # In floats, 0.07 * 100 is above 7.

    def round_trip(vector: jax.Array, key: Key) -> jax.Array:
        _, positions = lax.top_k(jnp.abs(lax.stop_gradient(vector)), kept(vector.size))
        return jnp.zeros_like(vector).at[positions].set(vector[positions], unique_indices=True)

    def bits(length: int) -> int:
        return kept(length) * (_FLOAT_BITS + (length - 1).bit_length())

    return compressing(Codec("top_k", round_trip, bits), error_feedback)


def half(dtype: Literal["float16", "bfloat16"] = "float16", error_feedback: bool = False) -> Uplink:
    """Rounds each entry to the nearest float of 16 bits.

    Args:
        dtype: "float16" has three more bits of precision, and "bfloat16" the range of float32. An entry beyond
            the range becomes the largest value.
        error_feedback: Whether a client adds to its next upload what this one lost.
    """
    checks.choice("dtype", dtype, ("float16", "bfloat16"))
    largest = float(jnp.finfo(dtype).max)

    def round_trip(vector: jax.Array, key: Key) -> jax.Array:
        # Without the barrier, the compiler may drop a pair of conversions.
        return lax.optimization_barrier(jnp.clip(vector, -largest, largest).astype(dtype)).astype(vector.dtype)

    return compressing(Codec("half", round_trip, lambda length: 16 * length), error_feedback)


def round_to_levels(vector: jax.Array, key: Key, levels: int, bucket: int) -> jax.Array:
    """Each entry as one of the two nearest multiples of its bucket's norm over `levels`, with itself as the mean."""
    buckets = jnp.pad(vector, (0, -vector.size % bucket)).reshape(-1, bucket)
    norms = trees.safe_sqrt(jnp.sum(buckets**2, axis=1, keepdims=True))
    heights = jnp.minimum(trees.safe_divide(levels * jnp.abs(buckets), norms), levels)
    below = jnp.floor(heights)
    steps = below + (_chances(key, buckets.size).reshape(buckets.shape) < heights - below)
    return (jnp.sign(buckets) * steps * (norms / levels)).ravel()[: vector.size]


def _chances(key: Key, count: int) -> jax.Array:
    """Uniform draws of 16 bits. The generator is most of the quantiser's cost, so each of its words makes two."""
    words = jax.random.bits(key, (-(-count // 2),), jnp.uint32)
    return (jnp.concatenate([words >> 16, words & 0xFFFF])[:count].astype(jnp.float32) + 0.5) / 2**16
