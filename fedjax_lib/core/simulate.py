"""Many rounds as one compiled program."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_lib.core import checks, trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.cohort import Cohort, Faults, make_cohort
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.devices import Devices, replicate
from fedjax_lib.core.evaluate import score
from fedjax_lib.core.loops import repeat, varying
from fedjax_lib.core.sampling import Sampler, uniform
from fedjax_lib.core.stages import advance, rounds_left_in_stage
from fedjax_lib.core.state import State
from fedjax_lib.core.traffic import ByteCount
from fedjax_lib.core.types import Key
from fedjax_lib.errors import UsageError

History = dict[str, Any]


def simulate(
    algorithm: Algorithm,
    state: State,
    data: FederatedData,
    *,
    rounds: int,
    key: Key,
    cohort_size: int | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    sampler: Sampler | None = None,
    faults: Faults | None = None,
    quorum: int = 1,
    eval_every: int | None = None,
    eval_split: str = "test",
    devices: Devices = None,
    chunk_width: int | None = None,
    max_rounds: int | None = None,
    donate: bool = False,
) -> tuple[State, History]:
    """Play `rounds` more rounds from `state.round`. It works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        algorithm: The method.
        state: Where to start.
        data: The federation.
        rounds: How many rounds.
        key: The source of all randomness. With one key, two calls of 3 rounds give the bits of one call of 6.
        cohort_size: Clients a round. By default the sampler decides, or else everyone takes part.
        batch_size: Examples a step. None is all of a client's examples.
        epochs: Passes over a client's examples; one if neither this nor `steps` is given.
        steps: Steps for every client, whatever its size.
        sampler: Chooses the clients. By default the method's own, or else a uniform one.
        faults: Drop-outs and stragglers.
        quorum: The fewest usable replies with which a round counts.
        eval_every: Adds the summary scores of `evaluate` to the history after every so many rounds.
        eval_split: The split that is scored.
        devices: The devices that share the clients, or how many of them. By default, all.
        chunk_width: Clients that run side by side on a device. By default it suits the model and the device.
        max_rounds: Compiles for up to this many rounds, so that calls of different lengths share one program.
        donate: Reuses the memory of `state`, which must then not be used again.

    Returns:
        The new state, and the history: for each metric an array over rounds, with "round" counting from 1.
        A score is NaN in rounds without evaluation.
    """
    checks.count("rounds", rounds, at_least=0)
    if max_rounds is not None:
        checks.count("max_rounds", max_rounds, at_least=rounds)
    if eval_every is not None:
        checks.count("eval_every", eval_every)
    histories: list[History] = []
    while rounds > 0 or not histories:
        if rounds > 0:
            state = advance(algorithm, state, data, key)
        current = algorithm.at(state)
        now = min(rounds, rounds_left_in_stage(algorithm, state) or rounds)
        plan = _Plan(choose_sampler(current, sampler), max(max_rounds or now, 1), eval_every, eval_split, donate)
        places = np.arange(plan.sampler.cohort_size(cohort_size, data.num_clients)) % data.num_clients
        cohort = make_cohort(
            data, places, key=key, batch_size=batch_size, epochs=epochs, steps=steps,
            faults=faults, quorum=quorum, devices=devices, chunk_width=chunk_width,
        )  # fmt: skip
        state, history = _run(current, plan, state, cohort, now)
        histories.append(history)
        rounds -= now
    return state, histories[0] if len(histories) == 1 else _join(histories)


def choose_sampler(algorithm: Algorithm, given: Sampler | None) -> Sampler:
    """The method's own sampler, the given one, or the uniform one. The first two must not conflict."""
    own = algorithm.sampler
    if own is not None and given is not None and given.name != own.name:
        raise UsageError(
            f"{algorithm.name} holds only with its own sampler, {own.name!r}; got {given.name!r}. Leave it out."
        )
    return own or given or uniform()


@dataclasses.dataclass(frozen=True)
class _Plan:
    sampler: Sampler
    capacity: int
    eval_every: int | None
    eval_split: str
    donate: bool


def _run(algorithm: Algorithm, plan: _Plan, state: State, cohort: Cohort, rounds: int) -> tuple[State, History]:
    if plan not in algorithm.programs:
        algorithm.programs[plan] = jax.jit(partial(_play, algorithm, plan), donate_argnums=(0,) * plan.donate)
    state, placed = replicate((state, cohort.replace(data=None)), cohort.execution)
    # The length is an argument, so the compiler cannot treat a short run differently from a long one.
    state, history = algorithm.programs[plan](state, placed.replace(data=cohort.data), np.int32(rounds))
    if not checks.is_traced(history):
        history = jax.device_get(history)
    columns = {name: x.value() if isinstance(x, ByteCount) else x for name, x in history.items()}
    return state, {name: column[:rounds] for name, column in columns.items()}


def _play(algorithm: Algorithm, plan: _Plan, state: State, cohort: Cohort, rounds: jax.Array) -> tuple[State, History]:
    @jax.jit
    def summary_scores(state: State) -> dict[str, jax.Array]:
        scores = score(algorithm, plan.eval_split, cohort.execution, state, cohort.data, cohort.key)
        return varying({name: value for name, value in scores.items() if value.ndim == 0})

    shapes = jax.eval_shape(summary_scores, state) if plan.eval_every else {}
    unscored = varying({name: jnp.full((), jnp.nan, shape.dtype) for name, shape in shapes.items()})

    def play_round(index: jax.Array, carry: tuple[State, History]) -> tuple[State, History]:
        state, history = carry
        state = algorithm.round(state, cohort.redraw(plan.sampler, state))
        row = {"round": state.round, **state.metrics}
        if plan.eval_every:
            row |= lax.cond(state.round % plan.eval_every == 0, summary_scores, lambda _: unscored, state)
        return state, trees.put(history, index, row)

    blank = {"round": state.round, **state.metrics, **unscored}
    history = jax.tree.map(lambda leaf: jnp.zeros((plan.capacity, *leaf.shape), leaf.dtype), blank)
    return repeat(rounds, plan.capacity, play_round, (state, history))


def _join(histories: list[History]) -> History:
    """The histories of several stages as one. A metric is NaN in stages that lack it."""
    concatenate = jnp.concatenate if checks.is_traced(histories) else np.concatenate
    names = dict.fromkeys(name for history in histories for name in history)
    return {
        name: concatenate([history.get(name, np.full(len(history["round"]), np.nan)) for history in histories])
        for name in names
    }
