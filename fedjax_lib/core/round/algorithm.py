"""The record of pure functions that every method is."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.base.platforms import specialised
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.sampling import Sampler
from fedjax_lib.core.placement.devices import Execution
from fedjax_lib.core.placement.storage import HostTable
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

Journal = Callable[[State, str | None], str]
"""Host work after every round: `(state, previous line) -> line`. The first state has a line too, with none before."""

NOT_TRACEABLE = (TypeError, ValueError, IndexError)
"""What code raises that needs the value of a traced setting."""


class Hyperparameters(NamedTuple):
    """Real-valued settings that reach an algorithm's programs as arguments, and how to build it from other values."""

    values: PyTree
    build: Callable[[PyTree], "Algorithm"]


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """A federated method. Its functions are stored, not bound, so `jax.jit` compiles each of them once.

    Attributes:
        name: The method's name.
        task: What it learns, and what scores the models that it returns.
        init: `(key, data, params=None) -> state`. `params` starts it from given weights.
        round: `(state, cohort) -> state`.
        global_model: `(state) ->` the model that the server would publish, or None if there is none.
        local_init: `(state, client_id, key) -> local`: a client at the start of a round.
        step: `(local, batch) -> local`. The batch needs no mask, and one of only padding changes nothing.
        personal_model: `(state, client) -> model` for a `Client`, if clients have models of their own.
        sampler: The sampler that it must be run with, if there is one.
        method: The hooks that it was built from, with its `reply`, `server_update` and `solver.terms`.
        stages: The algorithms that it plays in turn, if there are several.
        remake: `varied`, for an algorithm that takes more to build than one `Method`.
    """

    name: str
    task: Task = dataclasses.field(repr=False)
    init: Callable[..., State] = dataclasses.field(repr=False)
    round: Callable[[State, Cohort], State] = dataclasses.field(repr=False)
    global_model: Callable[[State], PyTree] = dataclasses.field(repr=False)
    local_init: Callable[[State, Any, Key], Any] = dataclasses.field(repr=False)
    step: Callable[[Any, Batch], Any] = dataclasses.field(repr=False)
    personal_model: Callable[[State, Client], PyTree] | None = dataclasses.field(default=None, repr=False)
    sampler: Sampler | None = None
    method: Any = dataclasses.field(default=None, repr=False)
    stages: tuple[Any, ...] = ()
    remake: Callable[[Callable[[Any], Any]], "Algorithm"] | None = dataclasses.field(default=None, repr=False)
    # No variant inherits these, for they would build this algorithm in its place.
    _hyperparameters: Hyperparameters | None = dataclasses.field(default=None, init=False, repr=False)

    def varied(self, change: Callable[[Any], Any]) -> "Algorithm":
        """This algorithm, built again with `change(method)` in place of its `Method`, or of each architecture's."""
        return self.remake(change) if self.remake else change(self.method).build(self.name)

    def at(self, state: State) -> "Algorithm":
        """The algorithm of the stage that `state` is in."""
        return self.stages[state.stage].algorithm if self.stages else self

    @property
    def last_stage(self) -> "Algorithm":
        """The algorithm that it ends with."""
        return self.stages[-1].algorithm if self.stages else self

    def report(self, state: State, data: FederatedData) -> dict[str, float]:
        """Figures that the host computes from a state, such as epsilon, or how well clusters are recovered."""
        method = self.at(state).method
        return {} if method is None else {name: float(value) for name, value in method.figures(state, data).items()}

    def journals(self, state: State) -> Mapping[str, Journal]:
        """The files that a run keeps from this state on, by name."""
        method = self.at(state).method
        return {} if method is None else method.journals

    @property
    def uplink(self) -> tuple[Any, ...]:
        """The stages that its replies pass."""
        return () if self.method is None else self.method.channel.uplink

    @property
    def is_private(self) -> bool:
        """Whether a stage of the uplink gives differential privacy."""
        return any(stage.audit for stage in self.uplink)

    def check_horizon(self, played: Any, rounds: int) -> None:
        """Refuse to play more rounds than a stage of the uplink has planned for."""
        for stage in self.uplink:
            if stage.horizon and not checks.is_traced(played) and (total := int(played) + rounds) > stage.horizon:
                raise UsageError(
                    f"{stage.name} has a budget for {stage.horizon} rounds, and {total} would overspend it. "
                    f"Start a new run with a horizon of at least {total}."
                )

    @cached_property
    def client_model(self) -> Callable[[State, Any, FederatedData, Key], PyTree]:
        """`(state, client_id, data, key) ->` the model that the client predicts with, after any adaptation."""

        def client_model(state: State, client: Any, data: FederatedData, key: Key) -> PyTree:
            current, known = self.at(state), client_of(state, client, key, data)
            key = derive(known.key, Purpose.EVALUATION, state.round)  # As in `evaluate`, so both adapt alike.
            known = known.replace(key=derive(key, Purpose.CLIENTS, known.id))
            own = current.personal_model
            return specialised(own)(state, known) if own else current.global_model(state)

        return client_model

    def program(
        self,
        function: Callable[..., Any],
        *settings: Hashable,
        execution: Execution | None = None,
        donate: bool = False,
    ) -> Program:
        """`function(self, *settings, ...)`, compiled. It is kept here, and so is freed with the algorithm."""
        execution = execution or Execution()
        if (signature := (function, settings, execution, donate)) not in self._programs:
            values, build = self._hyperparameters or Hyperparameters(None, lambda _: self)

            def call(values: PyTree, *arguments: Any) -> Any:
                if jax.tree.leaves(values):
                    with contextlib.suppress(*NOT_TRACEABLE):  # A true fault shows again below.
                        return function(build(values), *settings, *arguments)
                return function(self, *settings, *arguments)

            call.__name__ = function.__name__  # For profiles and logs.
            self._programs[signature] = Program(
                call,
                execution.mesh,
                deterministic=execution.deterministic,
                leading=(values,),
                donate_argnums=(1,) * donate,
            )
        return self._programs[signature]

    def taking(self, hyperparameters: Hyperparameters) -> "Algorithm":
        """This algorithm, with programs that are the same for any values of `hyperparameters`, and so are cached."""

        def with_own(index: int, stage: Any) -> Any:
            own = hyperparameters._replace(build=lambda values: hyperparameters.build(values).stages[index].algorithm)
            return dataclasses.replace(stage, algorithm=stage.algorithm.taking(own))

        copy = dataclasses.replace(self, stages=tuple(itertools.starmap(with_own, enumerate(self.stages))))
        object.__setattr__(copy, "_hyperparameters", hyperparameters)
        return copy

    @cached_property
    def _programs(self) -> dict[Any, Any]:
        return {}


def client_of(state: State, client: Any, key: Key, data: FederatedData | None = None) -> Client:
    """The `Client` of an id, outside a round."""
    table, on_host = state.clients, isinstance(state.clients, HostTable)
    known = data.num_clients if data else min(map(len, [] if on_host else jax.tree.leaves(table)), default=NOBODY)
    if not checks.is_traced(client) and not 0 <= client < known:
        raise UsageError(f"client must be an id from 0 to {known - 1}; got {client}.")
    memory = trees.take(table.read([client]), 0) if on_host else trees.take(table, client)
    return Client(jnp.asarray(client, jnp.int32), as_key(key), state.round, memory, data)
