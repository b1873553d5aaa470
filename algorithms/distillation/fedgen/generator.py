"""FedGen's generator: how it is drawn from, and how the server trains it against the clients' heads."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.distillation._common import ADAM
from fedjax_lib.models.generator import FeatureGenerator

EnsembleLoss = Callable[[jax.Array, jax.Array], jax.Array]
"""From generated features and their labels to one loss a row."""
_Progress = tuple[fj.PyTree, fj.PyTree, jax.Array]


def diversity_loss(features: jax.Array, noise: jax.Array) -> jax.Array:
    """`exp(-mean_ij [mean|z_i - z_j| mean(e_i - e_j)^2])`, which is 1 if the features ignore the noise."""
    z = features.reshape(len(features), -1)
    apart = jnp.abs(z[:, None] - z).mean(axis=-1)
    return jnp.exp(-jnp.mean(apart * jnp.square(noise[:, None] - noise).mean(axis=-1)))


@dataclasses.dataclass(frozen=True, eq=False)
class Generator:
    """The settings of a `FeatureGenerator` and of its training. See `fedgen` for their meaning."""

    hidden: Sequence[int]
    noise: Literal["normal", "uniform"]
    noise_size: int
    batch_size: int
    steps: int
    weight_decay: fj.Scalar
    diversity_weight: fj.Scalar

    def init(self, key: fj.Key, classes: int, shape: tuple[int, ...]) -> fj.PyTree:
        """The variables of a generator of features of `shape`."""
        return self._module(classes, shape).init(key, jnp.zeros(1, jnp.int32), self.draw_noise(key, 1))

    def draw_labels(self, key: fj.Key, prior: jax.Array) -> jax.Array:
        return jax.random.choice(key, len(prior), (self.batch_size,), p=jax.lax.stop_gradient(prior))

    def draw_noise(self, key: fj.Key, rows: int) -> jax.Array:
        return (jax.random.normal if self.noise == "normal" else jax.random.uniform)(key, (rows, self.noise_size))

    def features(
        self, variables: fj.PyTree, labels: jax.Array, key: fj.Key, classes: int, shape: tuple[int, ...]
    ) -> jax.Array:
        """Features for `labels`, in inference mode."""
        flat = self._module(classes, shape).apply(variables, labels, self.draw_noise(key, len(labels)))
        return jnp.asarray(flat).reshape(len(labels), *shape)

    def train(
        self,
        variables: fj.PyTree,
        moments: fj.PyTree,
        ensemble_loss: EnsembleLoss,
        prior: jax.Array,
        shape: tuple[int, ...],
        rate: fj.Scalar,
        key: fj.Key,
    ) -> _Progress:
        """The variables and Adam's moments after a round's steps, and the mean loss over those."""
        module = self._module(len(prior), shape)

        def step(index: jax.Array, carry: _Progress) -> _Progress:
            variables, moments, mean_loss = carry
            labels = self.draw_labels(fj.derive(key, fj.Purpose.SAMPLING, index), prior)
            noise = self.draw_noise(fj.derive(key, fj.Purpose.STEPS, index), self.batch_size)

            def objective(params: fj.PyTree) -> tuple[jax.Array, fj.PyTree]:
                flat, moved = module.apply({**variables, "params": params}, labels, noise, True, mutable="batch_stats")
                fit = ensemble_loss(flat.reshape(len(flat), *shape), labels).mean()
                return fit + self.diversity_weight * diversity_loss(flat, noise), moved

            params = variables["params"]
            (loss, moved), gradient = jax.value_and_grad(objective, has_aux=True)(params)
            direction, moments = ADAM.update(trees.add(gradient, params, self.weight_decay), moments)
            return {**moved, "params": trees.add(params, direction, -rate)}, moments, mean_loss + loss / self.steps

        return fj.repeat(self.steps, self.steps, step, (variables, moments, jnp.zeros((), float)))

    def _module(self, classes: int, shape: tuple[int, ...]) -> FeatureGenerator:
        return FeatureGenerator(classes, math.prod(shape), tuple(self.hidden))
