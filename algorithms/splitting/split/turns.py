"""An exchange in which the clients train one after another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import parts, trees
from fedjax_lib.core.base.loops import repeat
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.cohort import Cohort, Participation
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.placement.devices import Execution
from fedjax_lib.core.round.method import Method

Model = dict[str, PyTree]


class _Sums(NamedTuple):
    """What adds up over the turns. The averaged part counts by weight, and the metrics by examples."""

    averaged: Model
    weights: jax.Array
    metrics: dict[str, Any]
    examples: jax.Array
    tally: dict[str, Any]


def order_of(participation: Participation) -> jax.Array:
    """The members' places in the cohort, in the order of their turns. It is drawn anew in each round."""
    return jnp.argsort(
        jax.vmap(lambda key: jax.random.bits(derive(key, Purpose.SERVER), dtype=jnp.uint32))(participation.keys)
    )


def in_turns(method: Method, state: State, cohort: Cohort, handed_on: Model) -> Inbox:
    """`method.exchange`, except that each client starts from what the one before made of a part of the model.

    `handed_on` has "params" and "model_state", with True for the arrays of that part. The rest starts from the round's
    model and is averaged. A turn that is not finite is undone.
    """
    start, participation = {"params": state.params, "model_state": state.model_state}, cohort.participation(state.round)
    order, execution = order_of(participation), Execution(cohort.data.mesh, chunk_width=1)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def turn(place: jax.Array, latest: Model) -> tuple[Model, _Sums]:
        member, now = trees.take(participation, place[None]), state.replace(**parts.filled(latest, start))
        alone = cohort.replace(clients=member.clients, quorum=1, execution=execution)
        inbox = exchange(now, alone, method.send, method.respond, method.channel, member)
        now = method.server_update(now, inbox)
        model, weight = {"params": now.params, "model_state": now.model_state}, inbox.weights[0]
        return trees.select(inbox.accepted, parts.within(model, latest), latest), _Sums(
            trees.scale(trees.widen(parts.without(model, latest)), weight),
            jnp.zeros(cohort.size, weight.dtype).at[place].set(weight),
            trees.scale(inbox.combined.metrics, inbox.examples),
            inbox.examples,
            inbox.counts,
        )

    def add_turn(index: jax.Array, so_far: tuple[Model, _Sums]) -> tuple[Model, _Sums]:
        latest, sums = turn(order[index], so_far[0])
        return latest, trees.add(so_far[1], sums)

    latest = parts.only(start, handed_on)
    nothing = trees.zeros_like(jax.eval_shape(turn, order[0], latest)[1])
    latest, sums = repeat(cohort.size, cohort.size, add_turn, (latest, nothing), full=True)
    means = trees.scale(sums.averaged, trees.safe_divide(1, sums.weights.sum()))
    end = trees.cast_like(parts.filled(latest, means), start)
    metrics = trees.scale(sums.metrics, trees.safe_divide(1, sums.examples))
    return Inbox(
        Reply(trees.subtract(end["params"], state.params), end["model_state"], metrics=metrics),
        share=trees.safe_divide(sums.weights.sum(), method.channel.total_weight(cohort.data)),
        examples=sums.examples,
        cohort=cohort,
        weights=sums.weights,
        accepted=sums.counts["replies"] >= cohort.quorum,
        counts=sums.counts,
    )
