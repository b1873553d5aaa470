import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from problems import KEY, Awkward, assert_close, distance, labelled_clients, least_squares, play
from scipy.special import ndtr, softmax

import fedjax_lib as fj
from fedjax_lib import algorithms, attacks, augment, datasets, models, secure
from fedjax_lib.algorithms.splitting.vertical.secure_sum import SecureSum

ROWS, COLUMNS = 10, [[5, 0], [1, 3, 4], [2]]
(TABLE,) = labelled_clients([ROWS], shape=(6,))
DATA = datasets.by_columns(datasets.from_clients([TABLE]), COLUMNS)
LINEAR = fj.classification(models.Linear(3))


def heads(state):
    layers = [state.params[f"party_{party}"]["bottom"]["head"] for party in range(3)]
    return [np.asarray(layer["kernel"], float) for layer in layers], np.asarray(layers[0]["bias"], float)


def logit_gradient(logits):
    return (softmax(logits, axis=1) - np.eye(3)[TABLE["y"]]) / ROWS


def test_a_sum_of_linear_models_is_logistic_regression_whose_gradients_give_every_label_away():
    algorithm = algorithms.vertical(LINEAR, 0.5, top="sum", measure_labels=True)
    start = algorithm.init(KEY, DATA)
    (kernels, bias), x = heads(start), TABLE["x"][:, np.concatenate(COLUMNS)]
    weights = np.concatenate(kernels)
    for _ in range(3):
        error = logit_gradient(x @ weights + bias)
        weights, bias = weights - 0.5 * x.T @ error, bias - 0.5 * error.sum(axis=0)
    state = play(algorithm, DATA, [[0]], start, steps=3)
    assert_close((np.concatenate(heads(state)[0]), heads(state)[1]), (weights, bias))
    assert_close(jax.jit(algorithm.task.predict)(algorithm.global_model(state), TABLE), x @ weights + bias)
    assert state.metrics["label_leak_direct"] == 1
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 3 * 2 * ROWS * 3 * 4


def test_fedbcd_steps_with_what_was_received_held_fixed_and_sends_no_more():
    algorithm = algorithms.vertical(LINEAR, 0.5, top="sum", local_steps=3, mu=0.4)
    start = algorithm.init(KEY, DATA)
    (kernels, bias), xs = heads(start), [TABLE["x"][:, own] for own in COLUMNS]
    anchors, first_bias, received = kernels, bias, xs[1] @ kernels[1] + xs[2] @ kernels[2]
    sent = logit_gradient(xs[0] @ kernels[0] + bias + received)
    for _ in range(3):
        fresh = logit_gradient(xs[0] @ kernels[0] + bias + received)
        parties = zip(kernels, anchors, xs, (fresh, sent, sent), strict=True)
        kernels = [w - 0.5 * (x.T @ error + 0.4 * (w - anchor)) for w, anchor, x, error in parties]
        bias = bias - 0.5 * (fresh.sum(axis=0) + 0.4 * (bias - first_bias))
    state = play(algorithm, DATA, [[0]], start)
    assert_close(heads(state), (kernels, bias))
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 2 * ROWS * 3 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("top", "columns", "width"), [("trainable", COLUMNS, 16), ("sum", [[], [0, 1], [2, 3]], 3)])
def test_it_equals_centralised_training_of_the_joint_network(top, columns, width):
    """With batch statistics, dropout, momentum and a short batch. Five steps read 10 + 4 + 4 rows."""
    data, settings = datasets.by_columns(DATA, columns), {"momentum": 0.9, "weight_decay": 0.01}
    algorithm = algorithms.vertical(fj.classification(Awkward()), top=top, **settings)
    pooled = algorithms.centralized(algorithm.task, **settings)
    start = algorithm.init(KEY, data)
    ours, theirs = (play(each, data, [[0], [0]], start, batch_size=4, steps=5) for each in (algorithm, pooled))
    assert_close((ours.params, ours.model_state), (theirs.params, theirs.model_state))
    assert_close(ours.metrics["train_loss"], theirs.metrics["train_loss"])
    assert distance(ours.params["party_2"], start.params["party_2"]) > 0.01
    assert int(ours.metrics["bytes_up"]) == int(ours.metrics["bytes_down"]) == 2 * 18 * width * 4


