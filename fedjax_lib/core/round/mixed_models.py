"""Federations whose clients differ in architecture or precision.

Each architecture has an ordinary `Method`, and an exchange of its own with the members of the cohort that have it.
A client therefore computes only its own model, and is counted only for its own messages.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Record, static
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.placement.map_clients import store
from fedjax_lib.core.round.algorithm import Algorithm, client_of
from fedjax_lib.core.round.method import Initialisers, Method, Setup
from fedjax_lib.core.step.batches import skipping_padding
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.mixed import Models, mixed_task
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

Tasks = Task | Sequence[Task]
"""One task, or one for each architecture. A factory that takes these gains the config key `architectures`."""


class Group(NamedTuple):
    """One architecture after its exchange. Its `state` has only its own model, as if there were no other."""

    method: Method
    state: State
    inbox: Inbox

    def updated(self) -> State:
        """The state after the method's own server update, if this group has replies."""
        return trees.select(self.inbox.accepted, self.method.server_update(self.state, self.inbox), self.state)


Fusion = Callable[[Sequence[Group]], Sequence[State]]
"""The server's update, to a state for each group. They must agree in their metrics and their shared entries."""


class ArchitectureLocal(Record):
    """A client's local state, and the architecture whose `step` it belongs to."""

    local: Local
    architecture: int = static()


def as_tasks(task: Tasks) -> tuple[Task, ...]:
    tasks = tuple(task) if isinstance(task, list | tuple) else (task,)
    if not tasks or not all(isinstance(each, Task) for each in tasks):
        raise UsageError(
            f"task must be a Task, such as fj.classification(module), or a list of them; got {task!r:.60}."
        )
    return tasks  # type: ignore[return-value]


def mix(
    name: str,
    methods: Sequence[Method],
    fuse: Fusion,
    *,
    assignment: Sequence[int] = (),
    shared: Initialisers | None = None,
    prepare: Callable[[State, FederatedData], State] = lambda state, data: state,
    scored_by: Callable[[Task], Task] = lambda task: task,
) -> Algorithm:
    """The algorithm in which each client follows one of `methods`, which differ only in their tasks.

    With several, the state holds tuples with one entry an architecture, and the models are `Models`. A client's
    memory has room for every architecture's, though a round touches only its own.

    Args:
        name: The algorithm's name.
        methods: One for each architecture.
        fuse: The server's update.
        assignment: The index of each client's method. A short list repeats; by default the methods take turns.
        shared: An initialiser for each entry of `state.server` that belongs to all architectures.
        prepare: Finishes the first state on the host. Large arrays join here, since an initialiser is compiled.
        scored_by: From a method's task to the task of the models that the method returns, if they differ.
    """
    pattern, scoring = pattern_of(assignment, len(methods)), [scored_by(method.task) for method in methods]
    if len(methods) > 1:
        if stateful := [stage.name for stage in methods[0].channel.uplink if stage.has_state]:
            raise UsageError(f"uplink has {stateful[0]}, whose state is for one architecture. Leave it out.")
        mixture = Mixture(methods, pattern)
        algorithm, task = mixture.build(name, partial(mixture.play, fuse), shared), mixed_task(scoring)
    else:
        (method,), (task,) = methods, scoring
        algorithm = method.extend(
            server_state=shared, server_update=lambda state, inbox: fuse([Group(method, state, inbox)])[0]
        ).build(name)

    def init(key: Key, data: FederatedData, params: PyTree = None) -> State:
        return prepare(algorithm.init(key, data, params), data)

    def remake(change: Callable[[Method], Method]) -> Algorithm:
        changed = [change(method) for method in methods]
        return mix(name, changed, fuse, assignment=assignment, shared=shared, prepare=prepare, scored_by=scored_by)

    return dataclasses.replace(algorithm, task=task, init=init, remake=remake)


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """Several methods as one. A client follows that of its place in `pattern`."""

    methods: Sequence[Method]
    pattern: tuple[int, ...]

    def build(self, name: str, play: Callable[[State, Cohort], State], shared: Initialisers | None) -> Algorithm:
        first, task = self.methods[0], mixed_task([method.task for method in self.methods])
        whole = dataclasses.replace(
            first,
            solver=dataclasses.replace(first.solver, task=task),
            server_state={**_for_each([method.server_state for method in self.methods]), **(shared or {})},
            client_state=_for_each([method.client_state for method in self.methods]),
            play=lambda _, state, cohort: play(state, cohort),
            global_model=self.global_model,
            personal_model=self.personal_model,
        ).build(name)

        def init(key: Key, data: FederatedData, params: PyTree = None) -> State:
            return whole.init(key, data, tuple(params) if isinstance(params, list) else params)

        return dataclasses.replace(whole, init=init, local_init=self.local_init, step=self.step)

    def architecture_of(self, clients: jax.Array) -> jax.Array:
        return jnp.asarray(self.pattern, jnp.int32)[clients % len(self.pattern)]

    def view(self, state: State, index: int) -> State:
        """`state` as one architecture's method sees it."""
        server = _own(state.server, index, self.methods[index].server_state)
        clients = _own(state.clients, index, state.clients) if isinstance(state.clients, dict) else state.clients
        if self.methods[index].server_model is not None:  # One model on the server serves all architectures.
            return state.replace(server=server, clients=clients)
        model = {"params": state.params[index], "model_state": state.model_state[index]}
        return state.replace(**model, server=server, clients=clients)

    def play(self, fuse: Fusion, state: State, cohort: Cohort) -> State:
        groups = self.exchange(state, cohort)
        fused = fuse(groups)
        proposed = fused[0].replace(
            params=tuple(each.params for each in fused),
            model_state=tuple(each.model_state for each in fused),
        )
        own_entries = {name: tuple(each.server[name] for each in fused) for name in self.methods[0].server_state}
        return self.settle(state, proposed.with_server(**own_entries), groups, cohort)

    def exchange(self, state: State, cohort: Cohort) -> list[Group]:
        groups, architectures = [], self.architecture_of(cohort.clients)
        for index, method in enumerate(self.methods):
            own, members = self.view(state, index), cohort.present & (architectures == index)
            groups.append(Group(method, own, method.exchange(own, cohort.replace(present=members, quorum=1))))
        return groups

    def settle(self, state: State, proposed: State, groups: Sequence[Group], cohort: Cohort) -> State:
        settled = settle(state.replace(clients={}), proposed, _as_one([group.inbox for group in groups], cohort))

        def stored(group: Group) -> PyTree:
            writers = jnp.where(settled.metrics["applied"], group.inbox.repliers, NOBODY)
            return store(group.state.clients, group.inbox.memory, writers, cohort.data, cohort.execution)

        tables = [stored(group) for group in groups]
        return settled.replace(clients={name: tuple(table[name] for table in tables) for name in state.clients})

    def global_model(self, state: State) -> Models | None:
        each = tuple(method.global_model(self.view(state, index)) for index, method in enumerate(self.methods))
        return None if each[0] is None else Models(each)

    def personal_model(self, state: State, client: Client) -> Models:
        def model(index: int, method: Method) -> PyTree:
            own = self.view(state, index)
            if method.personal_model is None:
                return method.global_model(own)
            return method.personal_model(own, _with_own_memory(client, index))

        return Models(tuple(model(*each) for each in enumerate(self.methods)), self.architecture_of(client.id))

    def local_init(self, state: State, client: Any, key: Key) -> ArchitectureLocal:
        if checks.is_traced(client):
            raise UsageError("client decides the architecture, so it cannot be traced. Make it a static argument.")
        index = self.pattern[int(client) % len(self.pattern)]
        method, known = self.methods[index], _with_own_memory(client_of(state, client, key), index)
        return ArchitectureLocal(varying(method.local_init(method.send(self.view(state, index), known), known)), index)

    def step(self, local: ArchitectureLocal, batch: Batch) -> ArchitectureLocal:
        return local.replace(local=skipping_padding(self.methods[local.architecture].step)(local.local, batch))


