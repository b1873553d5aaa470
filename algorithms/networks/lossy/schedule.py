"""The settings that `lossy` should be run with, foreseen from pilot runs by the shape of its bound. Our reading."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.algorithms.networks.lossy.method import lossy, mean_inverse_arrivals
from fedjax_lib.core.base.randomness import as_key
from fedjax_lib.core.simulation.program import join
from fedjax_lib.networks.fading import FadingCell, Rayleigh, rayleigh

_FEWEST_PILOTS = 6
_ROUNDS_A_CALL = 20
_CLIENTS_AVERAGED = 1000
_PILOTS = ((2, 2, 0.0), (10, 2, 0.3), (5, 10, 0.6), (20, 10, 0.0), (2, 40, 0.0), (20, 40, 0.6))


class Pilot(NamedTuple):
    """The mean rounds that some settings took to reach a target, and the bytes of one upload."""

    cohort_size: int
    steps: int
    loss_rate: float
    rounds: float
    upload_bytes: float


class Schedule(NamedTuple):
    """Settings for `simulate` and for `lossy`, and what reaching the pilots' target is expected to take with them."""

    cohort_size: int
    steps: int
    efficiency: float
    power: float
    slack: float | None
    rounds: float
    seconds: float
    joules: float


class RoundsModel(NamedTuple):
    """`rounds = (start / E + drift E + sampling E H) / (1 - (1 - s)^K)`, for `K` clients, `E` steps and chance `s`."""

    start: float
    drift: float
    sampling: float

    def rounds(self, cohort_size: ArrayLike, steps: ArrayLike, chance: ArrayLike) -> np.ndarray:
        start, drift, sampling = _terms(cohort_size, steps, chance)
        return self.start * start + self.drift * drift + self.sampling * sampling


def run_to_target(
    algorithm: fj.Algorithm,
    data: fj.FederatedData,
    target: float,
    *,
    key: fj.Key,
    max_rounds: int = 1000,
    **options: Any,
) -> dict[str, np.ndarray]:
    """The history of a new run up to the first round whose global model has a validation loss of at most `target`.

    `options` are those of `simulate`. A run that needs more than `max_rounds` is refused.
    """
    checks.number("target", target)
    checks.count("max_rounds", max_rounds)
    options = {"eval_every": 1, "eval_split": "validation", "donate": True, **options}
    state = algorithm.init(key, data)
    histories = []
    for played in range(0, max_rounds, _ROUNDS_A_CALL):
        rounds = min(_ROUNDS_A_CALL, max_rounds - played)
        state, history = fj.simulate(
            algorithm, state, data, rounds=rounds, max_rounds=_ROUNDS_A_CALL, key=key, **options
        )
        if "global_loss" not in history:
            raise fj.UsageError(f"{algorithm.name} has no global model, whose loss could reach a target.")
        histories.append(history)
        if (reached := np.flatnonzero(history["global_loss"] <= target)).size:
            return {name: column[: played + reached[0] + 1] for name, column in join(histories).items()}
    raise fj.UsageError(
        f"target={target} was not reached in {max_rounds} rounds; the least loss was "
        f"{np.fmin.reduce(join(histories)['global_loss']):.3g}. Raise the target or max_rounds."
    )


def run_pilots(
    task: fj.Task,
    data: fj.FederatedData,
    target: float,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    key: fj.Key,
    settings: Sequence[tuple[int, int, float]] = _PILOTS,
    repeats: int = 3,
    batch_size: int | None = 10,
    max_rounds: int = 1000,
    **options: Unpack[fj.Options],
) -> list[Pilot]:
    """Count the rounds that `lossy` takes to a validation loss, at several settings. Each setting compiles once.

    Args:
        task: What is learned.
        data: The federation, with a validation split.
        target: The loss to reach.
        learning_rate: The clients' step size, as in the run that is being planned.
        key: The source of all randomness.
        settings: The cohort's size, the steps and the loss rate of each pilot. `recommend` needs six.
        repeats: The runs that each pilot is the mean of.
        batch_size: Examples a step.
        max_rounds: The most that a run may take.
        options: The other settings of the run that is being planned.
    """
    checks.count("repeats", repeats)
    keys = [fj.derive(as_key(key), fj.Purpose.METHOD, index) for index in range(repeats)]

    def pilot(cohort_size: int, steps: int, loss_rate: float) -> Pilot:
        algorithm = lossy(task, learning_rate, loss_rate=loss_rate, slack=None, **options)
        work = {"cohort_size": cohort_size, "steps": steps, "batch_size": batch_size}
        runs = join([run_to_target(algorithm, data, target, key=each, max_rounds=max_rounds, **work) for each in keys])
        uploads = sum(runs[name].sum() for name in ("replies", "rejected", "lost"))
        upload_bytes = float(runs["bytes_up"].sum() / uploads)
        return Pilot(cohort_size, steps, loss_rate, len(runs["round"]) / repeats, upload_bytes)

    return [pilot(*setting) for setting in settings]