def test_a_trainable_top_reads_each_partys_cut_of_its_own_columns():
    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    task = algorithms.vertical(LINEAR, cut_width=2, top_hidden=[5]).task
    model = jax.device_get(jax.jit(task.init)(KEY, DATA.sample()))
    cuts = [dense(model["params"][f"party_{k}"]["cut"], TABLE["x"][:, own]) for k, own in enumerate(COLUMNS)]
    top = model["params"]["party_0"]["top"]
    expected = dense(top["head"], np.maximum(dense(top["Dense_0"], np.maximum(np.hstack(cuts), 0)), 0))
    assert_close(jax.jit(task.predict)(model, {"x": TABLE["x"]}), expected)


@pytest.mark.slow
def test_a_secure_sum_has_the_bits_and_the_traffic_of_the_real_protocol():
    plain, compiled, hosted = (
        play(algorithms.vertical(LINEAR, top="sum", secure_sum=kind), DATA, [[0]], batch_size=6)
        for kind in ("off", "compiled", "on_host")
    )
    chex.assert_trees_all_equal(compiled, hosted)
    assert 0 < distance(compiled.params, plain.params) < 1e-4
    costs = [secure.pairwise_sum(np.zeros((2, rows * 3), int)).costs.sent for rows in (6, 4)]
    assert int(hosted.metrics["bytes_up"]) == sum(each["client"] for each in costs)
    assert int(hosted.metrics["bytes_down"]) == int(plain.metrics["bytes_down"]) + sum(each["server"] for each in costs)


def test_a_secure_sum_clips_counts_and_keeps_the_derivative():
    def total(messages):
        summed, clipped = SecureSum(2.0, on_host=False).total(list(messages), np.array([True, False]), KEY)
        return summed.sum(), clipped

    messages = np.array([[[0.5, 3.0], [9, 9]], [[0.25, -1.0], [9, 9]]], np.float32)
    (value, clipped), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(messages)
    assert (value, clipped) == (1.75, 1)
    assert gradient.tolist() == [[[1, 0], [0, 0]], [[1, 1], [0, 0]]]


def test_by_default_a_secure_sum_cuts_nothing():
    messages = np.array([[[0.5, 3e5]], [[-1000, -1]]], np.float32)
    summed, clipped = SecureSum(None, on_host=False).total(list(messages), np.array([True]), KEY)
    np.testing.assert_allclose(summed, messages.sum(axis=0), atol=0.2)
    assert clipped == 0


@pytest.mark.slow
def test_a_defence_changes_only_what_the_passive_party_gets_and_lowers_the_leak_as_its_variance_says():
    (table,) = labelled_clients([3000], classes=2)
    data, task = datasets.from_clients([table]), fj.classification(models.Linear(2))
    plain, isotropic, max_norm = (
        algorithms.vertical(task, top="sum", measure_labels=True, **each)
        for each in ({}, {"defence": "isotropic", "noise": 5.0}, {"defence": "max_norm"})
    )
    start = plain.init(KEY, data)
    logits = jax.jit(plain.task.predict)(plain.global_model(start), table)
    norms = np.linalg.norm(softmax(logits, axis=1) - np.eye(2)[table["y"]], axis=1)
    undefended = play(plain, data, [[0]], start)
    assert undefended.metrics["label_leak_direct"] == undefended.metrics["label_leak_direction"] == 1
    for algorithm, variance in ((isotropic, 5 / 2 * norms.max() ** 2), (max_norm, norms.max() ** 2 - norms**2 + 1e-9)):
        state = play(algorithm, data, [[0]], start)
        assert_close(state.params["party_0"], undefended.params["party_0"])
        assert distance(state.params["party_1"], undefended.params["party_1"]) > 1e-4
        assert state.metrics["label_leak_direct"] == pytest.approx(ndtr(norms / np.sqrt(variance)).mean(), abs=0.025)


@pytest.mark.slow
def test_wide_linear_cuts_reveal_independent_features_and_their_sum_reveals_half():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=(900, 6)).astype(np.float32), "y": rng.integers(3, size=900)}
    data = datasets.by_columns(datasets.from_clients([table]), 3)
    for summing, expected in (("off", 1), ("compiled", 0.5)):
        algorithm = algorithms.vertical(LINEAR, cut_width=2, secure_sum=summing, measure_features=True)
        figures = algorithm.report(algorithm.init(KEY, data), data)
        assert figures == pytest.approx({"feature_leak": expected, "feature_leak_baseline": 0}, abs=0.06)


