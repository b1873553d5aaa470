"""Methods that are a sequence of stages, each with its own shapes and its own compiled program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Record, static
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Stage:
    """One part of a staged method.

    Attributes:
        algorithm: What is played.
        rounds: For how long. The last stage has no end, and leaves this out.
        enter: `(previous_state, data, key) -> state`. It runs on the host and may do anything, such as
            change the model's shapes. By default the stage starts from the global model of the one before.
    """

    algorithm: Algorithm
    rounds: int | None = None
    enter: Callable[[State, FederatedData, Key], State] | None = None


class StageLocal(Record):
    """A client's local state, and the stage whose `step` it belongs to."""

    local: Any
    stage: int = static()


def staged(name: str, stages: Sequence[Stage]) -> Algorithm:
    """The algorithm that plays `stages` in turn. `simulate` moves between them; a loop of your own calls `advance`."""
    stages = tuple(stages)
    if not stages or stages[-1].rounds is not None:
        raise UsageError("The last stage runs for as long as the simulation does: give it no rounds.")
    for index, stage in enumerate(stages[:-1]):
        checks.count(f"The rounds of stage {index}", stage.rounds)
    if audited := [part.name for stage in stages for part in stage.algorithm.uplink if part.audit]:
        raise UsageError(f"{audited[0]} does not cover what {name} does on the host between its stages. Leave it out.")

    def round(state: State, cohort: Cohort) -> State:
        return stages[state.stage].algorithm.round(state, cohort)

    def global_model(state: State) -> PyTree:
        return stages[state.stage].algorithm.global_model(state)

    def local_init(state: State, client: Any, key: Key) -> StageLocal:
        return StageLocal(stages[state.stage].algorithm.local_init(state, client, key), state.stage)

    def step(local: StageLocal, batch: Batch) -> StageLocal:
        return local.replace(local=stages[local.stage].algorithm.step(local.local, batch))

    first = stages[0].algorithm
    return Algorithm(name, first.task, first.init, round, global_model, local_init, step, stages=stages)


def rounds_left_in_stage(algorithm: Algorithm, state: State) -> int | None:
    """The rounds until the next stage begins; None in the last or only stage."""
    if state.stage >= len(algorithm.stages) - 1:
        return None
    if checks.is_traced(state.round):
        raise UsageError(
            f"{algorithm.name} does host work between its stages, so it cannot be simulated inside jax.jit "
            "or on a batch of states. Call simulate directly: it compiles each stage."
        )
    return max(0, sum(stage.rounds for stage in algorithm.stages[: state.stage + 1]) - int(state.round))


def advance(algorithm: Algorithm, state: State, data: FederatedData, key: Key) -> State:
    """`state` in the stage that its next round belongs to."""
    return enter_next_stage(algorithm, state, data, key) if rounds_left_in_stage(algorithm, state) == 0 else state


def enter_next_stage(algorithm: Algorithm, state: State, data: FederatedData, key: Key) -> State:
    stage = algorithm.stages[state.stage + 1]
    key = derive(as_key(key), Purpose.STAGES, state.stage + 1)
    if stage.enter is not None:
        entered = stage.enter(state, data, key)
    else:
        entered = stage.algorithm.init(key, data, params=algorithm.global_model(state))
    return entered.replace(round=state.round, stage=state.stage + 1)
