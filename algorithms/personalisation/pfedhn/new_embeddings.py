"""A client that joins pFedHN after training fits an embedding of its own, while the hypernetwork stays as it is."""

import dataclasses

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.personalisation.pfedhn.server import Descent
from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import most, repeat
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.step.client import Client, Memory, Work
from fedjax_lib.models.hypernetwork import Hypernetwork

_Progress = tuple[jax.Array, jax.Array, Memory]


@dataclasses.dataclass(frozen=True, eq=False)
class Admission:
    """So many `rounds` with one client, in each of which it does `work`, and `descent` moves its embedding."""

    rounds: int
    work: Work
    descent: Descent

    def embedding_and_memory(
        self, method: Method, network: Hypernetwork, weights: PyTree, state: State, client: Client
    ) -> tuple[jax.Array, Memory]:
        """What a client predicts from. One that is held out fits them first, from the trained embeddings' mean."""
        table, trained, data = state.params["embeddings"], state.server["trained"], client.data
        if not data.held_out:
            return trees.take(table, client.id), client.memory
        is_new, mean = client.id >= data.participants, trees.mean_of_rows(table, trained)
        start = jnp.where(is_new, mean, trees.take(table, client.id))
        steps = jnp.where(is_new, self.work.total_steps(data.train, client.size), 0)

        def play_round(index: jax.Array, progress: _Progress) -> _Progress:
            (embedding, velocity, memory), key = progress, derive(client.key, Purpose.PERSONAL, index)
            message = {"params": network.apply(weights, embedding)}
            reply, kept = method.respond(message, client.replace(key=key, memory=memory, work=self.work, steps=steps))
            deltas = jax.tree.map(lambda leaf: leaf[None], reply.delta)
            (gradient,) = network.pull_back(weights, embedding[None], deltas, -jnp.ones(1))[1]
            moves = (steps > 0) & trees.all_finite((gradient, kept))
            gradient *= self.descent.shrinkage(trees.safe_sqrt(trees.dot(gradient, gradient)))
            embedding, velocity = self.descent.step(embedding, velocity, gradient, state.round, moves)
            return embedding, velocity, trees.select(moves, kept, memory)

        rounds = most(jnp.where(steps > 0, self.rounds, 0))
        embedding, _, memory = repeat(rounds, self.rounds, play_round, (start, jnp.zeros_like(start), client.memory))
        return embedding, memory
