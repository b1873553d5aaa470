"""HierFAVG. Liu et al., Client-Edge-Cloud Hierarchical Federated Learning, arXiv 1905.06641."""

from collections.abc import Sequence
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.topologies._common import LINKS, Edges, with_cloud_traffic
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.round.series import in_series
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def hierarchical(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    edges: int = 5,
    edge_rounds: int = 2,
    assignment: Sequence[int] = (),
    weighting: Weighting = "examples",
    edge_weighting: Literal["members", "uniform"] = "members",
    **options: Unpack[Options],
) -> Algorithm:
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
    base = averaging(task, learning_rate, weighting=weighting, **options)

    def play(method: Method, state: State, cohort: Cohort) -> State:
        def edge_round(index: jax.Array, state: State, carry: tuple[PyTree, jax.Array]) -> tuple[Inbox, PyTree]:
            def send(state: State, client: Client) -> dict[str, PyTree]:
                return method.send(state.replace(**trees.take(state.server["edges"], tier.of(client.id))), client)

            models, weights = carry
            # The first edge round draws as FedAvg does.
            key = trees.select(index == 0, cohort.key, derive(cohort.key, Purpose.METHOD, index))
            inbox = exchange(
                state.with_server(edges=models), cohort.replace(key=key), send, method.respond, method.channel
            )
            heard, means = inbox.accepted * inbox.cluster_weights, inbox.by_cluster
            moved = {"params": trees.add(models["params"], means.delta), "model_state": means.model_state}
            return inbox, (jax.vmap(trees.select)(heard > 0, moved, models), weights + heard)

        model = {"params": state.params, "model_state": state.model_state}
        start = tier.copies(model), jnp.zeros(edges, float)
        series, (models, weights) = in_series(state, cohort, edge_rounds, edge_rounds, edge_round, start)

        changes = {"delta": trees.subtract(models["params"], state.params), "model_state": models["model_state"]}
        mean = trees.mean_of_rows(changes, weights if edge_weighting == "members" else jnp.sign(weights))
        proposed = method.server_update(state, series.inbox.replace(combined=series.inbox.combined.replace(**mean)))
        asked, size = tier.serving(cohort.clients, cohort.participation(state.round).asked), trees.size_in_bytes(model)
        down, up = ByteCount.of(asked.sum(), size), ByteCount.of(jnp.sum(weights > 0), size)
        return series.settle(state, proposed, counts=with_cloud_traffic(series.inbox.counts, down, up))

    return base.extend(channel=tier.gathering(base.channel), metrics=LINKS, play=play).build("hierarchical")
