"""Convolution in the frequency domain, with real arithmetic and matrix products only.

Along one axis a convolution is `synthesis @ ((analysis @ x) * (spectrum @ w))`. A complex frequency takes
three real products (its projections on three directions 120 degrees apart), so an axis of length `n` takes
about `1.5 n` products whatever the window. A 5x5 layer on 14x14 inputs needs a ninth of the multiplications,
and unlike Winograd's, these transforms are well conditioned.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Padding = tuple[tuple[int, int], ...]

# What writing and reading one element costs, in multiplications; measured on AVX2 cores.
_ELEMENT_COST = 16


class Transforms(NamedTuple):
    analysis: np.ndarray
    spectrum: np.ndarray
    synthesis: np.ndarray


@partial(jax.jit, static_argnums=(2, 3))
def convolve(inputs: jax.Array, kernel: jax.Array, padding: Padding, precision: Any) -> jax.Array:
    """Inputs are (batch, *space, channels) and the kernel is (*window, in, out). The stride is 1."""
    analysis, spectrum, synthesis = _all_axes(inputs.shape, kernel.shape, padding)
    inputs = _transform(analysis, jnp.moveaxis(inputs, 0, -2), precision)
    products = jnp.matmul(inputs, _transform(spectrum, kernel, precision), precision=precision)
    return jnp.moveaxis(_transform(synthesis, products, precision), -2, 0)


def cost(inputs: tuple[int, ...], kernel: tuple[int, ...], padding: Padding) -> int:
    """An estimate of `convolve`'s time, in multiplications."""
    batch = inputs[0]
    channels, features = kernel[-2:]
    transforms = _all_axes(inputs, kernel, padding)
    points = math.prod(len(matrix) for matrix in transforms[0])
    total = points * batch * features * (channels + _ELEMENT_COST)
    for matrices, columns in zip(transforms, (batch * channels, channels * features, batch * features), strict=True):
        size = columns * math.prod(matrix.shape[1] for matrix in matrices)
        for rows, length in (matrix.shape for matrix in matrices):
            size = size // length * rows
            total += size * (length + _ELEMENT_COST)
    return total


def _transform(matrices: tuple[np.ndarray, ...], array: jax.Array, precision: Any) -> jax.Array:
    """Multiply each leading axis by its matrix. Batched products spare the transposes of `tensordot`."""
    for axis, matrix in enumerate(matrices):
        before = array.shape[:axis]
        after = array.shape[axis + 1 :]
        stack = jnp.broadcast_to(matrix.astype(array.dtype), (math.prod(before), *matrix.shape))
        array = jnp.matmul(stack, array.reshape(len(stack), matrix.shape[1], -1), precision=precision)
        array = array.reshape(*before, len(matrix), *after)
    return array


def _all_axes(inputs: tuple[int, ...], kernel: tuple[int, ...], padding: Padding) -> list[tuple[np.ndarray, ...]]:
    axes = zip(inputs[1:-1], kernel[:-2], padding, strict=True)
    return list(zip(*(_one_axis(length, window, *sides) for length, window, sides in axes), strict=True))


@cache
def _one_axis(length: int, window: int, before: int, after: int) -> Transforms:
    period = length + max(before, after)  # The zeros on one side wrap around and serve the other too.
    frequencies = []
    turns = []
    gains = []
    for frequency in range(period // 2 + 1):
        is_real = 2 * frequency % period == 0
        for turn in (0,) if is_real else (0, 1 / 3, 2 / 3):
            frequencies.append(frequency)
            turns.append(turn)
            gains.append((1 if is_real else 8 / 3) / period)

    def waves(positions: np.ndarray) -> np.ndarray:
        return np.cos(2 * np.pi * (np.outer(frequencies, positions) / period + np.array(turns)[:, None]))

    outputs = np.arange(length + before + after - window + 1)
    return Transforms(waves(-np.arange(length) - before), waves(np.arange(window)), waves(outputs).T * gains)
