import jax
import jax.numpy as jnp
import numpy as np
import pytest
from personal_runs import STEPS, program
from problems import assert_close, constant_clients, quadratic
from regression import TASK, gradient

import fedjax_lib as fj
from fedjax_lib import algorithms
from fedjax_lib.algorithms.personalisation.sfedhp.sparsity import pruned, smooth_l1, sparse_bytes


def sent(x):
    return np.where(abs(x) < 0.03, 0, x)


def size(x):
    return min(4 * len(x), 1 + 4 * np.count_nonzero(sent(x)))


def test_it_matches_numpy_in_its_models_and_its_bytes():
    # Edge 0 has the clients 0 and 2. It has no reply in the second round, nor between the cloud's first two turns.
    cohorts = [[0, 1], [1, 3], [3, 1], [1, 3], [2, 0], [3, 0], [1, 2]]
    w, phi, copies, theta = np.zeros(3), np.zeros((2, 3)), np.zeros((2, 3)), np.zeros((4, 3))
    active, traffic = set(), []
    for index, cohort in enumerate(cohorts):
        down, to_cloud, from_cloud = sum(size(phi[k % 2]) for k in cohort), 0, 0
        for k in np.repeat(cohort, STEPS):
            pulls = 2.0 * (theta[k] - sent(phi[k % 2])) + 0.05 * np.tanh(theta[k] / 0.1)
            theta[k] -= 0.1 * (gradient(k, theta[k]) + pulls)
        for i in {k % 2 for k in cohort}:
            mean = np.mean([sent(theta[k]) for k in cohort if k % 2 == i], axis=0)
            phi[i] = (2.0 * mean + 3.0 * copies[i]) / (2.0 + 3.0)
            copies[i] -= 0.2 * (3.0 * (copies[i] - phi[i]) + 0.02 * np.tanh(copies[i] / 0.1))
            active.add(i)
        if index % 2 == 1:
            w = (1 - 0.8) * w + 0.8 * np.mean([sent(copies[i]) for i in active], axis=0)
            to_cloud, from_cloud = sum(size(copies[i]) for i in active), 2 * size(w)
            copies[:], active = sent(w), set()
        up = sum(size(theta[k]) for k in cohort)
        traffic.append([down + from_cloud, up + to_cloud, down + up, from_cloud + to_cloud])

    state, models, metrics = program(algorithms.sfedhp, cohorts=cohorts, edges=2, edge_rounds=2, adaptation_steps=0)(
        learning_rate=0.1, edge_learning_rate=0.2, server_learning_rate=0.8, lam=2.0, edge_lam=3.0,
        gamma=0.05, edge_gamma=0.02, rho=0.1, threshold=0.03,
    )  # fmt: skip
    edges = state.server["edges"]
    assert_close((state.params, edges.personal, edges.copy, models), (w, phi, copies, theta))
    found = np.stack([metrics[f"bytes_{kind}"].value() for kind in ("down", "up", "client_edge", "edge_cloud")], axis=1)
    assert found.tolist() == traffic
    assert len({row[0] for row in traffic}) > 2  # Messages were pruned, and to different sizes.


def test_without_sparsity_the_cloud_tends_to_the_mean_of_the_edges_means():
    data, dense = constant_clients((1, 0), (5, 10), (2, 4)), {"gamma": 0.0, "edge_gamma": 0.0, "threshold": 0.0}
    run = program(algorithms.sfedhp, quadratic(), data, [[0, 1, 2]] * 400, edges=2, edge_rounds=4, **dense)
    assert_close(run(learning_rate=0.2, edge_learning_rate=0.3, lam=2.0, edge_lam=2.0)[0].params, (2 + 10) / 2, 1e-4)


@pytest.mark.parametrize("rho", [1e-3, 0.5])
def test_the_smooth_penalty_is_close_below_the_l1_norm(rho):
    x = np.array([0.0, 1e-4, -0.3, 2.0, -1e3], np.float32)
    value, slope = jax.jit(jax.value_and_grad(smooth_l1))(x, rho)
    assert 0 < abs(x).sum() - value <= len(x) * rho * np.log(2)
    assert_close(slope, np.tanh(x / rho))


def test_a_message_is_a_bitmap_and_values_unless_that_is_longer():
    sizes = jax.jit(lambda threshold: sparse_bytes(pruned({"a": jnp.arange(1.0, 61), "b": -jnp.ones(5)}, threshold)))
    assert [int(sizes(threshold)) for threshold in (0.0, 50.5, 99.0)] == [4 * 65, 9 + 4 * 10, 9]


def test_it_refuses_a_pull_that_diverges():
    with pytest.raises(fj.UsageError, match="edge_learning_rate times edge_lam"):
        algorithms.sfedhp(TASK, edge_learning_rate=0.1)
