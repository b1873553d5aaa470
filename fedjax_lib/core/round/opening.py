"""An extra exchange before the first round, for server state that only the clients' data can start."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.step.client import Client

_TRAFFIC = ("bytes_down", "bytes_up")


def with_opening(
    method: Method,
    entry: str,
    *,
    needed: Callable[[State], jax.Array],
    respond: Callable[[dict[str, PyTree], Client], Reply],
    fill: Callable[[State, Inbox], PyTree],
) -> Method:
    """`method`, asking a round's cohort for `state.server[entry]` before it trains, for as long as that is `needed`.

    The question travels on the method's own channel and its bytes count. If the round then does not count, neither
    does the answer.

    Args:
        method: The method, which has that entry.
        entry: The name of what is filled.
        needed: `(state) ->` whether the entry is still missing.
        respond: `(message, client) -> reply`. The message is the method's, without the entry.
        fill: `(state, inbox) ->` the entry.
    """
    play_on = method.play or Method.play_once

    def play(method: Method, state: State, cohort: Cohort) -> State:
        def send(state: State, client: Client) -> dict[str, PyTree]:
            return {name: part for name, part in method.send(state, client).items() if name != entry}

        def ask(unasked: Any) -> Any:
            inbox = exchange(state, cohort, send, lambda *heard: (respond(*heard), {}), method.channel)
            answer = trees.select(inbox.accepted, trees.cast_like(fill(state, inbox), before), before)
            return answer, {name: inbox.counts[name] for name in _TRAFFIC}

        before = state.server[entry]
        answer, traffic = when(needed(state), ask, (before, dict.fromkeys(_TRAFFIC, ByteCount.of(0, 0))))
        after = play_on(method, state.with_server(**{entry: answer}), cohort)
        traffic = {name: jax.tree.map(jnp.add, after.metrics[name], traffic[name]) for name in _TRAFFIC}
        kept = trees.select(after.metrics["applied"], after.server[entry], before)
        return after.with_server(**{entry: kept}).replace(metrics={**after.metrics, **traffic})

    return method.extend(play=play)
