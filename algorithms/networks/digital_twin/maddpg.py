"""Multi-agent DDPG with one observation and one reward for all. Lowe et al., arXiv 1706.02275."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.models import MLP

Reset = Callable[[fj.Key], tuple[fj.PyTree, jax.Array]]
"""`(key) -> (world, observation)`."""
Step = Callable[[fj.PyTree, jax.Array, fj.Key], tuple[fj.PyTree, jax.Array, jax.Array]]
"""`(world, actions, key) -> (world, observation, reward)`, with one row of actions an agent."""


class Transition(NamedTuple):
    observation: jax.Array
    actions: jax.Array
    reward: jax.Array
    following: jax.Array


class Networks(NamedTuple):
    """Something of the actors and of the critics, with one row an agent."""

    actors: fj.PyTree
    critics: fj.PyTree


class Agents(fj.Record):
    """The agents' networks, their slow copies, their optimisers' state, a ring of transitions, and the steps so far."""

    online: Networks
    target: Networks
    optimizers: Networks
    replay: Transition
    steps: jax.Array


_Episode = tuple[Agents, fj.PyTree, jax.Array]


@dataclasses.dataclass(frozen=True)
class MADDPG:
    """Each agent has an actor, and a critic that sees everyone's actions. Episodes end only by their time limit.

    Attributes:
        episodes: The episodes of one spell of practice.
        episode_steps: The steps of an episode. Each is followed by an update.
        discount: The weight of the next step's value.
        target_rate: How far the target networks move towards the online ones in an update.
        actor_learning_rate: The step size of the actors' Adam.
        critic_learning_rate: That of the critics'.
        hidden: The widths of every network's hidden layers.
        capacity: The transitions that are kept.
        batch_size: The transitions of an update.
        exploration: The deviation of the noise on actions, at first.
        final_exploration: What that falls to, linearly.
        exploration_steps: The steps that the fall takes.
    """

    episodes: int = 1
    episode_steps: int = 20
    discount: fj.Scalar = 0.9
    target_rate: fj.Scalar = 0.01
    actor_learning_rate: fj.Scalar = 1e-4
    critic_learning_rate: fj.Scalar = 1e-3
    hidden: Sequence[int] = (64, 64)
    capacity: int = 10_000
    batch_size: int = 64
    exploration: fj.Scalar = 0.3
    final_exploration: fj.Scalar = 0.05
    exploration_steps: int = 2000

    def __post_init__(self) -> None:
        for name in ("episodes", "episode_steps", "capacity", "batch_size", "exploration_steps"):
            checks.count(f"ddpg.{name}", getattr(self, name))
        for name in ("actor_learning_rate", "critic_learning_rate", "exploration", "final_exploration"):
            checks.number(f"ddpg.{name}", getattr(self, name), at_least=0)
        for width in self.hidden if isinstance(self.hidden, Sequence) else [None]:
            checks.count("ddpg.hidden holds widths, and each", width)
        checks.number("ddpg.discount", self.discount, at_least=0, below=1)
        checks.number("ddpg.target_rate", self.target_rate, at_least=0, at_most=1)

    def start(self, key: fj.Key, count: int, observation_size: int, action_size: int) -> Agents:
        def start_one(key: fj.Key) -> Networks:
            actor_key, critic_key = jax.random.split(key)
            return Networks(
                self._network(action_size).init(actor_key, observation[None]),
                self._network(1).init(critic_key, jnp.append(observation, actions)[None]),
            )

        observation = jnp.zeros(observation_size)
        actions = jnp.zeros((count, action_size))
        online = jax.vmap(start_one)(jax.random.split(key, count))
        blank = Transition(observation, actions, jnp.zeros(()), observation)
        replay = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (self.capacity,)), blank)
        optimizers = Networks(*map(optax.scale_by_adam().init, online))
        return Agents(online, online, optimizers, replay, jnp.zeros((), jnp.int32))

    def act(self, actors: fj.PyTree, observations: jax.Array) -> jax.Array:
        """Actions in [-1, 1], by observation and then by agent."""
        actor = self._network(actors["params"]["head"]["bias"].shape[-1])
        return jnp.tanh(jnp.asarray(jax.vmap(actor.apply, (0, None), 1)(actors, observations)))

    def value(self, critic: fj.PyTree, observations: jax.Array, actions: jax.Array) -> jax.Array:
        """One agent's estimate for each observation and everyone's actions."""
        inputs = jnp.concatenate([observations, actions.reshape(len(actions), -1)], axis=1)
        return jnp.asarray(self._network(1).apply(critic, inputs))[:, 0]

    def gradients(self, agents: Agents, batch: Transition) -> Networks:
        """Of the actors' negated values, and of the critics' squared errors."""
        values = jax.vmap(self.value, (0, None, None))
        later = values(agents.target.critics, batch.following, self.act(agents.target.actors, batch.following))
        wanted = batch.reward + self.discount * later

        def critics_loss(critics: fj.PyTree) -> jax.Array:
            return jnp.square(values(critics, batch.observation, batch.actions) - wanted).mean(axis=1).sum()

        def actors_loss(actors: fj.PyTree) -> jax.Array:
            own = jnp.eye(len(wanted), dtype=bool)[:, None, :, None]  # Each changes its own action, and no other.
            actions = jnp.where(own, self.act(actors, batch.observation), batch.actions)
            return -jax.vmap(self.value, (0, None, 0))(agents.online.critics, batch.observation, actions).mean(1).sum()

        return Networks(jax.grad(actors_loss)(agents.online.actors), jax.grad(critics_loss)(agents.online.critics))

    def update(self, agents: Agents, batch: Transition) -> Agents:
        gradients = self.gradients(agents, batch)
        actors, for_actors = optax.scale_by_adam().update(gradients.actors, agents.optimizers.actors)
        critics, for_critics = optax.scale_by_adam().update(gradients.critics, agents.optimizers.critics)
        online = Networks(
            trees.add(agents.online.actors, actors, -self.actor_learning_rate),
            trees.add(agents.online.critics, critics, -self.critic_learning_rate),
        )
        target = trees.cast_like(optax.incremental_update(online, agents.target, self.target_rate), online)
        return agents.replace(online=online, target=target, optimizers=Networks(for_actors, for_critics))

    def practise(self, agents: Agents, reset: Reset, step: Step, key: fj.Key) -> Agents:
        """Play `episodes` episodes, and learn after every step."""

        def learn(carry: _Episode, key: fj.Key) -> tuple[_Episode, None]:
            agents, world, observation = carry
            noise_key, world_key, batch_key = jax.random.split(key, 3)
            progress = jnp.minimum(agents.steps / self.exploration_steps, 1)
            deviation = (1 - progress) * self.exploration + progress * self.final_exploration
            actions = self.act(agents.online.actors, observation[None])[0]
            actions = jnp.clip(actions + deviation * jax.random.normal(noise_key, actions.shape), -1, 1)
            world, following, reward = step(world, actions, world_key)
            seen = Transition(observation, actions, reward, following)
            replay = trees.put(agents.replay, agents.steps % self.capacity, seen)
            agents = agents.replace(replay=replay, steps=agents.steps + 1)
            rows = jax.random.randint(batch_key, (self.batch_size,), 0, jnp.minimum(agents.steps, self.capacity))
            return (self.update(agents, trees.take(agents.replay, rows)), world, following), None

        def episode(agents: Agents, keys: fj.Key) -> tuple[Agents, None]:
            return jax.lax.scan(learn, (agents, *reset(keys[0])), keys[1:])[0][0], None

        return jax.lax.scan(episode, agents, jax.random.split(key, (self.episodes, 1 + self.episode_steps)))[0]

    def _network(self, outputs: int) -> MLP:
        return MLP(outputs, tuple(self.hidden))
