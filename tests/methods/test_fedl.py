"""FEDL against NumPy, its stopping test, and the paper's bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, distance, least_squares, play, quadratic
from regression import DATA, EVERYONE, TASK, by_examples, gradient

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.algorithms.optimisation.fedl import convergence_rate

COHORTS = [[0, 1], [1, 3], [2, 0]]
RATE, ETA = 0.1, 0.5


def reference(steps, theta=0.0, decay=0.0, first_round="gradients"):
    """The model, the gradient estimate, and the last round's mean steps and ratio."""

    def full(k, v):
        return gradient(k, v) + decay * v

    w = np.zeros(3)
    estimate = by_examples([full(k, w) for k in COHORTS[0]], COHORTS[0]) if first_round == "gradients" else None
    for cohort in COHORTS:
        replies = []
        for k in cohort:
            shift = 0 if estimate is None else ETA * estimate - full(k, w)
            v, taken, start = w, 0, np.linalg.norm(full(k, w) + shift)
            while taken < steps and (estimate is None or np.linalg.norm(full(k, v) + shift) > theta * start):
                v, taken = v - RATE * (full(k, v) + shift), taken + 1
            replies.append((v, full(k, v), taken, np.linalg.norm(full(k, v) + shift) / start))
        w, estimate, taken, ratio = (by_examples(column, cohort) for column in zip(*replies, strict=True))
    return w, estimate, taken, ratio


def outcome(state):
    return state.params, state.server["gradient"], state.metrics["local_steps"], state.metrics["gradient_ratio"]


def test_it_matches_numpy_with_weight_decay():
    state = play(algorithms.fedl(TASK, RATE, eta=ETA, weight_decay=0.3), DATA, COHORTS, steps=3)
    assert_close(outcome(state), reference(3, decay=0.3))
    assert (
        distance(state.params, play(algorithms.fedavg(TASK, RATE, weight_decay=0.3), DATA, COHORTS, steps=3).params)
        > 0.05
    )


@pytest.mark.parametrize(("first_round", "chunk_width"), [("gradients", 2), ("fedavg", 1)])
def test_each_client_stops_as_soon_as_it_is_accurate_enough(first_round, chunk_width):
    algorithm = algorithms.fedl(TASK, RATE, eta=ETA, theta=0.3, first_round=first_round)
    state = play(algorithm, DATA, COHORTS, epochs=60, chunk_width=chunk_width)
    assert_close(outcome(state), reference(60, 0.3, first_round=first_round))
    assert 1 < state.metrics["local_steps"] < 30


def test_with_small_batches_the_test_comes_once_an_epoch_and_theta_can_be_swept():
    data = constant_clients((6, 1.0))

    def steps_and_model(theta):
        state = play(algorithms.fedl(quadratic(), 0.1, eta=1.0, theta=theta), data, [[0]], batch_size=2, steps=11)
        return state.metrics["local_steps"], state.params

    # Each step leaves 0.9 of the gradient. 0.9^4 is below 0.7, but the epoch ends at 6 steps.
    steps = np.array([11, 6, 0])
    assert_close(jax.jit(jax.vmap(steps_and_model))(jnp.array([0.0, 0.7, 1.0])), (steps, 1 - 0.9**steps))


def test_the_gradient_through_training_follows_each_client_s_own_steps():
    """Epochs of 1 and 4 steps leave 0.5 of the gradient after 7 and 8 steps. The model is linear in eta."""
    data = constant_clients((1, 1.0), (4, 1.0))

    def model(eta):
        algorithm = algorithms.fedl(quadratic(), 0.1, eta=eta, theta=0.5)
        return play(algorithm, data, [[0, 1]], batch_size=1, epochs=9, chunk_width=2).params

    assert_close(jax.jit(jax.grad(model))(0.3), 1 - (0.9**7 + 4 * 0.9**8) / 5)


def test_a_traced_theta_of_zero_sees_the_same_batches():
    def trained(theta):
        return play(algorithms.fedl(TASK, RATE, theta=theta), DATA, COHORTS[:1], batch_size=4, epochs=2).params

    assert_close(jax.jit(trained)(0.0), trained(0.0))


def test_one_step_follows_the_global_gradient_and_only_the_first_round_that_counts_asks_for_it():
    algorithm = algorithms.fedl(TASK, RATE, eta=ETA)
    cohort, play_round = fj.make_cohort(DATA, EVERYONE, key=KEY), jax.jit(algorithm.round)
    missed = play_round(algorithm.init(KEY, DATA), cohort.replace(present=jnp.zeros(4, bool)))
    first = play_round(missed, cohort)
    second = play_round(first, cohort)
    assert_close(first.params, -RATE * ETA * by_examples([gradient(k, np.zeros(3)) for k in EVERYONE], EVERYONE))
    assert_close(second.params, first.params - RATE * ETA * first.server["gradient"])
    for direction in ("bytes_down", "bytes_up"):
        assert [int(state.metrics[direction]) // (4 * 12) for state in (missed, first, second)] == [0, 3, 2]


def test_an_exact_solve_on_a_shared_hessian_reaches_the_optimum_in_one_round():
    state = play(algorithms.fedl(quadratic(), 0.5, eta=1.0), constant_clients((1, 8.0), (3, 0.0)), [[0, 1]], steps=30)
    assert_close(state.params, 2.0)


@pytest.mark.parametrize(
    ("theta", "eta", "rho", "rate"),
    [(0, 0.5, 1, 0.3), (0.033, 0.253, 1.4, 0.093522), (0.015, 0.177, 2, 0.041843), (0.002, 0.036, 5, 0.003433)],
)
def test_the_rate_has_its_published_values(theta, eta, rho, rate):
    assert convergence_rate(theta, eta, rho) == pytest.approx(rate, abs=1e-6)


def test_an_eta_of_zero_is_refused():
    with pytest.raises(fj.UsageError, match=r"eta must be .* above 0"):
        algorithms.fedl(TASK, eta=0.0)


def test_it_converges_within_the_papers_bound_which_fedavg_misses():
    """The curvatures are 1 and 1.4, and the clients' optima 11 and -7 balance at 0.5."""
    roots = np.sqrt([1, 1.4], dtype=np.float32)
    data = datasets.from_clients(
        [{"x": x.reshape(1, 1), "y": x[None] * w} for x, w in zip(roots, (11, -7), strict=True)]
    )

    def gap_left(algorithm):
        return (play(algorithm, data, [[0, 1]] * 20, steps=20).params[0] - 0.5) ** 2 / 0.5**2

    bound = (1 - convergence_rate(0.033, 0.253, 1.4)) ** 20
    task = least_squares(1)
    assert (
        gap_left(algorithms.fedl(task, 0.5, eta=0.253, theta=0.033)) <= bound < gap_left(algorithms.fedavg(task, 0.5))
    )
