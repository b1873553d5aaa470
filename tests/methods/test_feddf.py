"""FedDF against NumPy, its identities, early stopping, drop-worst, and the server's examples."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, distance, labelled_clients, play, regression_clients
from two_layers import (
    CLIENTS,
    DATA,
    SIZES,
    average,
    backward,
    first_weights,
    logits_of,
    moved,
    sgd_step,
    softmax,
    two_layers,
)  # fmt: skip

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, models
from fedjax_lib.algorithms.distillation.feddf import server_data
from fedjax_lib.algorithms.distillation.feddf.students import Distillation, Stopping
from fedjax_lib.algorithms.distillation.feddf.teachers import good_enough
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate

TASK, RATE, STEPS, SERVER_RATE = two_layers(), 0.5, 3, 0.05
(HELD_OUT,) = labelled_clients([12], seed=2)
POOL = HELD_OUT["x"]
SETTINGS = {"distillation_steps": STEPS, "distillation_rate": SERVER_RATE}


def distilled(w, target, temperature=1, clip_norm=5):
    first = second = dict.fromkeys(w, 0)
    for step in range(STEPS):
        gradient = backward(w, POOL, temperature * (softmax(logits_of(w, POOL) / temperature) - target))
        shrink = min(1, clip_norm / np.sqrt(sum(np.sum(g**2) for g in gradient.values())))
        first = {name: 0.9 * first[name] + 0.1 * shrink * gradient[name] for name in w}
        second = {name: 0.999 * second[name] + 0.001 * (shrink * gradient[name]) ** 2 for name in w}
        unbiased = np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
        direction = {name: unbiased * first[name] / np.sqrt(second[name]) for name in w}
        w = moved(w, direction, SERVER_RATE * (1 + np.cos(np.pi * step / STEPS)) / 2)
    return w


def returned():
    return [sgd_step(first_weights(2), client, RATE) for client in CLIENTS]


def accuracy_of(w):
    return np.mean(logits_of(w, POOL).argmax(axis=-1) == HELD_OUT["y"])


SOURCES = {
    "examples": {"pool": {"x": POOL}},
    "generator": {"pool": lambda key, rows: jnp.asarray(POOL), "distillation_batch_size": len(POOL)},
    "augmented": {"pool": {"x": -POOL}, "augment_pool": True},
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_round_matches_numpy(source):
    def flip_the_pool(batch, key):
        return {**batch, "x": -batch["x"]} if len(batch["x"]) == len(POOL) else batch

    task = dataclasses.replace(TASK, augment=flip_the_pool)
    algorithm = algorithms.feddf(task, RATE, **SOURCES[source], **SETTINGS)
    start, target = average(returned(), SIZES), softmax(np.mean([logits_of(w, POOL) for w in returned()], axis=0))
    result = play(algorithm, DATA, [[0, 1, 2, 3]]).params
    assert_close(result, distilled(start, target), 1e-4)
    assert distance(result, start) > 0.01


def test_the_options_of_the_target_match_numpy():
    options = {"ensemble": "probabilities", "teacher_weighting": "accuracy", "distillation_clip_norm": 0.01}
    algorithm = algorithms.feddf(TASK, RATE, validation=HELD_OUT, temperature=2.0, **options, **SETTINGS)
    scores = [accuracy_of(w) for w in returned()]
    assert len(set(scores)) > 1
    target = np.average([softmax(logits_of(w, POOL) / 2) for w in returned()], axis=0, weights=scores)
    expected = distilled(average(returned(), SIZES), target, temperature=2, clip_norm=0.01)
    assert_close(play(algorithm, DATA, [[0, 1, 2, 3]]).params, expected, 1e-4)


def test_architectures_learn_one_target_from_their_own_averages_or_their_previous_models():
    tasks = [two_layers(2), two_layers(5), two_layers(3)]
    algorithm = algorithms.feddf(tasks, RATE, pool={"x": POOL}, assignment=[0, 1, 0, 2], **SETTINGS)
    teachers = [sgd_step(first_weights(width), CLIENTS[k], RATE) for k, width in enumerate((2, 5, 2))]
    target = softmax(np.mean([logits_of(w, POOL) for w in teachers], axis=0))
    starts = average(teachers[::2], SIZES[[0, 2]]), teachers[1], first_weights(3)
    assert_close(play(algorithm, DATA, [[0, 1, 2]]).params, tuple(distilled(w, target) for w in starts), 1e-4)


@pytest.mark.slow
def test_a_hypergradient_passes_through_teachers_and_students():
    @jax.jit
    @jax.value_and_grad
    def last_loss(rate):
        algorithm = algorithms.feddf(TASK, pool=HELD_OUT, distillation_rate=rate, distillation_steps=STEPS)
        return fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, rounds=3, key=KEY, devices=1)[1]["train_loss"][2]

    assert_close(last_loss(0.05)[1], (last_loss(0.0502)[0] - last_loss(0.0498)[0]) / 0.0004, 0.01)


def test_without_steps_it_is_fedavg():
    ours = play(algorithms.feddf(TASK, RATE, distillation_steps=0), DATA, [[0, 1], [3, 2]], batch_size=3)
    assert_close(ours.params, play(algorithms.fedavg(TASK, RATE), DATA, [[0, 1], [3, 2]], batch_size=3).params, 1e-7)


def test_the_loss_is_zero_at_the_target_and_its_gradient_is_the_difference_of_probabilities():
    differentiate = jax.jit(jax.value_and_grad(Distillation([TASK], 1, 0.1, None, 1.0).loss))
    logits, other = np.random.default_rng(0).normal(size=(2, 5, 3))
    assert_close(differentiate(logits + 7, softmax(logits)), (0, np.zeros((5, 3))))
    assert_close(differentiate(logits, softmax(other))[1], (softmax(logits) - softmax(other)) / 5)


@pytest.mark.parametrize(
    ("peak", "start_competes", "best", "taken"),
    [(4, False, 4, 10), (0, False, 2, 8), (0, True, 0, 6), (99, False, 13, 13)],
)
def test_a_student_keeps_its_best_checkpoint_and_stops_when_its_patience_ends(peak, start_competes, best, taken):
    def loss(model, batch, key):  # The model's state counts its steps.
        return fj.Forward(jnp.zeros(1), model[1] + 1, outputs=model[0][None])

    distillation = Distillation([fj.Task(None, loss, layout=fj.PARAMS_AND_STATE)], 13, 0.1, None, 1.0)
    (model,), steps = jax.jit(
        lambda: distillation.run_validated(
            [fj.Model(jnp.zeros(2), jnp.int32(0))],
            lambda index: ({"mask": jnp.ones(1, bool)}, jnp.eye(2)[:1]), KEY, True,
            Stopping(lambda task, model: 1 / (1 + jnp.abs(model[1] - peak)), 2, 6, start_competes),
        )
    )()  # fmt: skip
    assert (model.model_state, steps) == (best, taken)


@pytest.mark.parametrize(
    ("rule", "scores", "kept"),
    [
        ("chance", [0.9, 0.11, 0.13, 0.5, 0.5], [1, 0, 1, 1, 1]),
        ("outliers", [0.99, 0.8, 0.8, 0.8, 0.5], [1, 1, 1, 1, 0]),
        ("outliers", [0.99, 0.8, 0.8, 0.3, 0.1], [1, 1, 1, 1, 0]),
        ("outliers", [0.7, 0.7, 0.7, 0.7, 0.7], [1, 1, 1, 1, 1]),
    ],
)
def test_drop_worst_rules(rule, scores, kept):
    usable = np.arange(6) < 5
    assert list(good_enough(rule, np.array([*scores, 0], np.float32), usable, 10)) == [*kept, 0]


def test_a_dropped_model_leaves_the_average_and_the_ensemble_and_if_all_are_dropped_nothing_moves():
    good = {"body": np.eye(4, 2) - np.eye(4)[:, 2:3], "head": np.eye(2, 3)}
    ruin = fj.Uplink("ruin", lambda delta, client: jax.tree.map(
        lambda change, flip: jnp.where(client.id < 2, flip, change), delta, {"body": -2 * good["body"], "head": 0.0}
    ))  # fmt: skip
    algorithm = algorithms.feddf(TASK, RATE, validation=HELD_OUT, drop_worst="chance", uplink=[ruin], **SETTINGS)
    start = algorithm.init(KEY, DATA, good)
    state, honest = play(algorithm, DATA, [[0, 2, 3]], start), [sgd_step(good, CLIENTS[k], RATE) for k in (2, 3)]
    target = softmax(np.mean([logits_of(w, POOL) for w in honest], axis=0))
    assert_close(state.params, distilled(average(honest, SIZES[2:]), target), 1e-4)
    assert (state.metrics["replies"], state.metrics["teachers"]) == (3, 2)
    only_ruined = fj.make_cohort(DATA, [0, 1, 2], key=KEY).replace(present=np.array([True, True, False]))
    state = jax.jit(algorithm.round)(start, only_ruined)
    assert distance(state.params, start.params) == 0
    assert (state.metrics["teachers"], state.metrics["distillation_steps"]) == (0, 0)


@pytest.mark.parametrize("store", [lambda data: data, fj.on_host, fj.shard], ids=["replicated", "host", "sharded"])
def test_the_datas_validation_split_is_the_default_and_the_pool_has_no_labels(store):
    parts = labelled_clients((3, 0, 1, 4), seed=3)
    server = algorithms.feddf(TASK).init(KEY, store(datasets.from_clients(CLIENTS, validation=parts))).server
    whole = {name: np.concatenate([part[name] for part in parts]) for name in "xy"}
    assert_close(server["validation"], whole)
    assert_close(server["pool"], {"x": whole["x"], "y": np.zeros(8)})


def test_held_out_clients_give_the_server_nothing():
    parts = labelled_clients((3, 0, 1, 4), seed=3)
    data = datasets.from_clients(CLIENTS, validation=parts).replace(held_out=1)
    assert_close(server_data.validation_examples(None, data)["x"], np.concatenate([parts[0]["x"], parts[2]["x"]]))


def test_the_datas_validation_examples_drift_with_it_and_the_pool_does_not():
    data = datasets.arriving_classes(datasets.from_clients(CLIENTS, validation=HELD_OUT), tasks=3).at(0)
    server, rows = algorithms.feddf(TASK).init(KEY, data).server, np.arange(len(POOL))
    assert list(server_data.gather(server["validation"], rows, data)["mask"]) == list(HELD_OUT["y"] == 0)
    assert server_data.gather(server["pool"], rows, data)["mask"].all()


def test_with_nothing_to_distil_on_it_keeps_the_average():
    with pytest.warns(UserWarning, match="so it is FedAvg"):
        state = play(algorithms.feddf(TASK), DATA, [[0, 1]])
    assert_close(state.params, play(algorithms.fedavg(TASK), DATA, [[0, 1]]).params)


def test_a_command_sets_a_pool_aside_and_a_stored_run_keeps_its_noise():
    assert validate(Request.parse(["algorithm.name=feddf"])).partition.validation == 0.1
    assert validate(Request.parse(["algorithm.name=feddf", "algorithm.pool=mnist"])).partition.validation == 0
    assert validate(Request({"algorithm": {"name": "feddf"}}, {})).algorithm.pool == "noise"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": aggregators.median()}, "aggregator must be left out"),
        ({"pool": "mnst"}, "Did you mean 'mnist'"),
        ({"pool": POOL}, "pool must be examples"),
        ({"pool": "validation"}, "partition.validation"),
        ({"pool": {"x": POOL[:, :3]}}, r"pool must be stored as the data is, with floats of shape \(4,\)"),
        ({"validation": {"x": POOL}}, "validation must be stored .* 'y'; got none"),
        ({"drop_worst": "chance"}, "need validation examples"),
        ({"augment_pool": True}, "no augmentation"),
        ({"distillation_steps": -1}, "distillation_steps"),
        ({"assignment": [0, 1]}, "assignment must number the architectures from 0 to 0"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.feddf(TASK, **options).init(KEY, DATA)


def test_regression_is_refused():
    with pytest.raises(fj.UsageError, match="for classifiers"):
        algorithms.feddf(fj.regression(models.Linear(1))).init(KEY, datasets.from_clients(regression_clients()))
