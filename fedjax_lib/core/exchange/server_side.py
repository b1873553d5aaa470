"""One trip from the server to a cohort and back."""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.data import NOBODY
from fedjax_lib.core.exchange.client_side import Respond, Send, collect
from fedjax_lib.core.exchange.cohort import Cohort, Participation
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Channel, Reply
from fedjax_lib.core.exchange.roles import AVERAGED, Payload
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import UPLINK, Arrivals, unpack
from fedjax_lib.core.placement.map_clients import store
from fedjax_lib.errors import UsageError

_COUNTS = ("replies", "rejected", "dropouts", "stragglers", "steps")


def exchange(
    state: State,
    cohort: Cohort,
    send: Send,
    respond: Respond,
    channel: Channel,
    participation: Participation | None = None,
) -> Inbox:
    """Send each client `send(state, client)`, have it `respond`, and combine the replies.

    Both functions are written for one client. A client whose reply or memory is not finite is rejected. Where `cohort`
    is a part of the round's, `participation` is that part of the round's participation.
    """
    needed, participation = _replies_needed(state, cohort, channel), participation or cohort.participation(state.round)
    sums, rows, memory, shapes, bytes_down, bytes_up = collect(state, cohort, participation, send, respond, channel)
    weight, usable = rows.weight.sum(), rows.weight > 0
    counts = (
        usable,
        participation.responds & ~rows.finite,
        participation.asked & ~participation.responds,
        participation.straggles,
        participation.steps,
    )
    tally = {name: x.sum().astype(jnp.int32) for name, x in zip(_COUNTS, counts, strict=True)}
    if rows.lost is not None:
        tally["lost"] = jnp.sum(rows.lost > 0, dtype=jnp.int32)
    if channel.aggregator is None:
        share = trees.safe_divide(weight, channel.total_weight(cohort.data))
    else:  # A robust rule trusts no reported size, and neither may what the server scales by the share.
        share = trees.safe_divide(usable.sum().astype(weight.dtype), cohort.data.population)
    arrivals = Arrivals(
        sums=sums.payload,
        notes=sums.notes,
        weight=weight,
        heaviest=None if rows.heaviest is None else rows.heaviest.max(),
        share=share,
        accepted=usable.sum() >= needed,
        note_rows=rows.notes,
        counts={**tally, "bytes_down": bytes_down, "bytes_up": bytes_up},
        metrics=_divide(sums.metrics, sums.examples),
        state=state,
        cohort=cohort,
        participation=participation,
        lost=rows.lost,
        secret=any(stage.secret_sampler for stage in channel.uplink),
    )
    arrivals, for_stages = unpack(channel.uplink, arrivals)

    def as_reply(payload: Payload) -> Reply:
        return Reply.of({role: trees.cast_like(tree, shapes[role]) for role, tree in payload.items()})

    combined = {role: _divide(x, arrivals.weight) if role in AVERAGED else x for role, x in arrivals.sums.items()}
    stacks = {role: trees.widen(x) for role, x in rows.payload.items() if role in AVERAGED}
    if channel.aggregator is not None:
        combined |= {role: channel.aggregator.rule_for(role)(stack, rows.weight) for role, stack in stacks.items()}
    inbox = Inbox(
        combined=as_reply(combined).replace(metrics=arrivals.metrics),
        share=arrivals.share,
        examples=sums.examples,
        cohort=cohort,
        weights=rows.weight,
        replies=Reply.of(rows.payload) if channel.keep_replies else None,
        memory=memory,
        accepted=arrivals.accepted & ~jnp.asarray(arrivals.aborted),
        counts=arrivals.counts,
        uplink=for_stages or None,
        passed=tuple(stage.name for stage in channel.uplink),
    )
    if rows.cluster_weights is None:
        return inbox
    means, weights = _by_cluster(sums.by_cluster, stacks, rows.cluster_weights, channel)
    return inbox.replace(by_cluster=as_reply(means), cluster_weights=weights, accepted=inbox.accepted & weights.any())


