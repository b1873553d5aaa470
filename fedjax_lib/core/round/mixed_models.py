"""Federations whose clients differ in architecture or precision.

Each architecture has an ordinary method, and an exchange of its own with the members of the cohort that have it.
A client therefore computes only its own model, and is counted only for its own messages. The state holds tuples with
one entry an architecture. A client's memory has room for every architecture's, though a round touches only its own.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.round.hooks import Hooks, Setup
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.tasks.mixed import Models, mixed_task
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

Tasks = Task | Sequence[Task]
"""One task, or one for each architecture. A factory that takes these gains the config key `architectures`."""
AnyMethod = TypeVar("AnyMethod", bound=Hooks)


def as_tasks(task: Tasks) -> tuple[Task, ...]:
    tasks = tuple(task) if isinstance(task, list | tuple) else (task,)
    if not tasks or not all(isinstance(each, Task) for each in tasks):
        raise UsageError(
            f"task must be a Task, such as fj.classification(module), or a list of them; got {task!r:.60}."
        )
    return tuple(each for each in tasks if isinstance(each, Task))


class Group(NamedTuple):
    """One architecture after its exchange. Its `state` has only its own model, as if there were no other."""

    method: Hooks
    state: State
    inbox: Inbox

    def updated(self) -> State:
        """The state after the method's own server update, if this group has replies."""
        return trees.select(self.inbox.accepted, self.method.server_update(self.state, self.inbox), self.state)


@dataclasses.dataclass(frozen=True, eq=False)
class Architectures:
    """Several methods that differ only in their tasks. A client follows that of its place in `assignment`."""

    methods: Sequence[Hooks]
    assignment: tuple[int, ...]

    def as_one(self, first: AnyMethod) -> AnyMethod:
        """The `first` of the methods, with the task, the state and the models of them all."""
        scoring = mixed_task([method.scoring_task for method in self.methods])
        return dataclasses.replace(
            first,
            solver=dataclasses.replace(first.solver, task=mixed_task([method.task for method in self.methods])),
            scored_by=lambda _: scoring,
            channel=first.channel.having(Trait.HAS_ARCHITECTURES),
            server_state={
                name: make if name in first.shared else _for_each([each.server_state[name] for each in self.methods])
                for name, make in first.server_state.items()
            },
            client_state={
                name: _for_each([each.client_state[name] for each in self.methods]) for name in first.client_state
            },
            global_model=self._global_model,
            personal_model=self._client_model,
            adapt=None,
        )

    def of(self, clients: jax.Array) -> jax.Array:
        return jnp.asarray(self.assignment, jnp.int32)[clients % len(self.assignment)]

    def view(self, state: State, index: int) -> State:
        """`state` as one architecture's method sees it."""
        server = _own(state.server, index, self._separate_entries)
        clients = _own(state.clients, index, state.clients) if isinstance(state.clients, dict) else state.clients
        state = state.replace(server=server, clients=clients)
        if self.methods[index].server_model is not None:  # One model on the server serves all architectures.
            return state
        return state.replace(params=state.params[index], model_state=state.model_state[index])

    def joined(self, views: Sequence[State]) -> State:
        """The inverse of `view`. The views must agree in their metrics and in what is shared."""
        state = views[0].with_server(**{name: tuple(v.server[name] for v in views) for name in self._separate_entries})
        if self.methods[0].server_model is not None:
            return state
        return state.replace(params=tuple(v.params for v in views), model_state=tuple(v.model_state for v in views))

    def client_view(self, client: Client, index: int) -> Client:
        return client.replace(memory=_own(client.memory, index, client.memory))

    @property
    def _separate_entries(self) -> list[str]:
        return [name for name in self.methods[0].server_state if name not in self.methods[0].shared]

    def _global_model(self, state: State) -> Models | None:
        each = tuple(method.global_model(self.view(state, index)) for index, method in enumerate(self.methods))
        return None if each[0] is None else Models(each)

    def _client_model(self, state: State, client: Client) -> Models:
        chosen = self.of(client.id)

        def model(index: int, method: Hooks) -> PyTree:
            own = self.client_view(client, index)
            model = method.unadapted_model(self.view(state, index), own)
            return when(chosen == index, partial(_adapted, method.adapt, own), model) if method.adapt else model

        return Models(tuple(model(*each) for each in enumerate(self.methods)), chosen)


def checked_assignment(assignment: Sequence[int], architectures: int) -> tuple[int, ...]:
    for index in assignment:
        checks.count("assignment", index, at_least=0)
        if index >= architectures:
            raise UsageError(f"assignment must number the architectures from 0 to {architectures - 1}; got {index}.")
    return tuple(map(int, assignment)) or tuple(range(architectures))


def _adapted(adapt: Callable[[PyTree, Client], PyTree], client: Client, model: PyTree) -> PyTree:
    return trees.cast_like(adapt(model, client), model)


def _for_each(initialisers: Sequence[Callable[[Setup], PyTree]]) -> Callable[[Setup], PyTree]:
    """The initialiser of a tuple of the architectures' entries."""
    return lambda setup: tuple(
        make(setup.replace(params=params, model_state=model_state))
        for make, params, model_state in zip(initialisers, setup.params, setup.model_state, strict=True)
    )


def _own(entries: dict[str, PyTree], index: int, separate: Collection[str]) -> dict[str, PyTree]:
    return {name: entry[index] if name in separate else entry for name, entry in entries.items()}