def fit_rounds(pilots: Sequence[Pilot]) -> RoundsModel:
    """Fit the bound's three terms to the pilots, by non-negative least squares on the relative errors."""
    if len(pilots) < _FEWEST_PILOTS:
        raise fj.UsageError(f"pilots must be at least {_FEWEST_PILOTS} runs; got {len(pilots)}.")
    sizes, steps, loss_rates, rounds, _ = map(np.array, zip(*pilots, strict=True))
    terms = np.stack(_terms(sizes, steps, 1 - loss_rates), axis=1) / rounds[:, None]
    if np.linalg.matrix_rank(terms) < len(RoundsModel._fields):
        raise fj.UsageError("pilots must differ in their steps, and in their cohorts or loss rates. Add some that do.")
    from scipy import optimize  # Slow to import, and most runs never need it.

    return RoundsModel(*optimize.nnls(terms, np.ones(len(pilots)))[0].tolist())


def recommend(
    pilots: Sequence[Pilot],
    data: fj.FederatedData,
    network: Rayleigh | None = None,
    *,
    energy_weight: float = 0.5,
    efficiencies: Sequence[float] = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6),
    powers: Sequence[float] = (0.01, 0.02, 0.05, 0.1, 0.2),
    slacks: Sequence[float | None] = (0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, None),
) -> Schedule:
    """The settings that minimise `(1 - energy_weight) seconds + energy_weight joules` on the way to the target.

    Cohorts and steps are searched within the range of the pilots, as the fit says little beyond it.

    Args:
        pilots: From `run_pilots`, or from runs of your own.
        data: The federation, whose clients' mean chance of arriving counts.
        network: A `networks.rayleigh` with the band, the distances and the devices. By default its defaults.
        energy_weight: From 0, for the fastest, to 1, for the most frugal.
        efficiencies: The values to try for the network's `efficiency`.
        powers: Those for its `power`.
        slacks: Those for its `slack`.
    """
    checks.number("energy_weight", energy_weight, at_least=0, at_most=1)
    network = network or rayleigh()
    if not isinstance(network, Rayleigh) or network.cell.loss_rate is not None:
        raise fj.UsageError(
            "network must be a networks.rayleigh without a loss_rate, so that its radio decides the loss."
        )
    for name, values in {"efficiencies": efficiencies, "powers": powers, "slacks": slacks}.items():
        checks.count(f"The number of {name}", len(values))
        for value in values:
            checks.number(name, 1 if value is None and name == "slacks" else value, above=0)
    model = fit_rounds(pilots)
    bits = 8 * float(np.mean([pilot.upload_bytes for pilot in pilots]))
    sizes = _within([pilot.cohort_size for pilot in pilots])
    steps = _within([pilot.steps for pilot in pilots])
    size, step, efficiency, power = np.ix_(sizes, steps, np.array(efficiencies, float), np.array(powers, float))
    cell = dataclasses.replace(network.cell, efficiency=efficiency, power=power)
    link = _mean_link(cell, size, data.participants)
    airtime = bits / cell.bit_rate(size)

    def best(slack: float | None) -> tuple[float, Schedule]:
        ready = float(dataclasses.replace(cell, slack=slack).ready_chance())
        # Without a deadline, the longest of K exponential delays has a harmonic number as its mean.
        waiting = cell.mean_delay * np.cumsum(1 / np.arange(1, size.max() + 1))[size - 1] if slack is None else slack
        rounds = model.rounds(size, step, np.maximum(ready * link, 1e-12))
        seconds = rounds * (step * cell.step_seconds + waiting + airtime)
        joules = rounds * size * (step * cell.step_joules + ready * power * airtime)
        cost = (1 - energy_weight) * seconds + energy_weight * joules
        grids = np.broadcast_arrays(size, step, efficiency, power, rounds, seconds, joules)
        chosen = [grid.flat[cost.argmin()].item() for grid in grids]
        return cost.min(), Schedule._make([*chosen[:4], slack, *chosen[4:]])

    return min(map(best, slacks), key=lambda found: found[0])[1]


def _terms(cohort_size: ArrayLike, steps: ArrayLike, chance: ArrayLike) -> list[np.ndarray]:
    inverse = mean_inverse_arrivals(cohort_size, chance)
    useful = 1 - np.power(1 - np.asarray(chance), cohort_size)
    steps = np.asarray(steps)
    return [term / useful for term in (1 / steps, steps, steps * inverse)]


def _within(values: Sequence[int]) -> np.ndarray:
    """Whole numbers from the least to the greatest, a few percent apart where those are large."""
    return np.unique(np.geomspace(min(values), max(values), 100).round().astype(int))


def _mean_link(cell: FadingCell, size: np.ndarray, clients: int) -> np.ndarray:
    def mean() -> jax.Array:
        distances = cell.distances(jnp.arange(min(clients, _CLIENTS_AVERAGED)))
        return jax.vmap(lambda distance: cell.link_chance(distance, size))(distances).mean(axis=0)

    return np.asarray(jax.jit(mean)(), float)
