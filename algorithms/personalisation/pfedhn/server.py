"""pFedHN's server: it generates models, and descends on what the clients made of them.

A hypernetwork is nearly all heads, and too large for any cache, so a round costs what its passes over them cost.
There are four: one generates the cohort's models, one carries their changes back, and two update the velocity and
the weights in place. The heads' gradient is never stored, because its factors give its norm.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, parts, trees
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.models.hypernetwork import Hypernetwork, LowRank


class Generated(NamedTuple):
    """The models of a cohort, with one row a member."""

    clients: jax.Array
    models: fj.PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Descent:
    """SGD with momentum and weight decay, on a clipped gradient. Unlike optax's, it can decline a step in place."""

    learning_rate: fj.Rate
    momentum: fj.Scalar
    weight_decay: fj.Scalar
    clip_norm: fj.Scalar | None

    def __post_init__(self) -> None:
        checks.rate("server_learning_rate", self.learning_rate)
        checks.number("server_momentum", self.momentum, at_least=0, below=1)
        checks.number("server_weight_decay", self.weight_decay, at_least=0)
        if self.clip_norm is not None:
            checks.number("server_clip_norm", self.clip_norm, above=0)

    def shrinkage(self, norm: jax.Array) -> fj.Scalar:
        """What clipping multiplies a gradient of that norm by."""
        return 1.0 if self.clip_norm is None else self.clip_norm / jnp.maximum(norm, self.clip_norm)

    def step(
        self, params: fj.PyTree, velocity: fj.PyTree, gradient: fj.PyTree, round_index: jax.Array, moves: jax.Array
    ) -> tuple[fj.PyTree, fj.PyTree]:
        """The next parameters and velocity. They stay as they are where `moves` is false, or `gradient` has None."""
        own = parts.within(params, gradient)
        speed = parts.within(velocity, gradient)
        faster = trees.add(trees.add(gradient, own, self.weight_decay), speed, self.momentum)
        # The parameters read the chosen velocity. If each read the other's past, one would have to be copied.
        speed = trees.select(moves, trees.cast_like(faster, speed), speed)
        own = trees.select(moves, trees.add(own, speed, -fj.rate_at(self.learning_rate, 1, round_index)), own)
        return parts.filled(own, params), parts.filled(speed, velocity)


@dataclasses.dataclass(frozen=True, eq=False)
class HyperServer:
    """What is done with `state.params`, a dict of the "hypernetwork" and the "embeddings"."""

    network: Hypernetwork
    descent: Descent
    move_all_embeddings: bool

    def model_of(self, state: fj.State, client: jax.Array) -> fj.PyTree:
        """A client's model: in a round, its row of the cohort's."""
        if (generated := state.server.get("generated")) is not None:
            return trees.take(generated.models, jnp.argmax(generated.clients == client))
        return self.network.apply(state.params["hypernetwork"], trees.take(state.params["embeddings"], client))

    def play(self, round: fj.Round, state: fj.State) -> fj.State:
        clients = round.cohort.clients
        models = self.network.generate(state.params["hypernetwork"], trees.take(state.params["embeddings"], clients))
        groups = round.exchanges(state.with_server(generated=Generated(clients, models)))
        proposed, for_heads = self._propose(state, *(group.inbox for group in groups))
        committed = round.commit(proposed)
        return self._move_heads(committed, for_heads, state.round, committed.metrics["applied"])

    def update(self, state: fj.State, inbox: fj.Inbox) -> fj.State:
        """The whole server update, for a round of your own."""
        return self._move_heads(*self._propose(state, inbox), state.round, jnp.asarray(inbox.accepted))

    def _propose(self, state: fj.State, *inboxes: fj.Inbox) -> tuple[fj.State, LowRank | None]:
        """The state with all but the heads moved, and their gradient.

        They wait until the round is known to count, which checks the gradient's norm in their place.
        """
        params = dict(state.params)
        velocity = dict(state.server["velocity"])
        clients = inboxes[0].cohort.clients
        weights = jnp.sum(jnp.stack([inbox.weights for inbox in inboxes]), axis=0)
        table = params["embeddings"]
        deltas = tuple(inbox.rows.delta for inbox in inboxes)
        for_network, for_rows, for_heads = self.network.pull_back(
            params["hypernetwork"],
            trees.take(table, clients),
            deltas if len(deltas) > 1 else deltas[0],
            -trees.safe_divide(weights, weights.sum()),
        )
        gradient = {"hypernetwork": for_network, "embeddings": add_at(jnp.zeros_like(table), clients, for_rows)}
        norm = trees.safe_sqrt(trees.dot(gradient, gradient) + (for_heads.squared_norm() if for_heads else 0))
        shrinkage = self.descent.shrinkage(norm)

        replied = jnp.zeros(len(table), bool).at[clients].max(weights > 0)
        moves = {"hypernetwork": jnp.array(True), "embeddings": replied[:, None] | self.move_all_embeddings}
        for name, part in trees.scale(gradient, shrinkage).items():
            moved = self.descent.step(params[name], velocity[name], part, state.round, moves[name])
            params[name], velocity[name] = moved
        trained = state.server["trained"] | replied
        proposed = state.replace(params=params).with_server(velocity=velocity, trained=trained, gradient_norm=norm)
        return proposed, for_heads and for_heads.scaled(shrinkage)

    def _move_heads(
        self, state: fj.State, gradient: LowRank | None, round_index: jax.Array, moves: jax.Array
    ) -> fj.State:
        if gradient is None:
            return state
        only_heads = {"trunk": None, "heads": gradient.matrices(), "biases": None}
        whole = {"hypernetwork": only_heads, "embeddings": None}
        params, velocity = self.descent.step(state.params, state.server["velocity"], whole, round_index, moves)
        return state.replace(params=params).with_server(velocity=velocity)
