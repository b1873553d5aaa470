"""Agents as the clients of a data set."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.source import Source
from fedjax_lib.environments.actions import distribution_of
from fedjax_lib.environments.environment import Environment
from fedjax_lib.environments.policy_gradient import policy_gradient
from fedjax_lib.errors import UsageError

EPISODES = 40


def from_environment(
    environment: Environment,
    parameters: ArrayLike,
    *,
    episodes: int = EPISODES,
    names: Sequence[str] | None = None,
    seed: int = 0,
) -> Source:
    """Agents that each act in their own form of one environment, and learn a policy by its gradient.

    Args:
        environment: What they act in.
        parameters: One number or array an agent, which its `reset` and `step` are given.
        episodes: The episodes of each agent that make an epoch, and that it is tested on.
        names: The name of each agent.
        seed: Decides the episodes that are scored.
    """
    checks.count("episodes", episodes)
    checks.count("seed", seed, at_least=0)
    rows = np.asarray(parameters)
    if rows.dtype.kind not in "biuf" or rows.ndim == 0 or rows.size == 0 or not np.isfinite(rows).all():
        raise UsageError(f"parameters must hold finite numbers, one row an agent; got {parameters!r:.60}.")
    if names is not None and len(names) != len(rows):
        raise UsageError(f"names must have one name for each of the {len(rows)} agents; got {len(names)}.")
    rows = rows.astype(np.float32 if rows.dtype.kind == "f" else np.int32)
    _check_functions(environment, rows[0])
    owners = np.repeat(np.arange(len(rows)), episodes)
    seeds = np.random.default_rng(seed).choice(2**31, (2, len(owners)), replace=False).astype(np.int32)
    train, test = ({"x": rows[owners], "seed": own} for own in seeds)
    return Source(
        train,
        test,
        train_clients=owners,
        test_clients=owners,
        client_names=None if names is None else tuple(names),
        task=partial(policy_gradient, environment),
        outputs=distribution_of(environment).outputs,
    )


def _check_functions(environment: Environment, parameters: np.ndarray) -> None:
    """Trace one step, so that a mistake is named here and not deep in a round."""
    if not isinstance(environment, Environment):
        raise UsageError(f"environment must be an environments.Environment; got {environment!r:.60}.")

    def one_step(parameters: jax.Array) -> None:
        key = jax.random.key(0)
        action = jnp.zeros(environment.actions) if environment.continuous else jnp.zeros((), int)
        first = environment.reset(key, parameters)
        if not isinstance(first, tuple) or len(first) != 2 or not hasattr(first[0], "shape"):
            raise UsageError("reset must return (observation, state), and the observation must be one array.")
        after = environment.step(key, first[1], action, parameters)
        if not isinstance(after, tuple) or len(after) != 4:
            raise UsageError("step must return (observation, state, reward, done).")
        shapes = [jnp.shape(after[part]) for part in (0, 2, 3)]
        wanted = [first[0].shape, (), ()]
        if shapes != wanted:
            raise UsageError(f"step's observation, reward and done must have the shapes {wanted}; got {shapes}.")

    jax.eval_shape(one_step, parameters)
