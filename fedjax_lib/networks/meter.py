"""The meter that prices any method's rounds in seconds and joules."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, Record, Scalar
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.core.round.algorithm import Algorithm, Method
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.engine import Play
from fedjax_lib.errors import UsageError


class Cost(NamedTuple):
    """How long something takes, and the energy that the clients spend on it."""

    seconds: Scalar
    joules: Scalar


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
        link: If it also loses uploads, the transform that does so, which the method must have in its `uplink`.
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

    def priced(play: Play, round: Round, state: State) -> State:
        after = round.commit(play(round, state))
        round.record(**network.cost(load_of(round.cohort, state.round, after.metrics))._asdict())
        return after

    def with_meter(method: Method) -> Method:
        if not method.metrics.keys().isdisjoint(Cost._fields):
            raise UsageError(
                f"{algorithm.name} keeps its own clock, which already gives the metric seconds. Leave the network out."
            )
        return method.extend(metrics=Cost._fields, around=(*method.around, priced))

    return algorithm.varied(with_meter)


def planned_load(cohort: Cohort, round_index: jax.Array) -> Load:
    """The work that is planned for a round, before anything is sent."""
    cohort = cohort.replace(data=cohort.data.at(round_index))
    members = cohort.participation(round_index)
    train = cohort.data.train
    steps = members.steps.astype(float)
    nothing = jnp.zeros(cohort.size)
    examples = cohort.work.examples_in(steps, train, train.size_of(cohort.clients))
    return Load(cohort, members.keys, members.asked, members.responds, steps, examples, nothing, nothing, {})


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
