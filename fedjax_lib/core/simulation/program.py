"""The compiled program: sampling, rounds and evaluation in one loop."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.loops import repeat, varying
from fedjax_lib.core.base.packing import Packed
from fedjax_lib.core.base.state import State
from fedjax_lib.core.evaluation.evaluate import Scoring, score
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.sampling import Sampler
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.placement.devices import place_state
from fedjax_lib.core.placement.memory import require_room_to_run
from fedjax_lib.core.placement.storage import HostTable
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.errors import UsageError

History = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is compiled in: the sampler, the most rounds that a call can play, and when and what to score.

    A `full` plan is only ever played to its capacity.
    """

    sampler: Sampler
    capacity: int
    eval_every: int | None
    scoring: Scoring
    full: bool = False


def run(
    algorithm: Algorithm, plan: Plan, state: State, cohort: Cohort, rounds: int, donate: bool
) -> tuple[State, History]:
    """Play `rounds` rounds with cohorts like `cohort`, in one call."""
    if isinstance(state.clients, HostTable):
        raise UsageError("This state keeps its clients on the host, so it needs the data from fj.on_host too.")
    program = algorithm.program(play_rounds, plan, execution=cohort.execution, donate=donate)
    # The length is an argument, so the compiler cannot treat a short run differently from a long one.
    arguments = place_state(state, cohort.data, cohort.execution), cohort, np.int32(rounds)
    require_room_to_run(program, arguments, cohort.execution.mesh)
    state, history = program(*arguments)
    return state, first_rounds(history if checks.is_traced(history) else jax.device_get(history), rounds)


def first_rounds(history: Packed, rounds: int) -> History:
    """The rows of `play_rounds` that were played, with bytes as plain numbers."""
    columns = jax.tree.map(lambda rows: rows[:rounds].copy(), history).unpacked()
    return {name: column.value() if isinstance(column, ByteCount) else column for name, column in columns.items()}


def play_rounds(
    algorithm: Algorithm, plan: Plan, state: State, cohort: Cohort, rounds: jax.Array
) -> tuple[State, Packed]:
    """`run`, for use inside a compiled program. The history has a row for each round of the plan's capacity."""

    @jax.jit
    def summary_scores(state: State) -> dict[str, jax.Array]:
        scores = score(algorithm, plan.scoring, cohort.execution, state, cohort.data, cohort.key)
        return varying({name: value for name, value in scores.items() if value.ndim == 0})

    shapes = jax.eval_shape(summary_scores, state) if plan.eval_every else {}
    unscored = varying({name: jnp.full((), jnp.nan, shape.dtype) for name, shape in shapes.items()})

    def play_round(index: jax.Array, carry: tuple[State, Packed]) -> tuple[State, Packed]:
        state, history = carry
        state = algorithm.round(state, cohort.redraw(plan.sampler, state, algorithm))
        row = {"round": state.round, **state.metrics}
        if plan.eval_every:
            row |= when(state.round % plan.eval_every == 0, lambda _: summary_scores(state), unscored)
        return state, trees.put(history, index, Packed.of(row))

    # A row is written by one kernel a dtype, and not one a metric.
    blank = Packed.of({"round": state.round, **state.metrics, **unscored})
    history = jax.tree.map(lambda leaf: jnp.zeros((plan.capacity, *leaf.shape), leaf.dtype), blank)
    return repeat(rounds, plan.capacity, play_round, (state, history), full=plan.full)


def join(histories: list[History]) -> History:
    """Several histories as one. A metric is NaN in those that lack it."""
    if len(histories) == 1:
        return histories[0]
    concatenate = jnp.concatenate if checks.is_traced(histories) else np.concatenate
    names = dict.fromkeys(name for history in histories for name in history)
    return {
        name: concatenate([history.get(name, np.full(len(history["round"]), np.nan)) for history in histories])
        for name in names
    }
