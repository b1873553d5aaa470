"""A method as a set of hooks, and the algorithm that they make."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.base.platforms import specialised
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Record
from fedjax_lib.core.data import FederatedData, require_federation
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Channel, Reply
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.sampling import Sampler
from fedjax_lib.core.exchange.server_side import exchange, initial_metrics, settle
from fedjax_lib.core.exchange.uplink import UPLINK
from fedjax_lib.core.placement.chunk_width import with_width
from fedjax_lib.core.placement.devices import EVERYWHERE, without_host_rows
from fedjax_lib.core.placement.memory import require_room_to_start
from fedjax_lib.core.placement.storage import make_table
from fedjax_lib.core.round.algorithm import Algorithm, Journal, client_of
from fedjax_lib.core.step.batches import skipping_padding
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.solver import Local, LossTerm, Objective, Solver
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError


class Setup(Record):
    """What the first state is made from: a key, the data, and the task's initial model."""

    key: Key
    data: FederatedData
    params: PyTree
    model_state: PyTree

    @property
    def model(self) -> dict[str, PyTree]:
        return {"params": self.params, "model_state": self.model_state}

    @property
    def round(self) -> jax.Array:
        return jnp.zeros((), jnp.int32)


Initialisers = Mapping[str, Callable[[Setup], PyTree]]


def zero_params(setup: Setup) -> PyTree:
    """The initialiser of a vector that is shaped like the parameters."""
    return trees.zeros_like(setup.params)


