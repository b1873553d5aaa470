"""Agents that each see a part of one observation, and the policy that they make together."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.core.tasks.task import masked_mean
from fedjax_lib.environments.environment import Environment
from fedjax_lib.environments.episodes import Episodes, Policy
from fedjax_lib.environments.policy_gradient import surrogate
from fedjax_lib.models import MLP

_UNOBSERVED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class JointPolicy:
    """Agent 0 decides. The model is `{"decision": {"encoder", "head"}, "support": [an encoder for each other]}`."""

    head: Policy
    encoder: MLP
    observers: Sequence[int]
    sigma: fj.Scalar

    def __post_init__(self) -> None:
        checks.number("sigma", self.sigma, at_least=0)
        for agent in self.observers:
            checks.count("observers", agent, at_least=_UNOBSERVED)
        if self.observers and {*self.observers} - {_UNOBSERVED} != {*range(max(0, *self.observers) + 1)}:
            raise fj.UsageError(f"observers must number the agents from 0, without gaps; got {list(self.observers)}.")

    @property
    def supporters(self) -> int:
        return max(self.observers, default=1)

    @property
    def message_size(self) -> int:
        return self.encoder.outputs

    @property
    def policy(self) -> Policy:
        return Policy(self._init, self._apply, draws=self.supporters * self.message_size)

    def gradient(self, environment: Environment, model: fj.PyTree, episodes: Episodes, batch: fj.Batch) -> fj.PyTree:
        """Each agent's own gradient. Between them pass only the messages, and the loss's gradients for those."""
        own_view, *views = self._views(lax.collapse(episodes.observations, 0, 2))
        heard = zip(model["support"], views, self._noises(lax.collapse(episodes.noise, 0, 2)), strict=True)
        sent = [jax.vjp(partial(self._message, view=view, noise=noise), encoder) for encoder, view, noise in heard]

        def loss(decision: fj.PyTree, messages: list[jax.Array]) -> jax.Array:
            outputs = self._decide(decision, own_view, messages)
            return masked_mean(surrogate(environment, outputs, episodes, batch["mask"]), batch)

        own, returned = jax.grad(loss, (0, 1))(model["decision"], [message for message, _ in sent])
        return {"decision": own, "support": [back(each)[0] for (_, back), each in zip(sent, returned, strict=True)]}

    def _init(self, key: fj.Key, observations: jax.Array) -> fj.PyTree:
        views = self._views(observations)
        for_head, *keys = jax.random.split(key, self.supporters + 2)
        own, *support = map(self.encoder.init, keys, views)
        head = self.head.init(for_head, jnp.zeros((1, len(views) * self.message_size)))
        return {"decision": {"encoder": own, "head": head}, "support": support}

    def _apply(self, model: fj.PyTree, observations: jax.Array, noise: jax.Array) -> jax.Array:
        own_view, *views = self._views(observations)
        messages = list(map(self._message, model["support"], views, self._noises(noise)))
        return self._decide(model["decision"], own_view, messages)

    def _message(self, encoder: fj.PyTree, view: jax.Array, noise: jax.Array | None = None) -> jax.Array:
        clean = jnp.tanh(jnp.asarray(self.encoder.apply(encoder, view)))
        return clean if noise is None or checks.is_exactly(self.sigma, 0) else clean + self.sigma * noise

    def _decide(self, decision: fj.PyTree, view: jax.Array, messages: list[jax.Array]) -> jax.Array:
        joined = jnp.concatenate([self._message(decision["encoder"], view), *messages], axis=-1)
        return self.head.apply(decision["head"], joined, jnp.zeros((len(joined), 0)))

    def _noises(self, noise: jax.Array) -> list[jax.Array]:
        return jnp.split(noise, self.supporters, axis=-1) if self.supporters else []

    def _views(self, observations: jax.Array) -> list[jax.Array]:
        """Each agent's columns."""
        size = math.prod(observations.shape[1:])
        observers = np.array(self.observers or 2 * np.arange(size) // size)
        if len(observers) != size or observers.max() != self.supporters:
            raise fj.UsageError(f"observers must name an agent for each of the {size} numbers in an observation.")
        flat = observations.reshape(-1, size)
        return [flat[:, np.flatnonzero(observers == agent)] for agent in range(self.supporters + 1)]
