"""How a policy's outputs become actions. The noise is apart from the choice, to be drawn outside the loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import stats

from fedjax_lib.core.base.types import Key
from fedjax_lib.environments.environment import Environment

_LEAST_DEVIATION = 1e-3


class Categorical(NamedTuple):
    """The outputs are one logit an action."""

    actions: int

    @property
    def outputs(self) -> int:
        return self.actions

    def noise(self, key: Key, count: int) -> jax.Array:
        return jax.random.gumbel(key, (count, self.actions))

    def choose(self, outputs: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.argmax(outputs + noise, axis=-1)

    def log_chance(self, outputs: jax.Array, chosen: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.log_softmax(outputs), axis=-1, where=chosen[..., None] == jnp.arange(self.actions))


class Gaussian(NamedTuple):
    """The outputs are the means, and then the deviations before a softplus."""

    actions: int

    @property
    def outputs(self) -> int:
        return 2 * self.actions

    def noise(self, key: Key, count: int) -> jax.Array:
        return jax.random.normal(key, (count, self.actions))

    def choose(self, outputs: jax.Array, noise: jax.Array) -> jax.Array:
        mean, deviation = self._moments(outputs)
        return mean + deviation * noise

    def log_chance(self, outputs: jax.Array, chosen: jax.Array) -> jax.Array:
        return stats.norm.logpdf(chosen, *self._moments(outputs)).sum(axis=-1)

    def _moments(self, outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return outputs[..., : self.actions], jax.nn.softplus(outputs[..., self.actions :]) + _LEAST_DEVIATION


def distribution_of(environment: Environment) -> Categorical | Gaussian:
    return (Gaussian if environment.continuous else Categorical)(environment.actions)
