"""An algorithm without a server, from the steps that each node takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree, Rate, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.sampling import everyone
from fedjax_lib.core.placement.devices import SHARDED, Execution, replicate
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import averaging
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.hooks import Setup
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local, LocalOptions, local_options
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError
from fedjax_lib.peers.delivery import INITIAL, MODEL, START, StepResult, play_step
from fedjax_lib.peers.graphs import Graph
from fedjax_lib.peers.links import Availability, Weights, check_weights, shuffled
from fedjax_lib.peers.nodes import Exchange, Step
from fedjax_lib.peers.wiring import wire

NodeInitialisers = Mapping[str, Callable[[Setup, jax.Array], PyTree]]
_GRAPH = "graph"


def protocol(
    name: str,
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    steps: Sequence[Step],
    graph: Graph | None = None,
    weights: Weights = "metropolis",
    link_failures: Scalar = 0.0,
    memory: NodeInitialisers | None = None,
    global_model: bool = True,
    report: Callable[[State, FederatedData], dict[str, float]] | None = None,
    **options: Unpack[LocalOptions],
) -> Algorithm:
    """In every round, each node trains its own model, and then all take `steps` together.

    A node that drops out, or whose training is not finite, is down for the round: it stays as it was, and its links
    carry nothing. `state.clients["model"]` has the nodes' models and `state.params` their mean, with which empty and
    held-out clients predict. Every message counts once, in `bytes_up`. Further metrics are `busiest_node_bytes`, the
    most that one node sent and received, and `consensus_distance`, the mean of `||x_i - mean x||^2`.

    Args:
        name: The algorithm's name.
        task: What is learned.
        learning_rate: The nodes' step size: a number, or a schedule over rounds.
        steps: Each is an `Exchange`, or a function `(node) -> node` for work without messages.
        graph: Who hears whom. It is needed unless every exchange has `ask`.
        weights: The rule for the graph's mixing weights; see `mixing_matrix`.
        link_failures: The chance that a link is down for a round, both ways at once unless the graph is directed.
        memory: For each entry of a node's memory, `(setup, node_id) ->` its first value.
        global_model: Whether the mean model is scored as the global one.
        report: `(state, data) ->` figures that the host computes.
        options: See `local_solver`.
    """
    _check(steps, graph, weights, memory := memory or {})
    checks.number("link_failures", link_failures, at_least=0, at_most=1)
    if others := sorted(options.keys() - local_options(options).keys()):
        raise UsageError(f"{others[0]} must be left out: {name} has no server, and takes only local settings.")
    base = averaging(task, learning_rate, weighting="uniform", **options)
    failures = None if checks.is_exactly(link_failures, 0) else link_failures

    def prepare(state: State, data: FederatedData, key: Key) -> State:
        if data.storage == "host":
            raise UsageError(f"{name} needs all nodes in every round, so the data cannot stay on the host.")
        blocks = jax.tree.map(jnp.asarray, wire(graph, data)) if graph else None
        blocks = replicate(blocks, Execution(data.mesh))
        setup = Setup(derive(key, Purpose.METHOD), data, state.params, state.model_state)
        clients = state.clients | _first_memory(memory, setup)
        return state.with_server(**{_GRAPH: blocks}).replace(clients=clients)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return Reply(metrics={"train_loss": local.mean_loss}), {**local.memory, MODEL: local.model}

    def play(round: Round, state: State) -> State:
        before = round.memory
        inbox = round.exchange(state)
        trained = round.commit(state)  # Nodes hear each other only once their training is known to count.
        key = round.key
        rows = len(jax.tree.leaves(before)[0])
        live = jnp.zeros(rows, bool).at[inbox.repliers].max(trained.metrics["applied"], mode="drop")
        availability = Availability(live, key, failures, bool(graph and graph.directed))
        links = []
        if graph:
            blocks = state.server[_GRAPH]
            blocks = shuffled(blocks, derive(key, Purpose.SAMPLING), rows) if graph.shuffled else blocks
            links = availability.open(blocks, weights)
        table = {**trained.clients, START: before[MODEL]}
        results = []
        for index, step in enumerate(steps):
            now = state.replace(clients=table)
            results.append(play_step(step, now, round.cohort, availability, links, derive(key, Purpose.STEPS, index)))
            table = results[-1].table
        trained = trained.replace(clients={entry: table[entry] for entry in before})
        return _with_mean(_counted(round, trained, steps, results), round.cohort.data)

    def personal_model(state: State, client: Client) -> PyTree:
        is_node = (client.id < client.data.participants) & (trees.take(client.data.train.sizes, client.id) > 0)
        return task.join(trees.select(is_node, client.memory[MODEL], state.model))

    algorithm = base.extend(
        server_state={INITIAL: lambda setup: jax.tree.map(jnp.copy, setup.model)},
        client_state={MODEL: lambda setup: setup.model},
        metrics=(
            "consensus_distance",
            "busiest_node_bytes",
            *(f"bytes_{step.link}" for step in steps if isinstance(step, Exchange)),
        ),
        send=lambda state, client: {},
        local_init=lambda message, client: base.local_init({**message, **client.memory[MODEL]}, client),
        reply=reply,
        server_update=lambda state, inbox: state,
        play=play,
        prepare=prepare,
        global_model=base.global_model if global_model else lambda state: None,
        personal_model=personal_model,
        sampler=everyone(),
        report=report,
    ).build(name)
    if algorithm.method.uploads != base.uploads:
        raise UsageError(f"terms holds one that needs a server, and {name} has none. Leave it out.")
    return algorithm


def _check(steps: Sequence[Step], graph: Graph | None, weights: Weights, memory: NodeInitialisers) -> None:
    if not isinstance(steps, list | tuple) or not all(isinstance(each, Exchange) or callable(each) for each in steps):
        raise UsageError(f"steps must be a list of exchanges and of functions of a node; got {steps!r:.60}.")
    if graph is not None:
        check_weights(weights, graph)
    elif any(isinstance(step, Exchange) and step.ask is None for step in steps):
        raise UsageError("graph is needed, such as peers.ring(), unless every exchange says whom to ask.")
    for name, make in memory.items():
        if name in (MODEL, START):
            raise UsageError(f"memory has the entry {name!r}, a name that is taken. Rename it.")
        if not callable(make):
            raise UsageError(f"memory must hold functions (setup, node_id) -> value; {name!r} is {make!r:.60}.")


def _first_memory(memory: NodeInitialisers, setup: Setup) -> dict[str, PyTree]:
    data = setup.data
    ids = np.arange(len(data.resident) if data.mesh else data.num_clients, dtype=np.int32)

    @partial(jax.jit, out_shardings=NamedSharding(data.mesh, SHARDED) if data.mesh else None)
    def table() -> dict[str, PyTree]:
        rows = jax.vmap(lambda node: {name: make(setup, node) for name, make in memory.items()})(ids)
        return trees.cast_like(rows, rows)  # A weak type would change in the first round.

    return table() if memory else {}


def _counted(round: Round, state: State, steps: Sequence[Step], results: list[StepResult]) -> State:
    """`state` after the steps' traffic and failures have been counted."""
    diverged = state.metrics["diverged"]
    for step, result in zip(steps, results, strict=True):
        round.record(rejected=result.rejected)
        diverged |= (result.rejected > 0) & (result.rejected == result.handled)
        if isinstance(step, Exchange):
            round.over(step.link).transmit("up", result.bytes_each, jnp.sum(result.load) // 2)
    round.record(busiest_node_bytes=jnp.max(sum(each.load * float(each.bytes_each) for each in results)))
    return state.with_metrics(diverged=diverged)


def _with_mean(state: State, data: FederatedData) -> State:
    """`state` with the mean of the nodes' models, and how far they are from it."""
    models = state.clients[MODEL]
    sizes = data.train.sizes[: data.participants]
    rows = len(jax.tree.leaves(models)[0])
    shares = jnp.pad(sizes > 0, (0, rows - len(sizes))) / data.population
    mean = jax.tree.map(lambda leaf: jnp.tensordot(shares, leaf, 1, precision="highest"), models)
    apart = jax.vmap(trees.subtract, (0, None))(trees.widen(models.params), mean.params)
    distance = jnp.sum(shares * jax.vmap(trees.dot)(apart, apart))
    mean = trees.select(state.metrics["applied"], trees.cast_like(mean, state.model), state.model)
    return state.with_model(mean).with_metrics(consensus_distance=distance)
