"""Play one step of a protocol on the table of all nodes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import Model, State
from fedjax_lib.core.base.types import Batch, Key, PyTree
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.placement.map_clients import Results, map_clients, store
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.errors import UsageError
from fedjax_lib.peers.links import Availability, Links
from fedjax_lib.peers.nodes import Exchange, Mail, Node, Step
from fedjax_lib.peers.wiring import DegreeBlock

MODEL = "model"
START = "start"
INITIAL = "initial"
_ASKING, _SENDING, _HANDLING = range(3)
_MESSAGES_A_CLIENT = 4  # About as many models as a client holds while it trains, which the chunk width allows for.


class StepResult(NamedTuple):
    """What a step leaves.

    Attributes:
        table: The nodes' next rows.
        handled: How many nodes took the step.
        rejected: How many of those kept their old row, because the new one was not finite.
        load: For each node, the messages that it sent and received.
        bytes_each: The size of a message.
    """

    table: dict[str, PyTree]
    handled: jax.Array
    rejected: jax.Array
    load: jax.Array | int = 0
    bytes_each: int = 0


def play_step(
    step: Step, state: State, cohort: Cohort, availability: Availability, links: list[Links], key: Key
) -> StepResult:
    """Have every live node take `step`. The table in `state` has each node's model, its start and its memory."""
    live = availability.live
    ids = jnp.arange(len(live), dtype=jnp.int32)

    def keys_for(purpose: int) -> Key:
        return jax.vmap(lambda node: derive(key, Purpose.CLIENTS, purpose, node))(ids)

    def of_everyone(function: Callable[[Node], PyTree], purpose: int) -> PyTree:
        def of(row: dict[str, PyTree], node: jax.Array, key: Key) -> PyTree:
            return function(_node(row, node, key, state, cohort.data.replace(preprocess=_unreadable), cohort.work))

        return jax.vmap(of)(state.clients, ids, keys_for(purpose))

    if not isinstance(step, Exchange):
        alone = availability.open([DegreeBlock(ids, ids[:, None])], "uniform")
        return _handle(lambda node, *_: step(node), None, alone, live, keys_for(_HANDLING), state, cohort)

    if step.ask is not None:
        asked = _as_ids(of_everyone(step.ask, _ASKING))
        links = availability.open([DegreeBlock(ids, asked)], "uniform")
        live = live & (asked >= 0).any(axis=1)
    outbox = of_everyone(step.send, _SENDING)

    def receive(node: Node, own: Links, outbox: PyTree) -> Node:
        senders = jnp.where(own.arrived, own.senders, node.id)
        messages = jax.vmap(step.message, (0, None))(trees.take(outbox, senders), node.id)
        sent = step.message(trees.take(outbox, node.id), node.id)
        return step.receive(node, Mail(messages, senders, own.arrived, own.weights, sent, own.own_weight))

    load = jnp.zeros_like(ids)
    for block in links:
        load = load.at[block.senders].add(block.arrived, mode="drop")
        load = load.at[block.nodes].add(block.arrived.sum(axis=1, dtype=load.dtype))
    bytes_each = trees.size_in_bytes(jax.eval_shape(lambda: step.message(trees.take(outbox, 0), ids[0])))
    result = _handle(receive, outbox, links, live, keys_for(_HANDLING), state, cohort)
    return result._replace(load=load, bytes_each=bytes_each)


def _handle(
    handler: Callable[[Node, Links, PyTree], Node],
    outbox: PyTree,
    links: list[Links],
    active: jax.Array,
    keys: Key,
    state: State,
    cohort: Cohort,
) -> StepResult:
    """Run `handler` for the `active` nodes, block by block, and write back the leaves that it changed."""

    def visit(member: tuple[Links, Key], state: State, data: FederatedData, chunked: bool) -> Results:
        own, key = member
        row = trees.take(state.clients, data.slot(own.nodes))
        node = _node(row, own.nodes, key, state, data, cohort.work, chunked)
        changes = _changes(row, handler(node, own, state.server["outbox"]))
        return Results(stacked=~trees.all_finite(changes), kept=changes)

    columns, structure = jax.tree.flatten(state.clients)
    data = cohort.data
    shared = state.with_server(outbox=outbox)
    rejected = jnp.zeros((), jnp.int32)
    for block in links:
        width = max(1, (cohort.execution.chunk_width or 1) // -(-block.senders.shape[1] // _MESSAGES_A_CLIENT))
        execution = dataclasses.replace(cohort.execution, chunk_width=width)
        takes_part = active[block.nodes]
        members = (block, keys[block.nodes])
        costs = takes_part.astype(jnp.int32)
        _, failed, kept = map_clients(visit, members, costs, data.homes(block.nodes), shared, data, execution)
        changed = {index: columns[index] for index in kept[1]}
        changed = store(changed, kept, jnp.where(takes_part & ~failed, block.nodes, NOBODY), data, execution)
        columns = [changed.get(*each) for each in enumerate(columns)]
        rejected = rejected + failed.sum()
    return StepResult(jax.tree.unflatten(structure, columns), active.sum(), rejected)


def _node(
    row: dict[str, PyTree],
    node: jax.Array,
    key: Key,
    state: State,
    data: FederatedData,
    work: Work,
    chunked: bool = True,
) -> Node:
    memory = {name: entry for name, entry in row.items() if name not in (MODEL, START)}
    steps = work.total_steps(data.train, data.train.size_of(node))
    client = Client(node, key, state.round, memory, data, work, steps, chunked)
    return Node(row[MODEL], dict(memory), row[START], state.server[INITIAL], client)


def _changes(row: dict[str, PyTree], node: Node) -> dict[int, jax.Array]:
    """The leaves in which `node` differs from its `row`, by their index there."""
    if not isinstance(node, Node):
        raise UsageError(f"A step must return the node, as node.replace(model=...) does; got {type(node).__name__}.")
    after = {**node.memory, MODEL: Model.of(node.model), START: row[START]}
    old, new = (
        {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(each)}
        for each in (row, after)
    )
    if differing := sorted(name for name in old | new if old.get(name) != new.get(name)):
        name = differing[0]
        raise UsageError(
            f"A step must keep a node's shapes, and {name} went from {old.get(name, 'nothing')} to "
            f"{new.get(name, 'nothing')}. Declare what nodes keep in the protocol's memory."
        )
    pairs = enumerate(zip(jax.tree.leaves(after), jax.tree.leaves(row), strict=True))
    return {index: trees.cast_like(leaf, before) for index, (leaf, before) in pairs if leaf is not before}


def _as_ids(asked: object) -> jax.Array:
    if not isinstance(asked, jax.Array) or asked.ndim != 2 or not jnp.issubdtype(asked.dtype, jnp.integer):
        raise UsageError("ask must return a flat array of clients' ids, with -1 in empty places.")
    return asked.astype(jnp.int32)


def _unreadable(batch: Batch) -> NoReturn:
    raise UsageError("send and ask cannot read a node's examples. Do that in a step before, and keep the result.")
