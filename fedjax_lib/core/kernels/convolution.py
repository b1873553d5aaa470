"""Convolutions as matrix products, in any number of dimensions."""

import itertools
import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_lib.core.kernels import fourier

# What writing and reading one element costs, in multiplications; measured on AVX2 cores.
_PATCH_ELEMENT_COST = 50


class Geometry(NamedTuple):
    """A convolution's settings, one entry a spatial axis."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int


def rule(strategy: str, inputs: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    """Stand in for `lax.conv_general_dilated`."""
    if params["batch_group_count"] > 1 or not jnp.issubdtype(inputs.dtype, jnp.floating) or not inputs.size:
        return None
    (batch, channel, *space), (out, into, *window), result_axes = params["dimension_numbers"]
    inputs = jnp.transpose(inputs, (batch, *space, channel))
    kernel = jnp.transpose(kernel, (*window, into, out))
    if params["preferred_element_type"] is not None:
        inputs, kernel = (array.astype(params["preferred_element_type"]) for array in (inputs, kernel))
    settings = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count")
    geometry = Geometry(*(params[name] for name in settings))
    lengths = _output_lengths(inputs.shape, kernel.shape, geometry)
    if min(lengths, default=0) < 1:
        return None
    if _use_fourier(strategy, inputs, kernel, geometry, lengths):
        result = fourier.convolve(inputs, kernel, geometry.padding, params["precision"])
    else:
        result = _by_patches(inputs, kernel, geometry, params["precision"])
    batch, channel, *space = result_axes
    return jnp.transpose(result, np.argsort((batch, *space, channel)).tolist())


def _use_fourier(strategy: str, inputs: Any, kernel: Any, geometry: Geometry, lengths: list[int]) -> bool:
    plain = {*geometry.strides, *geometry.input_dilation, *geometry.kernel_dilation, geometry.groups} == {1}
    if strategy == "patches" or not plain or np.min(geometry.padding) < 0 or inputs.dtype.itemsize < 4:
        return False
    copied = math.prod(kernel.shape[:-1])
    if _shifts_outputs(kernel.shape, geometry):
        copied = copied // len(kernel) + len(kernel) * kernel.shape[-1]
    patches_cost = len(inputs) * math.prod(lengths) * (kernel.size + copied * _PATCH_ELEMENT_COST)
    return strategy == "fourier" or fourier.cost(inputs.shape, kernel.shape, geometry.padding) < patches_cost


def _shifts_outputs(kernel: tuple[int, ...], geometry: Geometry) -> bool:
    """Whether the first axis is cheaper to shift after the product than before it: where patches are the wider."""
    dense = geometry.groups == geometry.strides[0] == geometry.input_dilation[0] == 1
    return dense and math.prod(kernel[1:-1]) > kernel[-1]


def _output_lengths(inputs: tuple[int, ...], kernel: tuple[int, ...], geometry: Geometry) -> list[int]:
    axes = zip(inputs[1:-1], kernel[:-2], *geometry[:4], strict=True)
    return [
        ((length - 1) * spacing + sum(padding) - (window - 1) * dilation) // stride + 1
        for length, window, stride, padding, spacing, dilation in axes
    ]


@partial(jax.jit, static_argnums=(2, 3))
def _by_patches(inputs: jax.Array, kernel: jax.Array, geometry: Geometry, precision: Any) -> jax.Array:
    """Inputs are (batch, *space, channels) and the kernel is (*window, in, out)."""
    lengths = _output_lengths(inputs.shape, kernel.shape, geometry)
    *window, channels, features = kernel.shape
    edges = [(*sides, gap - 1) for sides, gap in zip(geometry.padding, geometry.input_dilation, strict=True)]
    inputs = lax.pad(inputs, jnp.zeros((), inputs.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    def shifted(array: jax.Array, axis: int, offset: int) -> jax.Array:
        start = offset * geometry.kernel_dilation[axis]
        stride = geometry.strides[axis]
        return lax.slice_in_dim(array, start, start + (lengths[axis] - 1) * stride + 1, stride, axis + 1)

    if channels == 1 and geometry.groups > 1:  # Depthwise: there are no channels to multiply over.
        inputs = jnp.repeat(inputs, features // geometry.groups, axis=-1)
        total = jnp.zeros((), inputs.dtype)
        for offsets in itertools.product(*map(range, window)):
            view = inputs
            for axis, offset in enumerate(offsets):
                view = shifted(view, axis, offset)
            total += view * kernel[offsets][0]
        return total

    # One axis at a time: fewer and longer copies than a slice for every place in the window.
    shift_outputs = _shifts_outputs(kernel.shape, geometry)
    for axis in reversed(range(shift_outputs, len(window))):
        inputs = jnp.concatenate([shifted(inputs, axis, offset) for offset in range(window[axis])], axis=-1)
    if shift_outputs:
        weights = jnp.moveaxis(kernel, 0, -2).reshape(inputs.shape[-1], -1)
        products = jnp.dot(inputs.reshape(-1, len(weights)), weights, precision=precision)
        parts = jnp.split(products.reshape(*inputs.shape[:-1], -1), window[0], axis=-1)
        return reduce(jnp.add, (shifted(part, 0, offset) for offset, part in enumerate(parts)))
    if geometry.groups == 1:
        result = jnp.dot(inputs.reshape(-1, inputs.shape[-1]), kernel.reshape(-1, features), precision=precision)
    else:
        patches = inputs.reshape(-1, math.prod(window), geometry.groups, channels)
        grouped = kernel.reshape(math.prod(window), channels, geometry.groups, -1)
        result = jnp.einsum("pwgc,wcgo->pgo", patches, grouped, precision=precision)
    return result.reshape(*inputs.shape[:-1], features)
