"""The environments of gymnax."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Key, PyTree, Scalar
from fedjax_lib.datasets.source import Source
from fedjax_lib.environments.agents import EPISODES, from_environment
from fedjax_lib.environments.environment import Environment
from fedjax_lib.errors import UsageError, from_extra


def from_gymnax(
    environment: str | Any = "CartPole-v1",
    clients: int = 5,
    parameters: dict[str, Any] | None = None,
    episodes: int = EPISODES,
    horizon: int | None = None,
    discount: float = 0.99,
    seed: int = 0,
) -> Source:
    """Agents in an environment of gymnax, with discrete or continuous actions. It needs the extra `gymnax`.

    Args:
        environment: Its registered name. In Python, also the environment itself.
        clients: The number of agents.
        parameters: Changes to its default parameters: a value for all agents, or a range `[first, last]`. Each agent
            draws one place, and takes it in every range, so parameters that depend on each other move together.
        episodes: The episodes of each agent that make an epoch, and that it is tested on.
        horizon: The most steps in an episode. By default its `max_steps_in_episode`, which holds in any case.
        discount: What a reward one step later is worth, in training.
        seed: Decides the agents' places, and the episodes that are scored.
    """
    checks.count("clients", clients)
    checks.count("seed", seed, at_least=0)
    gymnax = from_extra("gymnax", "gymnax")
    if isinstance(environment, str):
        checks.choice("environment", environment, gymnax.registered_envs)
        environment, _ = gymnax.make(environment)
    elif not hasattr(environment, "default_params"):
        raise UsageError(f"environment must be one of gymnax, or its name; got {environment!r:.60}.")
    shared, ranges = _read(parameters or {}, environment.default_params)

    def ranged(place: Scalar) -> dict[str, Any]:
        return {name: first + place * (last - first) for name, (first, last) in ranges.items()}

    adapted = _adapt(environment, shared, ranged, int(shared.max_steps_in_episode) if horizon is None else horizon)
    places = np.random.default_rng(seed).random(clients)
    names = [", ".join(f"{name} {value:.3g}" for name, value in ranged(place).items()) for place in places]
    adapted = dataclasses.replace(adapted, discount=discount)
    return from_environment(adapted, places, episodes=episodes, names=names if ranges else None, seed=seed)


def _read(changes: dict[str, Any], defaults: Any) -> tuple[Any, dict[str, Any]]:
    """The parameters that all agents share, and the ranges of the others."""
    ranges = {name: value for name, value in changes.items() if isinstance(value, list | tuple)}
    for name, value in changes.items():
        checks.choice("parameter", name, [field.name for field in dataclasses.fields(defaults)])
        default = np.asarray(getattr(defaults, name))
        if name in ranges and (len(value) != 2 or default.ndim or name == "max_steps_in_episode"):
            raise UsageError(f"parameters has {name} = {value}. A range is [first, last], of one real parameter.")
        if name in ranges:
            for end in value:
                checks.number(f"parameters.{name}", end)
        elif not default.ndim and not isinstance(value, bool):
            checks.number(f"parameters.{name}", value)
    return defaults.replace(**{name: changes[name] for name in changes.keys() - ranges.keys()}), ranges


def _adapt(original: Any, shared: Any, ranged: Callable[[jax.Array], dict[str, Any]], horizon: int) -> Environment:
    space = original.action_space(shared)
    continuous = hasattr(space, "low")
    if not continuous and not hasattr(space, "n"):
        raise UsageError(f"environment must have a Discrete or a Box space of actions; got {space!r:.60}.")

    def reset(key: Key, place: jax.Array) -> tuple[jax.Array, PyTree]:
        observation, state = original.reset(key, shared.replace(**ranged(place)))
        return _as_array(observation), state

    def step(
        key: Key, state: PyTree, action: jax.Array, place: jax.Array
    ) -> tuple[jax.Array, PyTree, jax.Array, jax.Array]:
        own = shared.replace(**ranged(place))
        if continuous:
            bounds = original.action_space(own)
            action = jnp.clip(action.reshape(bounds.shape), bounds.low, bounds.high)
        observation, state, reward, terminated, truncated, _ = original.step(key, state, action, own)
        return _as_array(observation), state, jnp.squeeze(reward), jnp.squeeze(terminated | truncated)

    actions = math.prod(space.shape) if continuous else int(space.n)
    return Environment(reset, step, actions, horizon, continuous=continuous)


def _as_array(observation: PyTree) -> jax.Array:
    return observation if isinstance(observation, jax.Array) else ravel_pytree(observation)[0]
