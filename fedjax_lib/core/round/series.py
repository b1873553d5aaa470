"""A round of many exchanges in a loop, which compiles once however many they are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import repeat
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, T
from fedjax_lib.core.data import NOBODY
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.placement.map_clients import store


class Series(NamedTuple):
    """What the exchanges come to.

    Attributes:
        inbox: Their tallies, statistics and metrics as one exchange's, accepted if any was. It has no averaged role.
        clients: The clients' table after them.
    """

    inbox: Inbox
    clients: PyTree

    def settle(self, state: State, proposed: State, **changes: Any) -> State:
        """End the round as `settle` does, with some fields of the inbox changed."""
        settled = settle(state.replace(clients={}), proposed, self.inbox.replace(**changes))
        return settled.replace(clients=self.clients)


def in_series(
    state: State, cohort: Cohort, times: Any, bound: int, turn: Callable[[Any, State, T], tuple[Inbox, T]], carry: T
) -> tuple[Series, T]:
    """Hold `times` exchanges, at most `bound`, each by `turn(index, state, carry) -> (inbox, carry)`.

    The `state` of a turn has what clients remember from the accepted turns before it.
    """

    passed: list[str] = []

    @jax.jit  # Traced once, for its shapes and for the loop.
    def take_turn(index: jax.Array, clients: PyTree, carry: T) -> tuple[PyTree, T, PyTree]:
        inbox, carry = turn(index, state.replace(clients=clients), carry)
        passed[:] = inbox.passed
        writers = jnp.where(inbox.accepted, inbox.repliers, NOBODY)
        clients = store(clients, inbox.memory, writers, cohort.data, cohort.execution)
        statistics = trees.scale(inbox.combined.statistics, inbox.accepted)
        metrics = trees.scale(inbox.combined.metrics, inbox.examples)
        return clients, carry, (inbox.counts, inbox.examples, metrics, statistics, inbox.accepted)

    def add_turn(index: jax.Array, so_far: tuple[PyTree, T, PyTree]) -> tuple[PyTree, T, PyTree]:
        clients, carry, sums = take_turn(index, *so_far[:2])
        return clients, carry, jax.tree.map(jnp.add, so_far[2], sums)

    nothing = trees.zeros_like(jax.eval_shape(take_turn, jnp.zeros((), jnp.int32), state.clients, carry)[2])
    clients, carry, sums = repeat(times, bound, add_turn, (state.clients, carry, nothing))
    tally, examples, metrics, statistics, accepted = sums
    combined = Reply(statistics=statistics, metrics=trees.scale(metrics, trees.safe_divide(1, examples)))
    inbox = Inbox(
        combined, examples=examples, cohort=cohort, weights=jnp.zeros(cohort.size), accepted=accepted, counts=tally
    )
    return Series(inbox.replace(passed=tuple(passed)), clients), carry
