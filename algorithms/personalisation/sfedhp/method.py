"""sFedHP. Our reading of Liu et al., Sparse Federated Learning with Hierarchical Personalized Models, 2203.13517."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, remembering
from fedjax_lib.algorithms.personalisation._common.proximal import require_stable, towards
from fedjax_lib.algorithms.personalisation.sfedhp.sparsity import pruned, smooth_l1, sparse_bytes
from fedjax_lib.algorithms.topologies._common import LINKS, Edges

_CLIENT_RATE = fj.DefaultRate(0.02)


class EdgeServer(fj.Record):
    """An edge server: its personal model, its copy of the cloud's, and whether it has had a reply since it got that."""

    personal: fj.PyTree
    copy: fj.PyTree
    active: jax.Array


@fj.tunable("learning_rate", "edge_learning_rate")
def sfedhp(
    task: fj.Task,
    learning_rate: fj.Rate = _CLIENT_RATE,
    *,
    edges: int = 4,
    edge_rounds: int = 20,
    edge_learning_rate: fj.Rate = 0.05,
    lam: fj.Scalar = 20.0,
    edge_lam: fj.Scalar = 20.0,
    gamma: fj.Scalar = 1e-3,
    edge_gamma: fj.Scalar = 1e-3,
    rho: fj.Scalar = 1e-3,
    threshold: fj.Scalar = 1e-3,
    adaptation_steps: int = 20,
    adaptation_batch_size: int = 20,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Personal models for clients and for edge servers, each pulled towards the level above, and sent sparse.

        client:  theta <- theta - lr (g(theta) + lam (theta - phi_i) + gamma tanh(theta / rho))
        edge:    phi_i = (lam mean_j theta_j + edge_lam w_i) / (lam + edge_lam)
                 w_i <- w_i - edge_lr (edge_lam (w_i - phi_i) + edge_gamma tanh(w_i / rho))
        cloud:   w <- w + server_lr (mean_i w_i - w),  and every w_i restarts from w

    A round is one exchange between clients and their edges. An edge without a reply stands still, and one that has had
    none since the cloud's last turn is left out of its mean. Every model travels with its small entries set to zero, as
    a bitmap and values where that is shorter. An aggregator acts within each edge. The metrics "bytes_client_edge" and
    "bytes_edge_cloud" split the traffic.

    Travels: its edge's model down and the client's own up, both sparse; every `edge_rounds` rounds, a model each way
        between each edge and the cloud.
    Clients keep: a personal model.
    Server holds: the cloud's model, and two models for each edge.
    Departures: this is our reading of the abstract, not the authors' algorithm.

    Args:
        edges: The number of edge servers. Client `k` belongs to edge `k % edges`.
        edge_rounds: The cloud takes its turn after every so many rounds that count.
        edge_learning_rate: The step size of the edges' copies `w_i`.
        lam: The pull between a client and its edge.
        edge_lam: The pull between an edge and the cloud.
        gamma: The weight of the smooth L1 penalty on clients' models.
        edge_gamma: Its weight on the edges' copies.
        rho: The width over which the penalty is smoothed. It adds `gamma / rho` to the curvature.
        threshold: Entries smaller than this are sent as zero.
        adaptation_steps: The steps that a client which has never trained takes from the global model, to predict.
        adaptation_batch_size: The examples of each of those steps.
    """
    tier = Edges(edges)
    checks.count("edge_rounds", edge_rounds)
    require_stable("learning_rate", learning_rate, "lam", lam)
    require_stable("edge_learning_rate", edge_learning_rate, "edge_lam", edge_lam)
    checks.number("edge_lam", edge_lam, above=0)
    checks.number("rho", rho, above=0)
    for name, value in {"gamma": gamma, "edge_gamma": edge_gamma, "threshold": threshold}.items():
        checks.number(name, value, at_least=0)
    penalties = [] if checks.is_exactly(gamma, 0) else [lambda objective: gamma * smooth_l1(objective.params, rho)]
    base = fj.averaging(task, learning_rate, fj.proximal(lam), *penalties, weighting=weighting, **options)
    as_sent = partial(pruned, threshold=threshold)

    def initial_edges(setup: fj.Setup) -> EdgeServer:
        return tier.copies(EdgeServer(setup.params, setup.params, jnp.zeros((), bool)))

    def send(state: fj.State, client: fj.Client) -> fj.Message:
        personal = trees.take(state.server["edges"].personal, tier.of(client.id))
        return {**base.send(state, client), "params": as_sent(personal)}

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.solver.start(message, client, model=client.memory["personal"])

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        sparse = as_sent(local.params)
        reply, memory = base.reply(local.replace(params=sparse), client)
        return reply.replace(wire_bytes=sparse_bytes(sparse) + trees.size_in_bytes(reply.model_state)), memory

    def edge_update(edge: EdgeServer, delta: fj.PyTree, heard: jax.Array, rate: fj.Scalar) -> EdgeServer:
        clients_mean = trees.add(as_sent(edge.personal), delta)
        personal = towards(edge.copy, clients_mean, lam / (lam + edge_lam))
        copy = towards(edge.copy, personal, rate * edge_lam)
        copy = trees.add(copy, jax.grad(smooth_l1)(edge.copy, rho), -rate * edge_gamma)
        return trees.select(heard, EdgeServer(personal, copy, jnp.ones((), bool)), edge)

    def message_bytes(message: fj.Message, client: fj.Client) -> jax.Array:
        return sparse_bytes(message["params"]) + trees.size_in_bytes({**message, "params": None})

    def cloud_turn(inbox: fj.Inbox, round: fj.Round, state: fj.State) -> fj.State:
        held: EdgeServer = state.server["edges"]
        uploads = as_sent(held.copy)
        delta = trees.subtract(trees.mean_of_rows(uploads, held.active), state.params)
        state = base.server_update(state, inbox.with_combined(delta=delta))
        download = as_sent(state.params)
        round.transmit("up", jax.vmap(sparse_bytes)(uploads), held.active)
        round.transmit("down", sparse_bytes(download), edges)
        return state.with_server(edges=EdgeServer(held.personal, tier.copies(download), jnp.zeros_like(held.active)))

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        rate = fj.rate_at(edge_learning_rate, options.get("learning_rate_decay", 1.0), state.round)
        update = jax.vmap(partial(edge_update, rate=rate))
        updated = update(state.server["edges"], inbox.by_cluster.delta, inbox.cluster_weights > 0)
        return state.with_server(edges=updated, turn=(state.server["turn"] + 1) % edge_rounds)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        inbox = round.over("client_edge").exchange(state)
        state = round.update(state, inbox)
        is_due = inbox.accepted & (state.server["turn"] == 0)
        return round.over("edge_cloud").when(is_due, partial(cloud_turn, inbox), state)

    algorithm = base.extend(
        server_state={"edges": initial_edges, "turn": lambda setup: setup.round},
        metrics=LINKS,
        channel=tier.gathering(base.channel),
        send=send,
        message_bytes=message_bytes,
        local_init=local_init,
        reply=reply,
        server_update=server_update,
        play=play,
    ).build("sfedhp")
    return algorithm.varied(partial(remembering, Adaptation(adaptation_steps, adaptation_batch_size)))
