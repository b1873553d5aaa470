"""Finite MDPs that agents know whole. A row of the data is an MDP: its transitions "x", "rewards" and "start"."""

from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Batch, Key, PyTree, Scalar
from fedjax_lib.core.tasks.supervised import TaskOptions
from fedjax_lib.datasets.source import Source
from fedjax_lib.environments.tasks import Actor, ControlTask, requiring
from fedjax_lib.errors import UsageError

_CONCENTRATION = 0.1  # An action leads mostly to a few states, so that it pays to plan.


def from_tables(
    transitions: ArrayLike, rewards: ArrayLike, *, start: ArrayLike | None = None, discount: Scalar = 0.9
) -> Source:
    """Agents that each know a finite MDP, and learn its action values. "return" is exact, and discounted.

    Args:
        transitions: The chance of each next state, of shape (agents, states, actions, states).
        rewards: The expected rewards, of shape (states, actions), or with an axis of agents before those.
        start: The chance of each first state, for all agents or for each. By default uniform.
        discount: What a reward one step later is worth.
    """
    checks.number("discount", discount, at_least=0, below=1)
    shape = np.shape(transitions)
    if len(shape) != 4 or shape[1] != shape[3] or 0 in shape:
        raise UsageError(f"transitions must have the shape (agents, states, actions, states); got {shape}.")
    rows = {
        "x": _chances("transitions", transitions, shape),
        "rewards": _for_each_agent("rewards", rewards, shape[:3]),
        "start": _chances("start", np.full(shape[1], 1 / shape[1]) if start is None else start, shape[:2]),
    }
    owners = np.arange(shape[0])
    task = partial(_action_values, shape[2], discount)
    return Source(rows, rows, train_clients=owners, test_clients=owners, task=task, outputs=shape[2])


def random_mdps(
    clients: int = 5,
    states: int = 10,
    actions: int = 4,
    heterogeneity: float = 0.5,
    discount: float = 0.9,
    seed: int = 0,
) -> Source:
    """Agents in random finite MDPs, with the same rewards and different transitions.

    Rewards are uniform between 0 and 1, and each row of chances is drawn from a Dirichlet distribution of 0.1.

    Args:
        clients: The number of agents.
        states: The number of states.
        actions: The number of actions.
        heterogeneity: The share of an agent's transitions that is its own. The rest is common to all.
        discount: What a reward one step later is worth.
        seed: Decides everything that is drawn.
    """
    for name, count in {"clients": clients, "states": states, "actions": actions}.items():
        checks.count(name, count)
    checks.number("heterogeneity", heterogeneity, at_least=0, at_most=1)
    checks.count("seed", seed, at_least=0)
    rng = np.random.default_rng(seed)
    rewards = rng.random((states, actions))
    drawn = rng.dirichlet(np.full(states, _CONCENTRATION), (1 + clients, states, actions))
    return from_tables((1 - heterogeneity) * drawn[0] + heterogeneity * drawn[1:], rewards, discount=discount)


def _action_values(actions: int, discount: Scalar, module: Any, **options: Unpack[TaskOptions]) -> ControlTask:
    """The module maps a one-hot state to Q. For a table, a step of SGD at `eta` is `Q <- (1 - eta) Q + eta T Q`."""
    actor = Actor(module, actions)

    def every_state(batch: Batch) -> jax.Array:
        return jnp.eye(batch["x"].shape[1])

    def init(key: Key, batch: Batch) -> PyTree:
        return actor.init(key, every_state(batch))

    def loss(model: PyTree, batch: Batch, key: Key | None = None) -> jax.Array:
        values = actor.apply(model, every_state(batch))
        target = batch["rewards"] + discount * jnp.matmul(batch["x"], values.max(axis=-1), precision="highest")
        return jnp.sum((values - trees.held(target)) ** 2, axis=(1, 2)) / 2

    def metrics(model: PyTree, batch: Batch) -> dict[str, jax.Array]:
        identity = every_state(batch)
        greedy = slice(None), jnp.arange(len(identity)), actor.apply(model, identity).argmax(axis=-1)
        values = jnp.linalg.solve(identity - discount * batch["x"][greedy], batch["rewards"][greedy][..., None])
        return {"return": jnp.sum(batch["start"] * values[..., 0], axis=-1), "loss": loss(model, batch)}

    check = requiring("x", "rewards", "start")
    return ControlTask(init, loss, metrics=metrics, layout=actor.layout, check=check, **options)


def _for_each_agent(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    table = np.asarray(values, np.float32)
    if table.shape not in (shape, shape[1:]) or not np.isfinite(table).all():
        raise UsageError(f"{name} must be finite, and of shape {shape[1:]} or {shape}; its shape is {table.shape}.")
    return np.broadcast_to(table, shape)


def _chances(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    table = _for_each_agent(name, values, shape)
    if (table < 0).any() or not np.allclose(table.sum(axis=-1), 1, atol=1e-4):
        raise UsageError(f"{name} must hold chances: none negative, and adding up to 1 along the last axis.")
    return table