def pattern_of(assignment: Sequence[int], architectures: int) -> tuple[int, ...]:
    for index in assignment:
        checks.count("assignment", index, at_least=0)
        if index >= architectures:
            raise UsageError(f"assignment must number the architectures from 0 to {architectures - 1}; got {index}.")
    return tuple(map(int, assignment)) or tuple(range(architectures))


def _for_each(initialisers: Sequence[Initialisers]) -> Initialisers:
    """For each name, the initialiser of a tuple of the architectures' entries."""

    def entries(name: str) -> Callable[[Setup], PyTree]:
        return lambda setup: tuple(
            own[name](setup.replace(params=params, model_state=model_state))
            for own, params, model_state in zip(initialisers, setup.params, setup.model_state, strict=True)
        )

    return {name: entries(name) for name in initialisers[0]}


def _own(entries: dict[str, PyTree], index: int, separate: Collection[str]) -> dict[str, PyTree]:
    return {name: entry[index] if name in separate else entry for name, entry in entries.items()}


def _with_own_memory(client: Client, index: int) -> Client:
    return client.replace(memory=_own(client.memory, index, client.memory))


def _as_one(inboxes: Sequence[Inbox], cohort: Cohort) -> Inbox:
    """The counts and metrics of exchanges with separate members of `cohort`, as if there had been one."""
    parts = [
        (each.counts, each.share, each.weights, each.examples, trees.scale(each.combined.metrics, each.examples))
        for each in inboxes
    ]
    tally, share, weights, examples, sums = jax.tree.map(lambda *leaves: sum(leaves), *parts)
    accepted = jnp.stack([each.accepted for each in inboxes]).any() & (tally["replies"] >= cohort.quorum)
    metrics = trees.scale(sums, trees.safe_divide(1, examples))
    return Inbox(Reply(metrics=metrics), share, examples, cohort, weights, None, None, accepted, tally)