def test_a_passive_backdoor_changes_only_its_own_columns_on_rows_of_the_target():
    poisoned = attacks.passive_backdoor(target=2, share=1.0, size=2).corrupt(DATA).train.examples
    changed = poisoned["x"] != TABLE["x"]
    assert (changed.any(axis=1) == (TABLE["y"] == 2)).all()
    assert not changed[:, [0, 2, 5]].any()
    assert (poisoned["x"][TABLE["y"] == 2, 3:5] == TABLE["x"][:, COLUMNS[1]].max()).all()
    assert (poisoned["y"] == TABLE["y"]).all()
    for settings in ({"party": 3}, {"size": 4}, {"target": 3}):
        with pytest.raises(fj.UsageError, match=f"^{next(iter(settings))} must"):
            attacks.passive_backdoor(**settings).corrupt(DATA)


@pytest.mark.slow
def test_a_passive_backdoor_works_only_if_it_is_taught():
    clean, success = datasets.federate(datasets.digits(), datasets.iid(1)), {}
    for share in (0.0, 0.5):
        algorithm = algorithms.vertical(fj.classification(models.Linear(10)), 0.5, top="sum")
        algorithm, data = attacks.passive_backdoor(share=share).on(algorithm, clean)
        state = play(algorithm, data, [[0]], batch_size=32, epochs=10)
        success[share] = fj.evaluate(algorithm, state, data, key=KEY)["global_backdoor_success"]
    assert success[0.0] < 0.05 < 0.25 < success[0.5]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (LINEAR, {"top": "mean"}, "Unknown top"),
        (LINEAR, {"local_steps": 0}, "local_steps must"),
        (LINEAR, {"top_hidden": [0]}, "top_hidden must"),
        (LINEAR, {"top": "sum", "cut_width": 4}, "cut_width has no effect"),
        (LINEAR, {"noise": 5.0}, "noise has no effect"),
        (LINEAR, {"clip_norm": 1.0}, "clip_norm must be left out"),
        (LINEAR, {"uplink": []}, "uplink must be left out"),
        (LINEAR, {"secure_sum": "compiled"}, "from 2 to 255 passive parties"),
        (LINEAR, {"measure_features": True}, "known_rows must leave"),
        (dataclasses.replace(LINEAR, augment=augment.flip()), {}, "augment must be left out"),
        (least_squares(), {}, "needs the task's predict"),
    ],
)
def test_what_it_cannot_honour_is_refused(task, settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.vertical(task, **settings).init(KEY, datasets.from_clients([TABLE]))


def test_unsuitable_data_models_and_cohorts_are_refused():
    table = datasets.federate(datasets.from_frame({"a": [1, 2], "b": ["p", "q"], "label": [0, 1]}), datasets.iid(1))
    with pytest.raises(fj.UsageError, match=r"partition\.parties"):
        algorithms.vertical(LINEAR).init(KEY, table)
    amounts = datasets.from_clients([{"x": TABLE["x"], "y": TABLE["x"][:, 0]}])
    with pytest.raises(fj.UsageError, match="measure_labels needs classes"):
        algorithms.vertical(fj.regression(models.Linear(1)), measure_labels=True).init(KEY, amounts)
    algorithm = algorithms.vertical(LINEAR, top="sum")
    state = jax.eval_shape(lambda: algorithm.init(KEY, DATA))
    with pytest.raises(fj.UsageError, match="every party for every batch"):
        jax.eval_shape(algorithm.round, state, fj.make_cohort(DATA, [0], key=KEY, faults=fj.Faults(0.1)))


@pytest.mark.slow
def test_an_nnx_module_must_fit_every_partys_columns():
    algorithm = algorithms.vertical(fj.classification(nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))))
    with pytest.raises(fj.UsageError, match="does not fit them"):
        algorithm.init(KEY, DATA)
    state = play(algorithm, datasets.from_clients([TABLE]), [[0]])
    assert state.metrics["applied"]