@dataclasses.dataclass(frozen=True, eq=False)
class StatefulTerm:
    """A loss term that reads something which clients must keep, or the server must send.

    Attributes:
        loss: The term itself.
        attach: `(method) -> method`, which adds that state and its upkeep to whichever method has the term.
    """

    loss: LossTerm
    attach: Callable[["Method"], "Method"]

    def __call__(self, objective: Objective) -> jax.Array:
        return self.loss(objective)


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """The hooks of a round, in the order in which they run. Each is pure and written for one client.

    Start from `averaging`, which is FedAvg, `extend` it with what differs, and `build` the algorithm.

    Attributes:
        solver: The clients' solver, with the task and the loss terms.
        send: `(state, client) -> message`.
        local_init: `(message, client) -> local`.
        step: `(local, batch) -> local`.
        reply: `(local, client) -> (reply, memory)`.
        server_update: `(state, inbox) -> state`. The engine discards it if the round does not count.
        global_model: `(state) -> model`, or None.
        personal_model: `(state, client) -> model`, if clients have models of their own.
        channel: How replies are weighted, altered and combined.
        uploads: The roles of a reply, so that an unsound combination is refused when it is built.
        server_state: An initialiser for each entry of `state.server`.
        client_state: An initialiser for each entry of a client's memory.
        metrics: The names of the numbers that its replies or its server report.
        server_model: `(setup) -> (params, model_state)`, where the server trains something else than the task.
        train: `(local, client) -> local`, in place of folding `step` over the round's batches.
        play: `(method, state, cohort) -> state`, in place of one exchange and one server update.
        sampler: The sampler that it must be run with.
        report: `(state, data) ->` figures that the host computes, such as how well clusters are recovered.
        journals: Files that a run keeps, by name, each with its `Journal`.
    """

    solver: Solver
    send: Callable[[State, Client], dict[str, PyTree]]
    local_init: Callable[[dict[str, PyTree], Client], Local]
    step: Callable[[Local, Batch], Local]
    reply: Callable[[Local, Client], tuple[Reply, Memory]]
    server_update: Callable[[State, Inbox], State]
    global_model: Callable[[State], PyTree]
    personal_model: Callable[[State, Client], PyTree] | None = None
    channel: Channel = dataclasses.field(default_factory=Channel)
    uploads: frozenset[Role] = frozenset({Role.DELTA})
    server_state: Initialisers = dataclasses.field(default_factory=dict)
    client_state: Initialisers = dataclasses.field(default_factory=dict)
    metrics: tuple[str, ...] = ("train_loss",)
    server_model: Callable[[Setup], tuple[PyTree, PyTree]] | None = None
    train: Callable[[Local, Client], Local] | None = None
    play: Callable[["Method", State, Cohort], State] | None = None
    sampler: Sampler | None = None
    report: Callable[[State, FederatedData], dict[str, float]] | None = None
    journals: Mapping[str, Journal] = dataclasses.field(default_factory=dict)

    @property
    def task(self) -> Task:
        return self.solver.task

    def extend(
        self,
        *,
        server_state: Initialisers | None = None,
        client_state: Initialisers | None = None,
        broadcast: tuple[str, ...] = (),
        uploads: tuple[Role, ...] = (),
        metrics: tuple[str, ...] = (),
        **hooks: Any,
    ) -> "Method":
        """A variant with more state, uploads and metrics, and with some hooks replaced.

        `broadcast` names entries of `state.server` that join the message to clients.
        """
        send = hooks.pop("send", self.send)
        return dataclasses.replace(
            self,
            send=lambda state, client: {**send(state, client), **{name: state.server[name] for name in broadcast}},
            server_state={**self.server_state, **(server_state or {})},
            client_state={**self.client_state, **(client_state or {})},
            uploads=self.uploads | set(uploads),
            metrics=self.metrics + metrics,
            **hooks,
        )

    def respond(self, message: dict[str, PyTree], client: Client) -> tuple[Reply, Memory]:
        """A client's whole part in a round."""
        local = self.local_init(message, client)
        local = self.train(local, client) if self.train else client.train(self.step, local)
        return self.reply(local, client)

    def exchange(self, state: State, cohort: Cohort) -> Inbox:
        """Have the cohort train, and gather its replies."""
        return exchange(state, cohort, self.send, self.respond, self.channel)

    def play_once(self, state: State, cohort: Cohort) -> State:
        """The usual round: one exchange and one server update."""
        inbox = self.exchange(state, cohort)
        for stage in self.channel.uplink:
            if stage.audit is not None:
                stage.audit(self, state, inbox)
        return settle(state, self.server_update(state, inbox), inbox)

    def build(self, name: str) -> Algorithm:
        """The algorithm of these hooks."""
        # Terms attach last, around the finished hooks, so a method need not know of them.
        terms = self.solver.terms
        plain = tuple(term.loss if isinstance(term, StatefulTerm) else term for term in terms)
        method = dataclasses.replace(self, solver=dataclasses.replace(self.solver, terms=plain))
        for term in terms:
            method = term.attach(method) if isinstance(term, StatefulTerm) else method
        return method._insisting_on_uplink()._algorithm(name)

    def _insisting_on_uplink(self) -> "Method":
        """With a server that refuses replies which went around a stage, as those of a user's own loop would."""

        def server_update(state: State, inbox: Inbox) -> State:
            if skipped := [stage.name for stage in self.channel.uplink if stage.name not in inbox.passed]:
                raise UsageError(
                    f"These replies did not go through {skipped[0]}, which this method's uplink holds. Play the round "
                    "with algorithm.round(state, fj.make_cohort(...)), or get the inbox from method.exchange."
                )
            return self.server_update(state, inbox)

        return dataclasses.replace(self, server_update=server_update) if self.channel.uplink else self

    def _algorithm(self, name: str) -> Algorithm:
        self.channel.check_covers(self.uploads)
        for stage in self.channel.uplink:
            if stage.check is not None:
                stage.check(self)
        first_state, guarded_step = Program(self._first_state, once=True), specialised(skipping_padding(self.step))

        def init(key: Key, data: FederatedData, params: PyTree = None) -> State:
            require_federation(data)
            if self.task.check is not None:
                self.task.check(self.task, data)
            if data.about.undeclared and any(stage.audit for stage in self.channel.uplink):
                raise UsageError(str(data.about.undeclared))
            arguments = as_key(key), without_host_rows(data), jax.tree.map(jnp.array, params)
            require_room_to_start(first_state, arguments, data.mesh)
            state = first_state(*arguments)
            return state.replace(clients=make_table(state.clients, data))

        def round(state: State, cohort: Cohort) -> State:
            if self.sampler is not None and cohort.drawn_by != self.sampler.name:
                raise UsageError(
                    f"{name} holds only for cohorts drawn by {self.sampler.name!r}; this one was drawn by "
                    f"{cohort.drawn_by!r}. Use simulate, or cohort.redraw(algorithm.sampler, state)."
                )
            return specialised(play, cohort.execution.mesh)(state, cohort)

        def play(state: State, cohort: Cohort) -> State:
            cohort = with_width(cohort.replace(data=cohort.data.at(state.round)), self.task)
            return (self.play or Method.play_once)(self, state, cohort)

        def local_init(state: State, client: Any, key: Key) -> Local:
            known = client_of(state, client, key)
            return varying(self.local_init(self.send(state, known), known))

        def step(local: Local, batch: Batch) -> Local:
            return guarded_step(local, batch)

        return Algorithm(
            name, self.task, init, round, self.global_model, local_init, step, self.personal_model, self.sampler, self
        )

    def _first_state(self, key: Key, data: FederatedData, given: PyTree) -> State:
        """The first state, with one client's memory in place of the table."""
        params, model_state = _initial_model(self.task, derive(key, Purpose.MODEL), data.sample(), given)
        setup = Setup(derive(key, Purpose.METHOD), data, params, model_state)
        state = State(
            *(self.server_model(setup) if self.server_model else (params, model_state)),
            server={name: make(setup) for name, make in self.server_state.items()},
            clients={name: make(setup) for name, make in self.client_state.items()},
            round=setup.round,
            metrics=initial_metrics(*self.metrics, *(name for stage in self.channel.uplink for name in stage.metrics)),
        )
        state = _strongly_typed(self._with_uplink_state(_strongly_typed(state), key, data))
        return jax.lax.with_sharding_constraint(state, NamedSharding(data.mesh, EVERYWHERE)) if data.mesh else state

    def _with_uplink_state(self, state: State, key: Key, data: FederatedData) -> State:
        stages = [stage for stage in self.channel.uplink if stage.has_state]
        if not stages:
            return state

        def upload() -> Payload:
            client = Client(state.round, key, state.round, state.clients, data.as_example(), steps=state.round + 1)
            return self.respond(self.send(state, client), client)[0].payload()

        payload = trees.zeros_like(jax.eval_shape(upload))
        server = {stage.name: stage.server_state(payload, data) for stage in stages if stage.server_state}
        memory = {stage.name: stage.client_state(payload, data) for stage in stages if stage.client_state}
        state = state.with_server(**{UPLINK: server}) if server else state
        return state.replace(clients={**state.clients, UPLINK: memory}) if memory else state

    def figures(self, state: State, data: FederatedData) -> dict[str, float]:
        """What the method and its uplink's stages report."""
        figures = self.report(state, data) if self.report else {}
        for stage in self.channel.uplink:
            if stage.report is not None:
                figures |= stage.report(state.server.get(UPLINK, {}).get(stage.name), state, data)
        return figures


def _initial_model(task: Task, key: Key, sample: Batch, given: PyTree) -> tuple[PyTree, PyTree]:
    """The task's `(params, model_state)`, or the `given` parameters or whole model in their place."""
    model = _strongly_typed(task.init(key, sample))
    params, model_state = task.layout.split(model)
    if given is not None:
        if _shapes(given) == _shapes(params):
            params = _strongly_typed(given)
        elif _shapes(given) == _shapes(model):
            params, model_state = task.layout.split(_strongly_typed(given))
        else:
            raise UsageError(f"params must have the model's shapes, {_shapes(params)}; got {_shapes(given)}.")
    for path, leaf in jax.tree.leaves_with_path(params):
        if not trees.is_float(leaf):
            raise UsageError(
                f"The parameter {jax.tree_util.keystr(path)} is {leaf.dtype}, and only floats can be trained. "
                "Make it a float, or keep it in the model's state with Task(layout=PARAMS_AND_STATE)."
            )
    return trees.widen(params), model_state  # In 16 bits, most steps would be rounded away.


def _shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _strongly_typed(tree: PyTree) -> PyTree:
    """A weakly typed leaf would change type in its first update, and the round would compile again."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, arrays)
