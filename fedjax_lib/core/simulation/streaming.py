"""Rounds on data that stays on the host."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.state import State
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.evaluation.evaluate import evaluate
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.sampling import Sampler
from fedjax_lib.core.placement.prefetch import Windows
from fedjax_lib.core.placement.storage import NOT_TRACEABLE, HostTable
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.simulation.program import History, Plan, join, run
from fedjax_lib.errors import UsageError

_ROUNDS_DRAWN_AT_ONCE = 64


def stream(
    algorithm: Algorithm, plan: Plan, state: State, cohort: Cohort, rounds: int, donate: bool, data: FederatedData
) -> tuple[State, History]:
    """`run` for data on the host: as many rounds at a time as have their clients in one window."""
    if checks.is_traced((state, cohort)):
        raise UsageError(NOT_TRACEABLE)
    if not isinstance(state.clients, HostTable) and jax.tree.leaves(state.clients):
        raise UsageError("This state keeps its clients on the devices. Call algorithm.init with the fj.on_host data.")
    table = state.clients.copy() if isinstance(state.clients, HostTable) and not donate else state.clients
    windows = Windows(data, ("train", "validation"), state.replace(clients=table), cohort.size, cohort.execution)
    unscored = dataclasses.replace(plan, eval_every=None, full=False)
    histories = list[History]()
    played = int(state.round)
    end = played + rounds
    every = plan.eval_every
    while played < end or not histories:
        count = min(
            end - played, 1 if plan.sampler.reads_state else rounds, every - played % every if every else rounds
        )
        for window in windows.of(_coming_cohorts(algorithm, plan.sampler, state, cohort, played, count)):
            inputs = state.replace(clients=window.memory), cohort.replace(data=window.data), window.groups
            state, history = run(algorithm, unscored, *inputs, donate)
            if checks.is_traced(state):
                raise UsageError(NOT_TRACEABLE)
            if isinstance(table, HostTable):
                table.write(window.clients, state.clients)
            state = state.replace(clients=table)
            histories.append(history)
        played += count
        if every and count and played % every == 0:
            scores = evaluate(algorithm, state, data, key=cohort.key, **dataclasses.asdict(plan.scoring))
            gap = np.full(len(histories[-1]["round"]) - 1, np.nan)
            histories[-1] |= {name: np.append(gap, value) for name, value in scores.items() if value.ndim == 0}
    return state, join(histories)


def _coming_cohorts(
    algorithm: Algorithm, sampler: Sampler, state: State, cohort: Cohort, first: int, count: int
) -> Iterator[np.ndarray]:
    """The ids that the compiled rounds are going to draw."""
    ahead = 1 if sampler.reads_state else _ROUNDS_DRAWN_AT_ONCE
    known = state.replace(clients={}) if sampler.reads_state else State(None, None, {}, {}, state.round, {})
    for start in range(first, first + count, ahead):
        indices = np.arange(start, start + ahead, dtype=np.int32)
        program = algorithm.program(_draw, sampler, execution=cohort.execution)
        drawn = jax.device_get(program(known.replace(round=None), cohort, indices))
        for clients, present in itertools.islice(zip(*drawn, strict=True), first + count - start):
            yield clients[present]


def _draw(
    algorithm: Algorithm, sampler: Sampler, state: State, cohort: Cohort, rounds: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def draw(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        drawn = cohort.redraw(sampler, state.replace(round=index), algorithm)
        return drawn.clients, drawn.present

    return jax.vmap(draw)(rounds)
