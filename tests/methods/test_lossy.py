"""FedAvg over a fading band, its bound, and the schedule that follows from pilots."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, constant_clients, learned, play, quadratic

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, networks, samplers
from fedjax_lib.algorithms.networks.lossy.method import convergence_bound, mean_inverse_arrivals
from fedjax_lib.algorithms.networks.lossy.schedule import (
    Pilot,
    RoundsModel,
    fit_rounds,
    recommend,
    run_pilots,
    run_to_target,
)

DATA = constant_clients((2, 1.0), (6, 3.0), (4, 0.0), (4, -2.0))
TRUTH = RoundsModel(400.0, 0.2, 3.0)
SETTINGS = [(2, 1, 0.0), (10, 1, 0.3), (5, 10, 0.6), (20, 10, 0.0), (1, 60, 0.0), (20, 60, 0.6)]
PILOTS = [Pilot(size, steps, rate, TRUTH.rounds(size, steps, 1 - rate), 30_000) for size, steps, rate in SETTINGS]
CONSTANTS = {"smoothness": 4, "convexity": 2, "variance": 1, "gradient_norm": 3, "heterogeneity": 0.5, "distance": 2}


def history_of(algorithm, rounds, **options):
    start = algorithm.init(KEY, DATA)
    return fj.simulate(algorithm, start, DATA, rounds=rounds, key=KEY, steps=3, devices=1, **options)[1]


def test_a_perfect_link_is_fedavg():
    both = algorithms.lossy(quadratic(), loss_rate=0.0, slack=None), algorithms.fedavg(quadratic())
    chex.assert_trees_all_equal(*(learned(play(each, DATA, [[0, 1, 3]], steps=3)) for each in both))


@pytest.mark.slow
def test_rounds_cost_the_deadline_and_the_airtime_of_those_who_were_ready():
    history = history_of(algorithms.lossy(quadratic(), bandwidth=400.0, slack=0.1, loss_rate=0.25), 2000)
    ready, airtime = history["bytes_up"] / 4, 32 / (2 * 100)
    np.testing.assert_allclose(history["seconds"], 0.03 + 0.1 + airtime * (ready > 0), 1e-5)
    np.testing.assert_allclose(history["joules"], 4 * 3 * 0.005 + ready * 0.1 * airtime, 1e-5)
    np.testing.assert_allclose([ready.mean(), history["replies"].mean()], np.array([4, 3]) * (1 - np.exp(-1)), 0.03)
    assert (history["replies"] + history["lost"] == 4).all()
    assert list(history["applied"]) == list(history["replies"] > 0) != [True] * 2000


@pytest.mark.slow
def test_without_a_deadline_the_wait_is_a_harmonic_number():
    history = history_of(algorithms.lossy(quadratic(), slack=None), 2000)
    assert history["seconds"].mean() == pytest.approx(0.03 + 0.1 * (1 + 1 / 2 + 1 / 3 + 1 / 4), 0.03)
    assert (history["bytes_up"] == 16).all()


def test_the_mean_inverse_of_the_arrivals():
    np.testing.assert_allclose(mean_inverse_arrivals([10, 10, 1], [1, 0.7, 0.2]), [0.1, 0.1505677, 1], 1e-6)
    counts = np.array([sum(pattern) for pattern in itertools.product((0, 1), repeat=5)][1:])
    assert mean_inverse_arrivals(5, 0.3) == pytest.approx(np.average(1 / counts, weights=(0.3 / 0.7) ** counts))


def test_the_bound_has_its_value_and_loss_raises_it():
    noise = 1 + 6 * 4 * 0.5 + 8 * 16 * 9 + 4 * 25 * 9 * np.array([0.1, 0.1505677])
    bounds = [convergence_bound(20, 10, 5, chance, **CONSTANTS) for chance in (1, 0.7)]
    np.testing.assert_allclose(bounds, 2 / (16 + 100 - 1) * (noise + 16 * 4), 1e-6)


@pytest.mark.slow
def test_loss_raises_the_error_by_the_mean_inverse_of_the_arrivals():
    """With one step of size 1 / (t + 1), the model is the mean of the rounds' means of targets of variance 1."""
    data = constant_clients((1, -1.0), (1, 1.0))

    def squared_error(loss_rate, key):
        algorithm = algorithms.lossy(quadratic(), lambda t: 1 / (t + 1), loss_rate=loss_rate, slack=None)
        options = {"cohort_size": 10, "sampler": samplers.by_size(replace=True), "devices": 1}
        return fj.simulate(algorithm, algorithm.init(key, data), data, rounds=4, key=key, **options)[0].params ** 2

    errors = jax.jit(lambda rate: jax.lax.map(lambda key: squared_error(rate, key), jax.random.split(KEY, 3000)))
    for loss_rate in (0.0, 0.5):
        assert errors(jnp.float32(loss_rate)).mean() == pytest.approx(
            mean_inverse_arrivals(10, 1 - loss_rate) / 4, 0.08
        )


