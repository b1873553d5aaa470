"""Samples that travel as gradients of a random network, and are rebuilt from them (Zhu, Liu and Han, Deep Leakage)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core import kernels
from fedjax_lib.privacy.inversion import descend, read_label

KEPT_ITERATES = 20
_RATE = 0.1


class _EncoderNetwork(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(1, *(*x.shape, 1, 1)[:2], -1)  # Whatever is not an image is read as a narrow or a grey one.
        for stride in (2, 2, 1):
            x = nn.sigmoid(nn.Conv(12, (5, 5), stride, padding=2)(x))
        return nn.Dense(self.classes, name="head")(x.ravel())


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The fixed random network that everyone shares, known by its seed. A sample travels as a gradient of it."""

    network: nn.Module
    params: fj.PyTree
    convolution: kernels.Strategy

    @classmethod
    def of(cls, seed: jax.Array, sample: jax.Array, classes: int, convolution: kernels.Strategy = "auto") -> "Encoder":
        network = _EncoderNetwork(classes)
        key = jax.random.key(seed)
        flat, unflatten = ravel_pytree(trees.zeros_like(jax.eval_shape(network.init, key, sample)["params"]))
        return cls(network, unflatten(jax.random.uniform(key, flat.shape, flat.dtype, -0.5, 0.5)), convolution)

    def gradient(self, sample: jax.Array, label: jax.Array) -> fj.PyTree:
        def loss(params: fj.PyTree, sample: jax.Array) -> jax.Array:
            return -jax.nn.log_softmax(jnp.asarray(self.network.apply({"params": params}, sample)))[label]

        with jax.default_matmul_precision("highest"):  # `rebuild` drives a difference of two of these to zero.
            return jax.grad(kernels.accelerate(loss, self.convolution))(self.params, sample)

    def label(self, gradient: fj.PyTree) -> jax.Array:
        return read_label(gradient["head"]["kernel"])

    def rebuild(self, gradient: fj.PyTree, start: jax.Array, iterations: int) -> jax.Array:
        """The last iterates of L-BFGS on the squared distance between a sample's gradient and the given one."""
        label = self.label(gradient)

        def mismatch(sample: jax.Array) -> jax.Array:
            difference = trees.subtract(self.gradient(sample, label), gradient)
            return trees.dot(difference, difference)

        return descend(mismatch, optax.lbfgs(_RATE, linesearch=None), start, iterations, min(KEPT_ITERATES, iterations))
