"""HierFAVG. Liu et al., Client-Edge-Cloud Hierarchical Federated Learning, arXiv 1905.06641."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.topologies._common import LINKS, Edges
from fedjax_lib.core.exchange.client_side import Send


@fj.tunable("learning_rate")
def hierarchical(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    edges: int = 5,
    edge_rounds: int = 2,
    assignment: Sequence[int] = (),
    weighting: fj.Weighting = "examples",
    edge_weighting: Literal["members", "uniform"] = "members",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Edge servers average their own clients several times, and then the cloud averages the edges.

        every edge starts from w, and then `edge_rounds` times:   w_e <- sum_{k in e} n_k w_k / m_e
        cloud:   w <- sum_e m_e w_e / sum_e m_e,   m_e = the sum of n_k over the replies to edge e

    A round is the cloud's. The paper's `k1` is the cohort's steps, and its `k2` is `edge_rounds`. An edge without a
    reply stands still, and an aggregator acts within each edge. The metrics "bytes_client_edge" and "bytes_edge_cloud"
    split the traffic.

    Travels: a model each way between a client and its edge in every edge round, and between an edge and the cloud once.
    Clients keep: nothing.
    Server holds: the model, and during a round one for each edge.
    Departures: the paper has every client take part. Here a cohort is drawn once a round, and its faults anew in
        each edge round.

    Args:
        edges: The number of edge servers.
        edge_rounds: How often the edges average before the cloud does.
        assignment: The edge of each client. A short list repeats; by default client `k` belongs to edge `k % edges`.
        edge_weighting: An edge counts as much as its "members" that replied, or all that had a reply count alike,
            "uniform", which is another objective.
    """
    tier = Edges(edges, assignment)
    checks.count("edge_rounds", edge_rounds)
    checks.choice("edge_weighting", edge_weighting, ("members", "uniform"))
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)

    def send_from_edge(send: Send, state: fj.State, client: fj.Client) -> fj.Message:
        return send(state.with_model(trees.take(state.server["edges"], tier.of(client.id))), client)

    def edge_round(state: fj.State, round: fj.Round, index: jax.Array, models: fj.Model) -> tuple[fj.Model, fj.PyTree]:
        cohort = round.cohort
        later_key = fj.derive(cohort.key, fj.Purpose.METHOD, index)
        key = trees.select(index == 0, cohort.key, later_key)  # The first edge round draws as FedAvg does.
        inbox = round.with_cohort(cohort.replace(key=key)).exchange(state.with_server(edges=models))
        heard = inbox.accepted * inbox.cluster_weights
        moved = fj.Model(trees.add(models.params, inbox.by_cluster.delta), inbox.by_cluster.model_state)
        statistics = trees.scale(inbox.combined.statistics, inbox.accepted)
        return jax.vmap(trees.select)(heard > 0, moved, models), (heard, statistics)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        below = round.extend(send=partial(send_from_edge, round.method.send)).over("client_edge")
        start = tier.copies(state.model)
        models, (weights, statistics) = below.repeat(edge_rounds, edge_rounds, partial(edge_round, state), start)
        above = round.over("edge_cloud")
        size = trees.size_in_bytes(state.model)
        above.transmit("down", size, tier.serving(round.cohort.clients, round.members.asked))
        above.transmit("up", size, weights > 0)

        changes = fj.Reply(trees.subtract(models.params, state.params), models.model_state)
        mean = trees.mean_of_rows(changes, weights if edge_weighting == "members" else jnp.sign(weights))
        return round.update(state, round.as_inbox(mean.replace(statistics=statistics)))

    return base.extend(channel=tier.gathering(base.channel), metrics=LINKS, play=play).build("hierarchical")
