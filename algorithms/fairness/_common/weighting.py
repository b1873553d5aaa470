"""What the rounds of the fair methods share: questions beside training, and weights that the server chooses."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees


def steered(method: fj.Method, *, needs_only_sums: bool = False) -> fj.Method:
    """`method`, declared to weigh clients by what they report, which voids the promise of some other parts."""
    traits = [fj.Trait.WEIGHS_BY_REPORTS] if needs_only_sums else [fj.Trait.WEIGHS_BY_REPORTS, fj.Trait.READS_REPLIES]
    return method.extend(uploads=(fj.Role.STATISTICS,), channel=method.channel.having(*traits))


def one_by_one(round: fj.Round) -> fj.Round:
    """The view of the round in which the server gets each member's answer."""
    return round.extend(channel=round.method.channel.replace(keep_replies=True))


def weighing_clients(round: fj.Round, weights: jax.Array) -> fj.Round:
    """The view of the round with one weight a client. A client of weight 0 still replies."""
    return round.extend(channel=round.method.channel.replace(weighting=weights, hears_weightless=True))


def by_client(inbox: fj.Inbox, rows: jax.Array) -> jax.Array:
    """One row a member as one row a client, with zeros for those who gave no usable reply."""
    return trees.put(jnp.zeros((inbox.cohort.data.num_clients, *rows.shape[1:]), rows.dtype), inbox.repliers, rows)


def stretched(inbox: fj.Inbox, factor: jax.Array) -> fj.Inbox:
    """The inbox with its combined change multiplied."""
    return inbox.with_combined(delta=trees.scale(inbox.combined.delta, factor))


def to_population(inbox: fj.Inbox) -> jax.Array:
    """`K / m`, which turns a sum over a uniform sample of repliers into an estimate of the sum over all."""
    return trees.safe_divide(inbox.cohort.data.population, inbox.counts["replies"])
