"""A pole on a cart. Barto, Sutton and Anderson (1983), with the poles of Jin et al., arXiv 2204.02634."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Key
from fedjax_lib.datasets.source import Source
from fedjax_lib.environments.agents import EPISODES, from_environment
from fedjax_lib.environments.environment import Environment

_GRAVITY = 9.8
_FORCE = 10.0
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_TIME_STEP = 0.02
_FARTHEST = 2.4
_STEEPEST = math.radians(12)


def _reset(key: Key, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
    return state, state


def _step(
    key: Key, state: jax.Array, action: jax.Array, length: jax.Array
) -> tuple[jax.Array, jax.Array, float, jax.Array]:
    _, speed, angle, spin = state
    sin = jnp.sin(angle)
    cos = jnp.cos(angle)
    moment = _POLE_MASS * length
    push = (jnp.where(action == 1, _FORCE, -_FORCE) + moment * spin**2 * sin) / _TOTAL_MASS
    spin_rate = (_GRAVITY * sin - push * cos) / (length * (4 / 3 - _POLE_MASS * cos**2 / _TOTAL_MASS))
    speed_rate = push - moment * spin_rate * cos / _TOTAL_MASS
    state = state + _TIME_STEP * jnp.stack([speed, speed_rate, spin, spin_rate])
    return state, state, 1.0, (jnp.abs(state[0]) > _FARTHEST) | (jnp.abs(state[2]) > _STEEPEST)


CARTPOLE = Environment(_reset, _step, actions=2)
"""Its parameter is half the pole's length. It shows the cart's place and speed, and then the pole's angle and spin."""


def cartpole(
    clients: int = 5,
    shortest: float = 0.1,
    longest: float = 0.9,
    episodes: int = EPISODES,
    horizon: int = 200,
    discount: float = 0.99,
    seed: int = 0,
) -> Source:
    """Agents that each balance a pole of their own length, by pushing its cart left or right.

    Every step earns 1. An episode ends when the pole leans by over 12 degrees, or the cart is over 2.4 from the middle.

    Args:
        clients: The number of agents.
        shortest: The least half-length of a pole. Lengths are drawn uniformly, and the usual one is 0.5.
        longest: The greatest half-length.
        episodes: The episodes of each agent that make an epoch, and that it is tested on.
        horizon: The most steps in an episode, and so the best return.
        discount: What a reward one step later is worth, in training.
        seed: Decides the lengths, and the episodes that are scored.
    """
    checks.count("clients", clients)
    checks.count("seed", seed, at_least=0)
    checks.number("shortest", shortest, above=0)
    checks.number("longest", longest, at_least=shortest)
    lengths = np.random.default_rng(seed).uniform(shortest, longest, clients)
    environment = dataclasses.replace(CARTPOLE, horizon=horizon, discount=discount)
    names = [f"length {length:.3g}" for length in lengths]
    return from_environment(environment, lengths, episodes=episodes, names=names, seed=seed)
