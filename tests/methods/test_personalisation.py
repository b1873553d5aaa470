"""Each method against a plain NumPy loop or a known optimum, and its identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    Awkward,
    assert_close,
    constant_clients,
    distance,
    gradient_of,
    labelled_clients,
    least_squares,
    play,
    quadratic,
    regression_clients,
)  # fmt: skip

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models

CLIENTS = regression_clients()
DATA, TASK = datasets.from_clients(CLIENTS), least_squares()
COHORTS = [[0, 1], [1, 3], [3, 0]]
PLAIN = {"momentum": 0.0, "weight_decay": 0.0, "server_momentum": 0.0, "server_weight_decay": 0.0}


def models_of(algorithm, state, data=DATA):
    return np.stack([algorithm.client_model(state, client, data, KEY) for client in range(data.num_clients)])


def test_ditto_matches_numpy():
    w, personal = np.zeros(3), np.zeros((4, 3))
    for cohort in COHORTS:
        returned = []
        for k in cohort:
            v = w.copy()
            for _ in range(3):
                v = v - 0.1 * gradient_of(CLIENTS[k], v)
                personal[k] -= 0.05 * (gradient_of(CLIENTS[k], personal[k]) + 2.0 * (personal[k] - w))
            returned.append(v)
        w = np.average(returned, axis=0, weights=[len(CLIENTS[k]["y"]) for k in cohort])
    personal[2] = w  # It was never sampled.
    ditto = algorithms.ditto(TASK, 0.1, lam=2.0, personal_learning_rate=0.05)
    state = play(ditto, DATA, COHORTS, steps=3)
    assert_close((state.params, models_of(ditto, state)), (w, personal))
    assert distance(personal[0], w) > 0.05
    assert int(state.metrics["bytes_up"]) == 2 * 12


def test_dittos_global_model_is_fedavgs_even_with_dropout():
    data, task = datasets.from_clients(labelled_clients((9, 5, 7, 3))), fj.classification(Awkward())
    ditto, fedavg = (
        play(a, data, COHORTS, batch_size=4) for a in (algorithms.ditto(task, lam=0.3), algorithms.fedavg(task))
    )
    assert_close((ditto.params, ditto.model_state), (fedavg.params, fedavg.model_state))


def test_ditto_without_a_pull_is_local_training():
    both = algorithms.ditto(TASK, lam=0.0), algorithms.local(TASK)
    ditto, local = (models_of(a, play(a, DATA, COHORTS, batch_size=4))[[0, 1, 3]] for a in both)
    assert_close(ditto, local)


def test_dittos_personal_model_tends_to_the_proximal_point():
    ditto, data = (algorithms.ditto(quadratic(2.0), 0.0, lam=3.0, personal_learning_rate=0.1), constant_clients((1, 6)))
    assert_close(models_of(ditto, play(ditto, data, [[0]], steps=100), data)[0], (6 + 3 * 2) / (1 + 3))


def test_local_matches_numpy_and_sends_nothing():
    own = np.zeros((4, 3))
    for k in np.repeat(COHORTS, 3):
        own[k] -= 0.1 * gradient_of(CLIENTS[k], own[k])
    local = algorithms.local(TASK, 0.1)
    state = play(local, DATA, COHORTS, steps=3)
    assert_close(models_of(local, state), own)
    assert local.global_model(state) is None
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 0


@pytest.mark.parametrize("move_all", [False, True])
def test_pfedhn_matches_numpy_with_a_linear_hypernetwork(move_all):
    linear = models.Hypernetwork(lambda key, e, target: jax.random.normal(key, (3, len(e))), lambda phi, e: phi @ e)
    pfedhn = algorithms.pfedhn(
        TASK, 0.05, momentum=0.0, weight_decay=0.0, server_learning_rate=0.1, server_weight_decay=0.2,
        server_clip_norm=0.3, hypernetwork=linear, move_all_embeddings=move_all,
    )  # fmt: skip
    start = pfedhn.init(KEY, DATA)
    phi, e = (np.array(start.params[name], float) for name in ("hypernetwork", "embeddings"))
    phi_buffer, e_buffer = np.zeros_like(phi), np.zeros_like(e)
    for cohort in COHORTS:
        phi_gradient, e_gradient = np.zeros_like(phi), np.zeros_like(e)
        for k in cohort:
            v = phi @ e[k]
            for _ in range(3):
                v = v - 0.05 * gradient_of(CLIENTS[k], v)
            error = (phi @ e[k] - v) / len(cohort)
            phi_gradient += np.outer(error, e[k])
            e_gradient[k] = phi.T @ error
        shrink = min(1, 0.3 / np.sqrt(np.sum(phi_gradient**2) + np.sum(e_gradient**2)))
        rows = slice(None) if move_all else cohort
        phi_buffer = 0.9 * phi_buffer + shrink * phi_gradient + 0.2 * phi
        e_buffer[rows] = 0.9 * e_buffer[rows] + shrink * e_gradient[rows] + 0.2 * e[rows]
        phi = phi - 0.1 * phi_buffer
        e[rows] -= 0.1 * e_buffer[rows]
    state = play(pfedhn, DATA, COHORTS, start, steps=3)
    assert_close(state.params, {"hypernetwork": phi, "embeddings": e})
    assert int(state.metrics["bytes_down"]) == 2 * 12  # The hypernetwork never travels.


def test_pfedhn_with_a_lookup_table_stores_what_the_client_learned():
    table = models.Hypernetwork(lambda key, e, target: {}, lambda phi, e: e)
    pfedhn = algorithms.pfedhn(TASK, 0.1, server_learning_rate=1.0, embedding_size=3, hypernetwork=table, **PLAIN)
    start = pfedhn.init(KEY, DATA)
    expected = np.array(start.params["embeddings"], float)
    for _ in range(2):
        expected[1] -= 0.1 * gradient_of(CLIENTS[1], expected[1])
    assert_close(play(pfedhn, DATA, [[1]], start, steps=2).params["embeddings"], expected)


def test_pfedhn_with_one_step_descends_the_loss_through_the_hypernetwork():
    pfedhn = algorithms.pfedhn(TASK, 0.5, server_learning_rate=1.0, hidden=(5, 4), **PLAIN)
    start = pfedhn.init(KEY, DATA)

    def loss(params):
        return jnp.mean(TASK.loss(pfedhn.client_model(start.replace(params=params), 2, DATA, KEY), CLIENTS[2], KEY))

    expected = fj.trees.add(start.params, jax.grad(loss)(start.params), -0.5)
    assert_close(play(pfedhn, DATA, [[2]], start, steps=1).params, expected)


def test_pfedhn_fits_clients_that_contradict_each_other():
    data, pfedhn = constant_clients((4, -1), (4, 1)), algorithms.pfedhn(quadratic(), 0.1, embedding_size=4)
    state, _ = fj.simulate(pfedhn, pfedhn.init(KEY, data), data, rounds=1500, cohort_size=1, steps=5, key=KEY)
    assert_close(models_of(pfedhn, state, data), np.array([-1, 1]), 0.02)
