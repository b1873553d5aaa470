import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from personal_runs import COHORTS, NEWCOMER, SAMPLED, STEPS, local_training, program
from problems import assert_close, distance
from regression import CLIENTS, TASK, gradient

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets
from fedjax_lib.algorithms.personalisation.multitask.covariance import fit_relations


def omega_of(rows, epsilon):
    root = scipy.linalg.sqrtm(rows @ rows.T + epsilon * np.eye(len(rows)))
    return root / np.trace(root)


def test_it_matches_numpy_without_empty_or_held_out_clients_and_uncoupled_is_local_training():
    own, omega = np.zeros((4, 3)), np.eye(4) / 4
    for cohort in COHORTS:
        inverse, before = np.linalg.inv(omega), own.copy()
        for k in np.repeat(cohort, STEPS):
            others = inverse[k] @ before - inverse[k, k] * before[k]
            own[k] = (own[k] - 0.1 * (gradient(k, own[k]) + 0.3 * others)) / (1 + 0.1 * 0.3 * inverse[k, k])
        omega = omega_of(own, 0.01)
    held_out = mean = own.mean(axis=0)
    pull = 0.1 * 0.3 * np.diag(np.linalg.inv(omega)).mean()
    for _ in range(STEPS):
        held_out = (held_out - 0.1 * gradient(NEWCOMER, held_out) + pull * mean) / (1 + pull)

    empty = {name: column[:0] for name, column in CLIENTS[0].items()}
    data = datasets.from_clients([*CLIENTS, empty, CLIENTS[NEWCOMER]]).replace(held_out=1, population=4)
    run = program(algorithms.multitask, data=data, learning_rate=0.1, adaptation_steps=STEPS)
    state, models, _ = run(lam=0.3)
    assert_close((models[SAMPLED], models[5]), (own[SAMPLED], held_out))
    assert_close(state.server["relations"].omega, np.pad(omega, (0, 1)))
    assert distance(own[SAMPLED], local_training(0.1)) > 0.02
    assert_close(run(lam=0.0)[1][SAMPLED], local_training(0.1))


def test_without_learned_relations_it_is_local_training_with_weight_decay():
    models = program(algorithms.multitask, learning_rate=0.1, learn_relations=False, adaptation_steps=0)(lam=0.3)[1]
    decay = 0.3 * 4
    assert_close(models[SAMPLED], local_training(0.1 / (1 + 0.1 * decay), decay))  # The decay is implicit.


def test_omega_shows_two_groups_of_like_tasks():
    rng, groups = np.random.default_rng(0), np.arange(6) % 2
    inputs = rng.normal(size=(6, 8, 3)).astype(np.float32)
    data = datasets.from_clients([{"x": x, "y": x[:, group]} for x, group in zip(inputs, groups, strict=True)])
    run = program(algorithms.multitask, data=data, cohorts=[list(range(6))] * 30, adaptation_steps=0)
    omega = np.array(run(lam=0.01)[0].server["relations"].omega)
    correlation, alike = omega / np.sqrt(np.outer(*[np.diag(omega)] * 2)), groups == groups[:, None]
    assert correlation[alike].min() > 0.7
    assert abs(correlation[~alike]).max() < 0.1


def test_relations_of_nearly_parallel_models_survive_float32():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=2000) + 1e-4 * rng.normal(size=(5, 2000))).astype(np.float32)
    found = jax.jit(fit_relations)(rows, jnp.ones(5, bool), 1e-6).inverse
    np.testing.assert_allclose(found, np.linalg.inv(omega_of(rows.astype(float), 1e-6)), rtol=0.01)


def test_their_gradient_is_right_even_where_models_are_equal():
    rng = np.random.default_rng(0)
    rows, direction, weights = np.ones((4, 3)), rng.normal(size=(4, 3)), rng.normal(size=(2, 4, 4))

    def reference(length):
        omega = omega_of(rows + length * direction, 0.5 + length)
        return np.sum(weights * [omega, np.linalg.inv(omega)])

    def ours(length):
        return jnp.sum(weights * jnp.stack(fit_relations(rows + length * direction, jnp.ones(4, bool), 0.5 + length)))

    assert_close(jax.jit(jax.grad(ours))(0.0), (reference(1e-6) - reference(-1e-6)) / 2e-6, 1e-4)


def test_it_refuses_an_aggregator():
    with pytest.raises(fj.UsageError, match="aggregator must be left out"):
        algorithms.multitask(TASK, aggregator=aggregators.median())