def settle(state: State, proposed: State, *inboxes: Inbox) -> State:
    """End a round: move to `proposed` if every exchange was accepted, store the clients' memory, and count.

    Bytes are summed over the exchanges. The memory and the other metrics are those of the last one.
    """
    last = inboxes[-1]
    old, new = ((each.params, each.model_state, each.server) for each in (state, proposed))
    new = jax.tree.map(lambda a, b: a if a is b else trees.cast_like(a, b), new, old)
    changed = [a for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True) if a is not b]
    accepted, finite = jnp.stack([inbox.accepted for inbox in inboxes]).all(), trees.all_finite(changed)
    applied = accepted & finite
    params, model_state, server = trees.select(applied, new, old)
    if last.uplink is not None:
        server = {**server, UPLINK: trees.cast_like(last.uplink, server[UPLINK])}

    writers = jnp.where(applied, last.repliers, NOBODY)
    clients = store(state.clients, last.memory, writers, last.cohort.data, last.cohort.execution)

    metrics = {**proposed.metrics, **last.combined.metrics, **last.counts, "applied": applied}
    for name in ("bytes_down", "bytes_up"):
        metrics[name] = jax.tree.map(lambda *counts: sum(counts), *(inbox.counts[name] for inbox in inboxes))
    all_rejected = [(inbox.counts["rejected"] > 0) & (inbox.counts["replies"] == 0) for inbox in inboxes]
    metrics["diverged"] = jnp.stack(all_rejected).any() | (accepted & ~finite)
    if undeclared := sorted(set(metrics) - set(state.metrics)):
        raise UsageError(f"The method reports {undeclared} without declaring them. Add them to its `metrics`.")
    metrics = trees.cast_like(metrics, state.metrics)
    return State(params, model_state, server, clients, state.round + 1, metrics, state.stage, state.design)


def initial_metrics(*names: str) -> dict[str, Any]:
    """The metrics of a state that has played no round: the engine's counts, and a zero for each name.

    One that begins with "bytes_" is a `ByteCount`.
    """
    return {
        **{name: ByteCount.of(0, 0) if name.startswith("bytes_") else jnp.zeros((), float) for name in names},
        **{name: jnp.zeros((), jnp.int32) for name in _COUNTS},
        **{name: jnp.zeros((), bool) for name in ("applied", "diverged")},
        **{name: ByteCount.of(0, 0) for name in ("bytes_down", "bytes_up")},
    }


def _replies_needed(state: State, cohort: Cohort, channel: Channel) -> int:
    """The fewest replies with which the round counts, after refusing a cohort that cannot work."""
    data = cohort.data
    if data.storage == "host":
        raise UsageError("Data on the host is streamed by simulate. For rounds by hand, keep it on the devices.")
    if table := jax.tree.leaves(state.clients):
        if len(table[0]) != (data.num_clients if data.resident is None else len(data.resident)):
            raise UsageError(
                f"The state was made for {len(table[0])} clients, and the data has {data.num_clients}. "
                "Call algorithm.init with this data, stored as it is now."
            )
        if cohort.repeats:
            raise UsageError("This method's clients keep state, so none may appear twice in a cohort.")
    if channel.aggregator is None:
        return cohort.quorum
    if cohort.size < channel.aggregator.min_replies:
        raise UsageError(
            f"{channel.aggregator.name} needs a cohort of at least {channel.aggregator.min_replies}; "
            f"got {cohort.size}. Sample more clients, or assume fewer attackers."
        )
    return max(cohort.quorum, channel.aggregator.min_replies)


def _by_cluster(sums: PyTree, stacks: Payload, weights: jax.Array, channel: Channel) -> tuple[Payload, jax.Array]:
    """Each cluster's combined reply and its weight, from its running `sums` or else from the `stacks` of replies."""
    totals, rule = weights.sum(axis=0), channel.aggregator
    if rule is None:
        return jax.vmap(_divide)(sums, totals), totals

    def combine(own: jax.Array) -> tuple[Payload, jax.Array]:
        enough = jnp.sum(own > 0) >= rule.min_replies
        combined = {role: rule.rule_for(role)(jax.vmap(trees.scale)(x, own > 0), own) for role, x in stacks.items()}
        return trees.select(enough, combined, trees.zeros_like(combined)), enough * own.sum()

    return jax.lax.map(combine, weights.T)


def _divide(tree: PyTree, total: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: trees.safe_divide(leaf, total), tree)