def test_the_fit_recovers_its_terms_and_none_is_negative():
    np.testing.assert_allclose(fit_rounds(PILOTS), TRUTH, 1e-6)
    falling = [pilot._replace(rounds=400 / pilot.steps - 0.1 * pilot.steps) for pilot in PILOTS]
    assert min(fit_rounds(falling)) == 0


@pytest.mark.parametrize("slack", [0.2, None])
def test_the_recommended_steps_are_the_root_of_the_cubic(slack):
    network = networks.rayleigh(seed=1)
    found = recommend(PILOTS, DATA, network, energy_weight=0.3, slacks=[slack])
    size, band, ready = found.cohort_size, 1e7 / found.cohort_size, 1 if slack is None else 1 - np.exp(-2)
    gains = 1e-4 * np.asarray(jax.jit(network.cell.distances)(jnp.arange(4)), float) ** -3.5
    chance = ready * np.exp(-(2**found.efficiency - 1) * band * 4e-21 / (found.power * gains)).mean()
    airtime, waiting = 240_000 / (found.efficiency * band), slack or 0.1 * (1 / np.arange(1, size + 1)).sum()
    rounds = TRUTH.rounds(size, found.steps, chance)
    each = found.steps * 0.01 + waiting + airtime, size * (found.steps * 0.005 + ready * found.power * airtime)
    np.testing.assert_allclose(found[-3:], rounds * np.array([1, *each]), 1e-4)

    fixed, per_step = 0.7 * (waiting + airtime) + 0.3 * size * ready * found.power * airtime, 0.007 + 0.0015 * size
    growth = TRUTH.drift + TRUTH.sampling * mean_inverse_arrivals(size, chance)
    root = np.roots([2 * growth * per_step, growth * fixed, 0, -TRUTH.start * fixed]).real.max()
    assert abs(found.steps - root) < 1 < found.steps < 60


def test_the_weight_of_energy_moves_the_schedule_along_the_trade_off():
    fastest, frugal = (recommend(PILOTS, DATA, energy_weight=weight) for weight in (0, 1))
    assert fastest.seconds < frugal.seconds
    assert fastest.joules > frugal.joules
    assert fastest.cohort_size > frugal.cohort_size


@pytest.mark.slow
def test_a_pilot_counts_the_rounds_to_its_target():
    alike = [{"y": np.ones(2, np.float32)}] * 4
    data = datasets.from_clients(alike, validation=alike)
    # The loss after r rounds of two steps is 0.98^(4 r) / 2.
    (pilot,) = run_pilots(quadratic(), data, 0.98 ** (4 * 26.5) / 2, 0.02, key=KEY, settings=[(4, 2, 0.0)], repeats=2)
    assert pilot == (4, 2, 0.0, 27, 4)
    with pytest.raises(fj.UsageError, match=r"not reached in 3 rounds; the least loss was 0\.266"):
        run_to_target(algorithms.fedavg(quadratic(), 0.1), data, 0.1, key=KEY, max_rounds=3, devices=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: algorithms.lossy(quadratic(), slack=0), "slack must"),
        (lambda: algorithms.lossy(quadratic(), uplink=[networks.erasures()]), "one link"),
        (lambda: networks.metered(algorithms.lossy(quadratic()), networks.mobile()), "own clock"),
        (lambda: mean_inverse_arrivals(10, 0), "chance must"),
        (lambda: convergence_bound(1, 10, 5, 1, **CONSTANTS | {"smoothness": 1}), "smoothness must"),
        (lambda: fit_rounds(PILOTS[:5]), "at least 6"),
        (lambda: fit_rounds([pilot._replace(steps=5) for pilot in PILOTS]), "differ in their steps"),
        (lambda: recommend(PILOTS, DATA, networks.rayleigh(loss_rate=0.1)), "without a loss_rate"),
        (lambda: recommend(PILOTS, DATA, powers=[0]), "powers must"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(fj.UsageError, match=message):
        build()
