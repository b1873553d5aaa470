"""Ditto against plain NumPy loops and known optima, and its identities. Local training is one of those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    SUPERNET,
    Plain,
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
from fedjax_lib import aggregators, algorithms, datasets
from fedjax_lib.algorithms.personalisation.ditto.candidates import Candidates
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import to_toml, validate

CLIENTS, TASK = regression_clients(), least_squares()
COHORTS = [[0, 1], [1, 3], [3, 0]]
LAMS = (0.0, 1.0, 6.0)
# Client 0 validates on its own examples, 1 has too few, and 3 does best where it moves least.
VALIDATION = [CLIENTS[0], jax.tree.map(lambda x: x[:3], CLIENTS[1]), CLIENTS[2], {**CLIENTS[3], "y": -CLIENTS[3]["y"]}]
DATA = datasets.from_clients(CLIENTS, validation=VALIDATION)


def models_of(algorithm, state, data=DATA):
    return np.asarray(jax.vmap(lambda k: algorithm.client_model(state, k, data, KEY))(np.arange(data.num_clients)))


def trained(k, v, steps, rate, lam=0.0, w=0.0):
    for _ in range(steps):
        v = v - rate * (gradient_of(CLIENTS[k], v) + lam * (v - w))
    return v


def best_of(k, models):
    x, y = VALIDATION[k]["x"], VALIDATION[k]["y"]
    return np.argmin([np.mean((x @ v - y) ** 2) for v in models]) if len(y) >= 4 else 1


def test_it_matches_numpy_under_an_attack_and_a_robust_rule():
    w, personal, cohorts = np.zeros(3), np.zeros((4, 3)), [[0, 1, 3], [3, 0, 1]]
    for cohort in cohorts:
        for k in cohort:
            personal[k] = trained(k, personal[k], 3, 0.05, 2.0, w)
        w = w + np.median([(trained(k, w, 3, 0.1) - w) * (-9 if k == 1 else 1) for k in cohort], axis=0)
    personal[2] = w  # It was never sampled.
    attack = fj.Uplink("reverse", lambda delta, client: jnp.where(client.id == 1, -9, 1) * delta)
    ditto = algorithms.ditto(
        TASK, 0.1, lam=2.0, personal_learning_rate=0.05, uplink=[attack], aggregator=aggregators.median()
    )
    state = play(ditto, DATA, cohorts, steps=3)
    assert_close((state.params, models_of(ditto, state)), (w, personal))
    assert distance(personal[0], w) > 0.05
    assert int(state.metrics["bytes_up"]) == 3 * 12


def test_each_client_chooses_its_lambda_on_its_validation_examples():
    w, personal = np.zeros(3), np.zeros((4, len(LAMS), 3))
    for cohort in COHORTS:
        for k in cohort:
            personal[k] = [trained(k, v, 3, 0.1, lam, w) for v, lam in zip(personal[k], LAMS, strict=True)]
        w = w + 0.5 * np.mean([trained(k, w, 3, 0.1) - w for k in cohort], axis=0)
    choices = [best_of(k, personal[k]) for k in (0, 1, 3)]
    assert choices == [0, 1, 2]
    solver = algorithms.fedavg(TASK, 0.1, weighting="uniform", server_learning_rate=0.5)
    ditto = algorithms.ditto(TASK, 0.1, lam=LAMS, global_solver=solver)
    state = play(ditto, DATA, COHORTS, steps=3)
    assert_close(models_of(ditto, state), np.stack([personal[0, 0], personal[1, 1], w, personal[3, 2]]))
    assert_close(state.metrics["lam"], np.average([LAMS[2], LAMS[0]], weights=[20, 12]))


def test_the_choice_goes_by_accuracy_then_loss_and_never_to_a_broken_model():
    def metrics(model, batch):
        return {name: jnp.full(len(batch["y"]), value) for name, value in zip(("accuracy", "loss"), model, strict=True)}

    task = fj.Task(init=None, loss=None, metrics=metrics)
    models = fj.Model(jnp.array([[0.5, 0.1], [1.0, np.nan], [0.9, 0.7], [0.9, 0.6]]))
    client = fj.Client(jnp.int32(0), KEY, 0, {}, DATA)
    assert Candidates((1, 2, 3, 4)).best(task, models, client) == 3


def test_it_can_choose_at_every_step_beside_a_solver_with_its_own_training():
    w, personal = np.zeros(3), np.zeros((4, 3))
    for cohort in COHORTS:
        for k in np.repeat(cohort, 4):
            tried = [trained(k, personal[k], 1, 0.1, lam, w) for lam in LAMS]
            personal[k] = tried[best_of(k, tried)]
        w = np.average([trained(k, w, 1, 0.1) for k in cohort], 0, [len(CLIENTS[k]["y"]) for k in cohort])
    personal[2] = w
    ditto = algorithms.ditto(TASK, 0.1, lam=LAMS, choose="every_step", personal_steps=4, global_solver="fedsgd")
    assert_close(models_of(ditto, play(ditto, DATA, COHORTS, steps=2)), personal)


def test_the_global_model_is_the_solvers_even_with_dropout():
    data, task = datasets.from_clients(labelled_clients((9, 5, 7, 3))), fj.classification(Plain())
    both = algorithms.ditto(task, lam=0.3, global_solver="scaffold"), algorithms.scaffold(task)
    ditto, scaffold = (play(algorithm, data, COHORTS, batch_size=4) for algorithm in both)
    assert_close(*((state.params, state.server) for state in (ditto, scaffold)))


def test_a_solver_from_the_config_keeps_its_own_defaults_and_takes_settings():
    words = ["algorithm.global_solver=fedadam", "algorithm.global_settings={beta1=0.5}", "algorithm.lam=0.1,1,2"]
    config = validate(Request.parse(["ditto", *words, "partition.validation=0.2"]))
    assert "beta1 = 0.5" in to_toml(config)
    ditto = algorithms.ditto(quadratic(), **config.algorithm.arguments())
    state = ditto.init(KEY, datasets.from_clients([{"y": np.ones(4)}], validation=[{"y": np.ones(4)}]))
    inbox = fj.Inbox(fj.Reply(jnp.ones(())), *[None] * 8)
    assert_close(ditto.method.server_update(state, inbox).params, 0.01 * 0.5 / (np.sqrt(0.99e-6 + 0.01) + 1e-3))


def test_without_a_pull_it_is_local_training_which_sends_nothing():
    own = np.zeros((4, 3))
    for k in np.ravel(COHORTS):
        own[k] = trained(k, own[k], 3, 0.1)
    ditto, local = algorithms.ditto(TASK, lam=0.0), algorithms.local(TASK)
    assert_close(models_of(ditto, play(ditto, DATA, COHORTS, steps=3))[[0, 1, 3]], own[[0, 1, 3]])
    state = play(local, DATA, COHORTS, steps=3)
    assert_close(models_of(local, state)[[0, 1, 3]], own[[0, 1, 3]])
    assert local.global_model(state) is None
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 0


def test_a_personal_model_tends_to_the_proximal_point_or_diverges_without_costing_the_reply():
    data = constant_clients((1, 6))

    def outcome(lam):
        ditto = algorithms.ditto(quadratic(2.0), 0.01, lam=lam, personal_learning_rate=0.1)
        state = play(ditto, data, [[0]], steps=100)
        return ditto.client_model(state, 0, data, KEY), state.params, state.metrics, state.clients

    personal, w, metrics, memory = jax.jit(jax.vmap(outcome))(jnp.array([3.0, 1000.0]))
    assert_close(w, np.full(2, 6 - 4 * 0.99**100))
    assert_close((personal, memory["personal"]["models"]["params"][1, 0]), (np.array([(6 + 3 * 2) / 4, w[1]]), 2))
    assert (list(metrics["personal_diverged"]), list(metrics["rejected"])) == ([0, 1], [0, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lam": ()}, "values of lam"),
        ({"lam": (1.0, -1.0)}, "lam must"),
        ({"personal_steps": 0}, "personal_steps"),
        ({"global_solver": "scafold"}, "Did you mean 'scaffold'"),
        ({"global_solver": "local"}, "models of their own"),
        ({"global_solver": "fednas"}, "several stages"),
        ({"global_settings": {"mu": 0.1}}, "no setting 'mu'"),
        ({"global_solver": algorithms.fedavg(TASK), "aggregator": aggregators.median()}, "aggregator belongs to"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.ditto(fj.classification(SUPERNET), **settings)


def test_a_list_of_lambdas_needs_validation_examples():
    with pytest.raises(fj.UsageError, match=r"partition\.validation"):
        algorithms.ditto(TASK, lam=LAMS).init(KEY, datasets.from_clients(CLIENTS))
