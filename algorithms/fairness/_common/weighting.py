"""What the rounds of the fair methods share: questions beside training, and weights that the server chooses."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Channel, Reply
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.exchange.uplink import Position
from fedjax_lib.core.round.averaging import Options
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError

NEGLIGIBLE = 1e-12
"""In place of a weight of 0, which the engine would take for no reply at all."""


def refuse_unsound(name: str, options: Options, steered_by: str, *, needs_only_sums: bool = False) -> None:
    """Refuse the parts whose promise would be void, because of what clients report beside their models."""
    if (aggregator := options.get("aggregator")) is not None:
        raise UsageError(
            f"aggregator must be left out: {name} weighs clients by {steered_by}. {aggregator.name} would discard "
            "those weights, and cannot check such reports."
        )
    for stage in options.get("uplink", ()):
        if stage.hides_replies and not needs_only_sums:
            raise UsageError(
                f"{stage.name} shows the server only sums, and {name} reads {steered_by}, client by client. "
                "Leave it out."
            )
        if stage.protects and stage.position is not Position.MASK:
            raise UsageError(
                f"{stage.name} accounts for one release a round with fixed weights, and {name} weighs clients by "
                f"{steered_by}. Leave it out."
            )


def ask(
    state: State,
    cohort: Cohort,
    channel: Channel,
    answer: Callable[[Client], tuple[PyTree, Memory]],
    message: PyTree = None,
) -> Inbox:
    """An exchange in which each client gives statistics, and any entries of its memory that it changes.

    `answer` may read the round's training message, whose bytes count once, with the training. `message` is
    whatever else it reads.
    """

    def respond(_: PyTree, client: Client) -> tuple[Reply, Memory]:
        statistics, noted = answer(client)
        return Reply(statistics=statistics), client.memory | noted

    return exchange(state, cohort, lambda *_: {"question": message}, respond, channel)


def one_by_one(channel: Channel) -> Channel:
    return dataclasses.replace(channel, keep_replies=True)


def answers(inbox: Inbox) -> PyTree:
    """The statistics with one row a member, from a channel that keeps them."""
    assert inbox.replies is not None
    return inbox.replies.statistics


def by_client(inbox: Inbox, rows: jax.Array) -> jax.Array:
    """One row a member as one row a client, with zeros for those who gave no usable reply."""
    return trees.put(jnp.zeros((inbox.cohort.data.num_clients, *rows.shape[1:]), rows.dtype), inbox.repliers, rows)


def weighing_clients(method: Method, weights: jax.Array) -> Method:
    """`method`, with one weight a client for this round's replies."""
    channel = dataclasses.replace(method.channel, weighting=jnp.maximum(weights, NEGLIGIBLE))
    return dataclasses.replace(method, channel=channel)


def stretched(inbox: Inbox, factor: jax.Array) -> Inbox:
    """The inbox with its combined change multiplied."""
    return inbox.replace(combined=inbox.combined.replace(delta=trees.scale(inbox.combined.delta, factor)))


def to_population(inbox: Inbox) -> jax.Array:
    """`K / m`, which turns a sum over a uniform sample of repliers into an estimate of the sum over all."""
    return trees.safe_divide(inbox.cohort.data.population, inbox.counts["replies"])
