"""The task of a policy. A row of its data is an episode to play: the environment's parameters "x", and a "seed"."""

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.types import Batch, Key, PyTree
from fedjax_lib.core.tasks.supervised import TaskOptions
from fedjax_lib.core.tasks.task import PARAMS_ONLY, Layout
from fedjax_lib.environments.actions import distribution_of
from fedjax_lib.environments.environment import Environment
from fedjax_lib.environments.episodes import Episodes, Policy, advantages, play
from fedjax_lib.environments.tasks import Actor, ControlTask, requiring


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PolicyTask(ControlTask):
    """A policy in an environment."""

    environment: Environment
    policy: Policy

    def act(self, model: PyTree, observations: jax.Array, key: Key) -> jax.Array:
        """Draw an action for each row of `observations`."""
        distribution = distribution_of(self.environment)
        for_policy, for_action = jax.random.split(as_key(key))
        noise = jax.random.normal(for_policy, (len(observations), self.policy.draws))
        outputs = self.policy.apply(model, jnp.asarray(observations, float), noise)
        return distribution.choose(outputs, distribution.noise(for_action, len(observations)))


def policy_gradient(environment: Environment, module: Any, **options: Unpack[TaskOptions]) -> PolicyTask:
    """The task in which a Flax module, from observations to the outputs of a distribution, is the policy."""
    actor = Actor(module, distribution_of(environment).outputs)
    policy = Policy(actor.init, lambda model, observations, noise: actor.apply(model, observations))
    return policy_task(environment, policy, actor.layout, **options)


def policy_task(
    environment: Environment, policy: Policy, layout: Layout = PARAMS_ONLY, **options: Unpack[TaskOptions]
) -> PolicyTask:
    """The loss has the value of minus the return, and the gradient of `surrogate`."""

    def init(key: Key, batch: Batch) -> PyTree:
        observation, _ = environment.reset(key, batch["x"][0])
        return policy.init(key, jnp.asarray(observation, float)[None])

    def loss(model: PyTree, batch: Batch, key: Key) -> jax.Array:
        episodes = play(environment, policy, model, batch["x"], training_keys(batch, key))
        outputs = policy.apply(model, lax.collapse(episodes.observations, 0, 2), lax.collapse(episodes.noise, 0, 2))
        losses = surrogate(environment, outputs, episodes, batch["mask"])
        return (losses - trees.held(losses)) - trees.held(episodes.returns)

    def metrics(model: PyTree, batch: Batch) -> dict[str, jax.Array]:
        returns = play(environment, policy, model, batch["x"], jax.vmap(jax.random.key)(batch["seed"])).returns
        return {"return": returns, "loss": -returns}

    check = requiring("x", "seed")
    return PolicyTask(
        init, loss, metrics=metrics, layout=layout, check=check, environment=environment, policy=policy, **options
    )


def training_keys(batch: Batch, key: Key) -> Key:
    """A row is a new episode each time that it is trained on, and always the same one when it is scored."""
    return jax.vmap(lambda seed: derive(key, Purpose.STEPS, seed))(batch["seed"])


def surrogate(environment: Environment, outputs: jax.Array, episodes: Episodes, real: jax.Array) -> jax.Array:
    """`-sum_t (R_t - b_t) log pi(a_t | s_t)` of each episode. `outputs` has a row for each step of each."""
    outputs = outputs.reshape(*episodes.alive.shape, -1)
    log_chances = distribution_of(environment).log_chance(outputs, episodes.actions)
    return -jnp.sum(advantages(episodes, real, environment.discount) * log_chances, axis=0)
