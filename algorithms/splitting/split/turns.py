"""A round in which the clients train one after another."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import parts, trees
from fedjax_lib.core.exchange.cohort import Participation
from fedjax_lib.core.placement.devices import Execution


def order_of(members: Participation) -> jax.Array:
    """The members' places in the cohort, in the order of their turns. It is drawn anew in each round."""
    luck = jax.vmap(lambda key: jax.random.bits(fj.derive(key, fj.Purpose.SERVER), dtype=jnp.uint32))(members.keys)
    return jnp.argsort(luck)


def train_in_turns(round: fj.Round, state: fj.State, handed_on: fj.Model) -> fj.State:
    """Each client starts from what the one before made of a part of the model. The rest is averaged.

    `handed_on` has True for the arrays of that part. A turn that is not finite is undone.
    """
    cohort = round.cohort.replace(execution=Execution(round.cohort.data.mesh, chunk_width=1))
    order = order_of(round.members)

    def turn(round: fj.Round, index: jax.Array, latest: fj.Model) -> tuple[fj.Model, fj.PyTree]:
        now = state.with_model(parts.filled(latest, state.model))
        inbox = round.with_cohort(cohort.part(order[index][None])).exchange(now)
        model = round.update(now, inbox).model
        (weight,) = inbox.weights
        rest = trees.scale(trees.widen(parts.without(model, latest)), weight)
        return trees.select(inbox.accepted, parts.within(model, latest), latest), (rest, weight)

    latest, (sums, weight) = round.repeat(cohort.size, cohort.size, turn, parts.only(state.model, handed_on))
    round.require(round.counts["replies"] >= cohort.quorum)
    return state.with_model(parts.filled(latest, trees.scale(sums, trees.safe_divide(1, weight))))
