"""Play a batch of episodes in one loop, and weigh their steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Key, PyTree, Scalar
from fedjax_lib.environments.actions import distribution_of
from fedjax_lib.environments.environment import Environment

_RESET, _STEP, _ACTION, _POLICY = range(4)


class Policy(NamedTuple):
    """`init(key, observations) -> model` and `apply(model, observations, noise) -> outputs`, on rows of steps.

    `noise` has `draws` standard normal numbers a row.
    """

    init: Callable[[Key, jax.Array], PyTree]
    apply: Callable[[PyTree, jax.Array, jax.Array], jax.Array]
    draws: int = 0


class Episodes(NamedTuple):
    """Arrays of (step, episode, ...). A step is `alive` up to and including the one that ends its episode.

    After that the rewards are 0, and the observations repeat the last one that was acted on.
    """

    observations: jax.Array
    noise: jax.Array
    actions: jax.Array
    rewards: jax.Array
    alive: jax.Array

    @property
    def returns(self) -> jax.Array:
        return self.rewards.sum(axis=0)


def play(environment: Environment, policy: Policy, model: PyTree, parameters: jax.Array, keys: Key) -> Episodes:
    """One episode for each row of `parameters`. It draws from its own key alone, wherever it is in the batch."""
    distribution = distribution_of(environment)
    horizon = environment.horizon
    model = lax.stop_gradient(model)

    def keys_for(*use: int | jax.Array) -> Key:
        return jax.vmap(lambda key: derive(key, Purpose.STEPS, *use))(keys)

    def advance(carry: PyTree, drawn: PyTree) -> tuple[PyTree, PyTree]:
        seen, state, alive = carry
        time, action_noise, noise = drawn
        actions = distribution.choose(policy.apply(model, seen, noise), action_noise)
        after, state, rewards, done = jax.vmap(environment.step)(keys_for(_STEP, time), state, actions, parameters)
        goes_on = alive & ~done.astype(bool)
        # An environment may go anywhere once it is done, and a NaN from there would reach the gradient.
        after = jax.vmap(jnp.where)(goes_on, after.astype(float), seen)
        return (after, state, goes_on), (seen, actions, jnp.where(alive, rewards, 0).astype(float), alive)

    first, state = jax.vmap(environment.reset)(keys_for(_RESET), parameters)
    action_noise = jax.vmap(lambda key: distribution.noise(key, horizon), out_axes=1)(keys_for(_ACTION))
    noise = jax.vmap(lambda key: jax.random.normal(key, (horizon, policy.draws)), out_axes=1)(keys_for(_POLICY))
    start = varying((first.astype(float), state, jnp.ones(len(parameters), bool)))
    _, (observations, *rest) = lax.scan(advance, start, (jnp.arange(horizon), action_noise, noise))
    return Episodes(observations, noise, *rest)


def reward_to_go(rewards: jax.Array, alive: jax.Array, discount: Scalar) -> jax.Array:
    """`R_t = alive_t (r_t + discount R_{t+1})`, along the first axis."""

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        now = jnp.where(step[1], step[0] + discount * later, 0)
        return now, now

    return lax.scan(back, varying(jnp.zeros_like(rewards[0])), (rewards, alive), reverse=True)[1]


def advantages(episodes: Episodes, real: jax.Array, discount: Scalar) -> jax.Array:
    """Each step's reward-to-go, less its mean over the other `real` episodes. 0 where no real step was played."""
    played = episodes.alive & real
    to_go = reward_to_go(episodes.rewards, played, discount)
    others = (to_go.sum(axis=1, keepdims=True) - to_go) / jnp.maximum(real.sum() - 1, 1)
    return jnp.where(played, to_go - others, 0)
