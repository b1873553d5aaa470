"""FedNova against the paper's closed forms."""

import jax
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, distance, play, quadratic

import fedjax_lib as fj
from fedjax_lib import algorithms

# At batch 2, these clients take 1, 3 and 6 steps.
SIZES, TARGETS, STEPS = np.array([2, 5, 12]), np.array([4.0, 2.0, -1.0]), np.array([1, 3, 6])
DATA = constant_clients(*zip(SIZES, TARGETS, strict=True))
SHARES, EVERYONE = SIZES / SIZES.sum(), [0, 1, 2]


def changes(w, rate, momentum=0.0, mu=0.0, nesterov=False):
    v, buffer = np.full(3, w), np.zeros(3)
    for step in range(STEPS.max()):
        gradient = v - TARGETS + mu * (v - w)
        buffer = momentum * buffer + gradient
        v = v - (step < STEPS) * rate * (gradient + momentum * buffer if nesterov else buffer)
    return v - w


@pytest.mark.parametrize(
    ("settings", "work_at"),
    [
        ({}, lambda rate: STEPS),
        ({"momentum": 0.5}, lambda rate: (STEPS - 0.5 * (1 - 0.5**STEPS) / 0.5) / 0.5),
        ({"momentum": 0.5, "nesterov": True}, lambda rate: (STEPS - 0.25 * (1 - 0.5**STEPS) / 0.5) / 0.5),
        ({"mu": 2.0}, lambda rate: (1 - (1 - 2 * rate) ** STEPS) / (2 * rate)),
    ],
)
def test_it_matches_the_closed_forms(settings, work_at):
    w = averaged = 0.0
    for rate in (0.1, 0.05):
        effective = SHARES @ (STEPS if "mu" in settings else work_at(rate))
        w += effective * SHARES @ (changes(w, rate, **settings) / work_at(rate))
        averaged += SHARES @ changes(averaged, rate, **settings)
    algorithm = algorithms.fednova(quadratic(), 0.1, learning_rate_decay=0.5, **settings)
    state = play(algorithm, DATA, [EVERYONE] * 2, batch_size=2)
    assert_close(state.params, w)
    assert abs(w - averaged) > 0.05
    assert int(state.metrics["bytes_up"]) == 3 * (4 + 4)


def test_equal_steps_give_fedavg_even_with_a_traced_mu_of_zero():
    def trained(factory, **settings):
        return play(factory(quadratic(), **settings), DATA, [EVERYONE], steps=4).params

    assert_close(jax.jit(lambda mu: trained(algorithms.fednova, mu=mu))(0.0), trained(algorithms.fedavg))


def test_it_settles_at_the_true_optimum_where_fedavg_favours_busy_clients():
    def settled(factory):
        algorithm = factory(quadratic(), 5e-4, server_learning_rate=200.0)
        start = algorithm.init(KEY, DATA)
        return fj.simulate(algorithm, start, DATA, rounds=30, batch_size=2, key=KEY, devices=1)[0].params

    true, skewed = SHARES @ TARGETS, np.average(TARGETS, weights=SHARES * STEPS)
    assert distance(true, skewed) > 0.5
    assert_close((settled(algorithms.fednova), settled(algorithms.fedavg)), (true, skewed), 2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mu": 0.1, "momentum": 0.9}, "mu=0.1 excludes momentum=0.9"),
        ({"optimizer": "adam"}, "optimizer must be 'sgd'"),
        ({"nesterov": True}, "Set momentum"),
    ],
)
def test_a_solver_of_unknown_weights_is_refused(settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.fednova(quadratic(), **settings)
