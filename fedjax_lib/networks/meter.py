"""The meter that prices any method's rounds in seconds and joules."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, Record
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.stages import Stage
from fedjax_lib.errors import UsageError


class Cost(NamedTuple):
    """How long something takes, and the energy that the clients spend on it."""

    seconds: Any
    joules: Any


class Load(Record):
    """What a round asked of its cohort. Each array has one entry a place, which is zero where nothing was done.

    A round counts only totals. Its steps are dealt as they were planned, and its bytes equally.

    Attributes:
        cohort: The cohort, with the ids in `clients`.
        keys: Each member's key for this round.
        asked: Whether it was sent the server's message.
        responds: Whether it trained and replied, which a drop-out does not.
        steps: Its steps.
        examples: The examples that those steps went through.
        bytes_down: What it received.
        bytes_up: What it sent, whether or not that arrived.
        metrics: The round's metrics, which have no axis of places.
    """

    cohort: Cohort
    keys: Key
    asked: jax.Array
    responds: jax.Array
    steps: jax.Array
    examples: jax.Array
    bytes_down: jax.Array
    bytes_up: jax.Array
    metrics: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A model of the clients' devices and connections.

    Attributes:
        name: For messages.
        cost: `(load) ->` the cost of the whole round.
        link: If it also loses uploads, the stage that does so, which the method must have in its `uplink`.
    """

    name: str
    cost: Callable[[Load], Cost]
    link: Uplink | None = None


def metered(algorithm: Algorithm, network: Network) -> Algorithm:
    """The same algorithm with the metrics "seconds" and "joules": what each round costs on `network`.

    No draw and no weight changes. The server's own work is free, and so is the host's work between stages.

    Args:
        algorithm: Any method that keeps no clock of its own, also one of several stages or architectures.
        network: A model such as `networks.mobile()`.
    """
    if not isinstance(algorithm, Algorithm):
        raise UsageError(f"algorithm must be one such as algorithms.fedavg(task); got {algorithm!r:.60}.")
    if not isinstance(network, Network):
        raise UsageError(f"network must be one such as networks.mobile(); got {network!r:.60}.")
    parts = [stage.algorithm for stage in algorithm.stages] or [algorithm]
    if network.link is not None and not any(network.link in part.uplink for part in parts):
        raise UsageError(f"{network.name} also loses uploads. Build {algorithm.name} with uplink=[network.link].")
    if any(isinstance(part.round, _Meter) or "seconds" in getattr(part.method, "metrics", ()) for part in parts):
        raise _second_clock(algorithm.name)
    if not algorithm.stages:
        return _with_meter(algorithm, network)

    def with_meter(stage: Stage) -> Stage:
        enter = stage.enter and _starting(algorithm.name, lambda left, *rest: stage.enter(_unmetered(left), *rest))  # type: ignore[misc]
        return dataclasses.replace(stage, algorithm=_with_meter(stage.algorithm, network), enter=enter)

    def round(state: State, cohort: Cohort) -> State:
        return stages[state.stage].algorithm.round(state, cohort)

    stages = tuple(map(with_meter, algorithm.stages))
    return dataclasses.replace(algorithm, init=_starting(algorithm.name, algorithm.init), round=round, stages=stages)


def planned_load(cohort: Cohort, round_index: jax.Array) -> Load:
    """The work that is planned for a round, before anything is sent."""
    cohort = cohort.replace(data=cohort.data.at(round_index))
    participation, train = cohort.participation(round_index), cohort.data.train
    steps, nothing = participation.steps.astype(float), jnp.zeros(cohort.size)
    examples = cohort.work.examples_in(steps, train, train.size_of(cohort.clients))
    return Load(
        cohort, participation.keys, participation.asked, participation.responds, steps, examples, nothing, nothing, {}
    )


def load_of(cohort: Cohort, round_index: jax.Array, metrics: dict[str, Any]) -> Load:
    """The load of a round that was played, from the counts that it ended with."""
    load = planned_load(cohort, round_index)
    done = trees.safe_divide(metrics["steps"], load.steps.sum()) if "steps" in metrics else 1
    return load.replace(
        steps=done * load.steps,
        examples=done * load.examples,
        bytes_down=load.asked * trees.safe_divide(metrics["bytes_down"].rounded, load.asked.sum()),
        bytes_up=load.responds * trees.safe_divide(metrics["bytes_up"].rounded, load.responds.sum()),
        metrics=metrics,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Meter:
    """A round that is priced after it is played. The method never sees the two metrics."""

    play: Callable[[State, Cohort], State]
    network: Network

    def __call__(self, state: State, cohort: Cohort) -> State:
        after = self.play(_unmetered(state), cohort)
        return _showing(after, self.network.cost(load_of(cohort, state.round, after.metrics)))


def _with_meter(algorithm: Algorithm, network: Network) -> Algorithm:
    def remake(change: Callable[[Any], Any]) -> Algorithm:
        return _with_meter(algorithm.varied(change), network)

    return dataclasses.replace(
        algorithm,
        init=_starting(algorithm.name, algorithm.init),
        round=_Meter(algorithm.round, network),
        remake=remake if algorithm.method or algorithm.remake else None,
    )


def _starting(name: str, start: Callable[..., State]) -> Callable[..., State]:
    def at_zero(*arguments: Any, **named: Any) -> State:
        state = start(*arguments, **named)
        if not state.metrics.keys().isdisjoint(Cost._fields):
            raise _second_clock(name)
        return _showing(state, Cost(0, 0))

    return at_zero


def _showing(state: State, cost: Cost) -> State:
    shown = {name: jnp.zeros((), float) + value for name, value in cost._asdict().items()}
    return state.replace(metrics={**state.metrics, **shown})


def _unmetered(state: State) -> State:
    return state.replace(metrics={name: value for name, value in state.metrics.items() if name not in Cost._fields})


def _second_clock(name: str) -> UsageError:
    return UsageError(f"{name} keeps its own clock, which already gives the metric seconds. Leave the network out.")
