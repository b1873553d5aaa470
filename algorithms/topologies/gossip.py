"""Gossip SGD. Lian et al., Can Decentralized Algorithms Outperform Centralized Algorithms?, arXiv 1705.09056."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, peers, trees
from fedjax_lib.datasets.readers.edges import read_edges
from fedjax_lib.peers import Exchange, Mail, Message, Node

GraphName = Literal["ring", "torus", "complete", "star", "erdos_renyi", "random_matching"]
EdgeList = Sequence[Sequence[int | str]] | str | Path


class Model(Message):
    model: fj.Model


class Share(Message):
    """A model times its mass, and that mass."""

    total: fj.Model
    mass: jax.Array


def adopt_the_mixture(node: Node, mail: Mail[Model]) -> Node:
    return node.replace(model=mail.mixed().model)


def send_the_start(node: Node) -> Model:
    return Model(node.model.replace(params=node.start.params))


def step_from_the_mixture(node: Node, mail: Mail[Model]) -> Node:
    mixed = adopt_the_mixture(node, mail)
    return mixed.with_params(trees.add(mixed.params, node.delta))


def push(node: Node) -> Share:
    mass = node.memory["mass"]
    total = jax.tree.map(lambda leaf: mass * leaf, _stretched(node, 1 / mass).model)
    return Share(total, mass)


def divide_by_the_mass(node: Node, mail: Mail[Share]) -> Node:
    share = mail.mixed()
    return node.replace(model=jax.tree.map(lambda leaf: leaf / share.mass, share.total)).with_memory(mass=share.mass)


def weigh_by_examples(node: Node) -> Node:
    data = node.client.data
    mean_size = data.train.offsets[data.participants] / data.population
    return _stretched(node, trees.take(data.train.sizes, node.id) / mean_size)


RULES: dict[str, Exchange] = {
    "adapt_then_mix": Exchange(Model, lambda node: Model(node.model), adopt_the_mixture),
    "dpsgd": Exchange(Model, send_the_start, step_from_the_mixture),
    "push_sum": Exchange(Share, push, divide_by_the_mass),
}


@fj.tunable("learning_rate")
def gossip(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    graph: GraphName | peers.Graph | None = None,
    edges: EdgeList | None = None,
    directed: bool = False,
    degree: int | None = None,
    graph_seed: int | None = None,
    rule: Literal["adapt_then_mix", "dpsgd", "push_sum"] = "adapt_then_mix",
    link_failures: fj.Scalar = 0.0,
    weighting: Literal["uniform", "examples"] = "uniform",
    **options: Unpack[fj.LocalOptions],
) -> fj.Algorithm:
    """There is no server. Every node trains its own model, and averages it with its neighbours' in a graph.

    With `d_i` the change that node `i` makes by training from its model `x_i`, and `W` the Metropolis weights:

        adapt_then_mix:  x_i <- sum_j W_ij (x_j + d_j)
        dpsgd:           x_i <- sum_j W_ij x_j + d_i
        push_sum:        y_i x_i <- sum_j A_ij (y_j x_j + d_j);   y_i <- sum_j A_ij y_j,   A_ij = 1 / (1 + out-degree_j)

    The global model is the nodes' mean, and `consensus_distance` their mean squared distance from it. Weights are
    rebuilt around nodes and links that fail. On a complete graph, the first rule is FedAvg with the same `weighting`.

    Travels: a model along each direction of each edge; under push-sum also its mass `y`.
    Clients keep: their model; under push-sum also their mass.
    Server holds: nothing; there is none.
    Departures: `d` is the cohort's local work, and the paper's one gradient step with `steps=1`. Untrained model state
        is always mixed after training, and is not weighted by examples.

    Args:
        graph: Who talks to whom: a ring, unless this or `edges` says otherwise. In Python also any `peers.Graph`.
        edges: A graph of your own: pairs of clients' ids or names, or a file of them.
        directed: Messages go one way along each edge of a ring, a torus, an Erdos-Renyi graph or your own.
        degree: The mean degree of an Erdos-Renyi graph. By default `2 ln(nodes)`.
        graph_seed: Chooses that graph. By default 0.
        rule: How training and mixing combine. Only "push_sum" suits a directed graph.
        link_failures: The chance that a link is down for a round.
        weighting: The objective is the "uniform" mean of the nodes' losses, or their mean by "examples", for which
            `d_i` is multiplied by the node's size over the mean size.
    """
    checks.choice("rule", rule, RULES)
    checks.choice("weighting", weighting, ("uniform", "examples"))
    network = _graph(graph, edges, directed, degree, graph_seed)
    pushes = rule == "push_sum"
    if network.directed and not pushes:
        raise fj.UsageError(f"rule is {rule!r}, which needs links that go both ways. Set rule='push_sum'.")
    return peers.protocol(
        "gossip",
        task,
        learning_rate,
        steps=[weigh_by_examples, RULES[rule]] if weighting == "examples" else [RULES[rule]],
        graph=network,
        weights="push_sum" if pushes else "metropolis",
        link_failures=link_failures,
        memory={"mass": lambda setup, node: jnp.ones(())} if pushes else {},
        **options,
    )


def _stretched(node: Node, factor: jax.Array) -> Node:
    """The node with `factor` times the change that it has made in this round."""
    return node.with_params(trees.add(node.start.params, node.delta, factor))


def _graph(
    graph: GraphName | peers.Graph | None, edges: EdgeList | None, directed: bool, degree: int | None, seed: int | None
) -> peers.Graph:
    """The graph of `gossip`'s settings. One that it would not use is refused."""
    if edges is not None and graph is not None:
        raise fj.UsageError(f"graph must be left out beside edges, which are a graph already; got {graph!r:.60}.")
    graph = "ring" if graph is None and edges is None else graph
    if graph != "erdos_renyi" and (degree, seed) != (None, None):
        raise fj.UsageError(
            f"{'graph_seed' if degree is None else 'degree'} is only for graph='erdos_renyi'. Leave it out."
        )
    if edges is not None:
        return peers.from_edges(read_edges(edges) if isinstance(edges, str | Path) else edges, directed=directed)
    if not isinstance(graph, peers.Graph):
        checks.choice("graph", graph, get_args(GraphName))
    if graph == "erdos_renyi":
        checks.count("graph_seed", seed := seed or 0, at_least=0)
        return peers.erdos_renyi(degree, directed=directed, seed=seed)
    if graph in ("ring", "torus"):
        return (peers.ring if graph == "ring" else peers.torus)(directed=directed)
    if directed:
        raise fj.UsageError(f"directed must be left out: {graph!r:.60} has no such setting.")
    return graph if isinstance(graph, peers.Graph) else getattr(peers, str(graph))()
