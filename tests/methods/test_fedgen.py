"""FedGen against NumPy, and its identities."""

import jax
import numpy as np
import pytest
from problems import KEY, Awkward, assert_close, distance, play
from two_layers import (
    CLIENTS,
    DATA,
    SIZES,
    average,
    backward,
    first_weights,
    label_errors,
    logits_of,
    moved,
    sgd_step,
    softmax,
    two_layers,
)

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms
from fedjax_lib.algorithms.distillation.fedgen.generator import Generator, diversity_loss
from fedjax_lib.core.base.trees import size_in_bytes

TASK, RATE = two_layers(), 0.3
SMALL = {"generator_hidden": (5,), "noise_size": 2, "generated_batch_size": 4, "generator_steps": 1}
LABELS, NOISE = np.array([0, 2, 1, 2]), np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
COUNTS = np.array([np.bincount(client["y"], minlength=3) for client in CLIENTS])


@pytest.fixture
def _fixed_draws(monkeypatch):
    monkeypatch.setattr(Generator, "draw_labels", lambda self, key, prior: LABELS)
    monkeypatch.setattr(Generator, "draw_noise", lambda self, key, rows: NOISE[:rows])


def generated(params, labels, statistics=None):
    hidden = np.hstack([NOISE[: len(labels)], np.eye(3)[labels]]) @ params["Dense_0"]["kernel"]
    mean, variance = (hidden.mean(0), hidden.var(0)) if statistics is None else (statistics["mean"], statistics["var"])
    hidden = (hidden - mean) / np.sqrt(variance + 1e-5) * params["BatchNorm_0"]["scale"] + params["BatchNorm_0"]["bias"]
    return np.maximum(hidden, 0) @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"]


def cross_entropy(logits):
    return -np.log(softmax(logits)[np.arange(4), LABELS])


def generator_loss(params, heads, shares):
    z, pairs = generated(params, LABELS), [(i, j) for i in range(4) for j in range(4)]
    diversity = np.exp(-np.mean([np.abs(z[i] - z[j]).mean() * np.mean((NOISE[i] - NOISE[j]) ** 2) for i, j in pairs]))
    if shares is None:
        return cross_entropy(np.mean([z @ head for head in heads], axis=0)).mean() + 0.5 * diversity
    fits = [share[LABELS] * cross_entropy(z @ head) for head, share in zip(heads, shares, strict=True)]
    return np.sum(fits, axis=0).mean() + 0.5 * diversity


def numerical_gradient(function, tree):
    leaves, structure = jax.tree.flatten(tree)
    gradient = [np.zeros_like(leaf) for leaf in leaves]
    for leaf, slopes in zip(leaves, gradient, strict=True):
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-6
            slopes[index] = function(tree)
            leaf[index] -= 1e-6
            slopes[index] = (slopes[index] - function(tree)) / 1e-6
    return structure.unflatten(gradient)


def in_numpy(tree):
    return jax.tree.map(lambda leaf: np.array(leaf, float), tree)


@pytest.mark.usefixtures("_fixed_draws")
@pytest.mark.parametrize(
    ("ensemble", "matching_weight", "labels"), [("logits", 0, "prior"), ("by_label", 3, "uniform")]
)
def test_two_rounds_match_numpy(ensemble, matching_weight, labels):
    options = {"ensemble": ensemble, "matching_weight": matching_weight, "labels": labels, "diversity_weight": 0.5}
    algorithm = algorithms.fedgen(TASK, RATE, generated_weight=2.0, term_decay=0.5, **options, **SMALL)
    start, cohort = algorithm.init(KEY, DATA), [0, 1, 2]
    first = play(algorithm, DATA, [cohort], start)

    # The first round is FedAvg's, and the generator's first step of Adam has moments that show its gradient.
    returned = [sgd_step(first_weights(2), CLIENTS[k], RATE) for k in cohort]
    w, before = average(returned, SIZES[cohort]), in_numpy(start.server["generator"]["params"])
    shares = None if ensemble == "logits" else (1 + COUNTS[cohort]) / (1 + COUNTS[cohort]).sum(axis=0)
    heads = [model["head"] for model in returned]
    gradient = numerical_gradient(lambda params: generator_loss(params, heads, shares), before)
    gradient = jax.tree.map(lambda g, p: g + 0.01 * p, gradient, before)
    assert_close(first.params, w)
    assert_close(first.metrics["generator_loss"], generator_loss(before, heads, shares))
    assert_close(first.server["generator_moments"].mu, jax.tree.map(lambda g: g / 10, gradient))
    after = first.server["generator"]["params"]["Dense_0"]["kernel"]
    assert_close(after, before["Dense_0"]["kernel"] - 3e-4 * np.sign(gradient["Dense_0"]["kernel"]))
    assert_close(first.server["prior"], COUNTS[cohort].sum(0) / 14 if labels == "prior" else np.full(3, 1 / 3))

    variables = in_numpy(first.server["generator"])
    params, statistics = variables["params"], variables["batch_stats"]["BatchNorm_0"]

    def local_step(client):
        target = softmax(generated(params, client["y"], statistics) @ w["head"])
        errors = label_errors(w, client) + matching_weight / 2 * (softmax(logits_of(w, client["x"])) - target)
        gradient, z = backward(w, client["x"], errors), generated(params, LABELS, statistics)
        gradient["head"] += 2.0 / 2 * z.T @ (softmax(z @ w["head"]) - np.eye(3)[LABELS]) / 4
        return moved(w, gradient, RATE)

    second = play(algorithm, DATA, [[1, 2, 3]], first).params
    assert_close(second, average([local_step(client) for client in CLIENTS[1:]], SIZES[1:]))
    assert distance(second, average([sgd_step(w, client, RATE) for client in CLIENTS[1:]], SIZES[1:])) > 0.01


def test_without_its_terms_it_is_fedavg():
    cohorts = [[0, 1], [3, 2]]
    ours = play(algorithms.fedgen(TASK, RATE, generated_weight=0.0, **SMALL), DATA, cohorts, batch_size=3)
    assert_close(ours.params, play(algorithms.fedavg(TASK, RATE), DATA, cohorts, batch_size=3).params, 1e-6)


def test_the_generated_term_moves_only_the_head_and_only_in_the_first_steps():
    algorithm = algorithms.fedgen(TASK, RATE, generated_steps=1, **SMALL)
    state, step = algorithm.init(KEY, DATA).with_server(prior=np.float32([0.5, 0, 0.5])), jax.jit(algorithm.step)
    first = step(algorithm.local_init(state, 0, KEY), CLIENTS[0])
    plain = sgd_step(first_weights(2), CLIENTS[0], RATE)
    assert_close(first.params["body"], plain["body"])
    assert distance(first.params["head"], plain["head"]) > 0.01
    assert_close(step(first, CLIENTS[0]).params, sgd_step(in_numpy(first.params), CLIENTS[0], RATE))


def test_labels_follow_the_prior():
    drawn = Generator((), "normal", 1, 4000, 1, 0, 0).draw_labels(KEY, np.float32([0, 0.75, 0, 0.25]))
    counts = np.bincount(drawn, minlength=4)
    assert counts[0] == counts[2] == 0
    assert abs(counts[1] - 3000) < 120


def test_the_diversity_loss_is_one_for_constant_features_and_falls_as_they_spread():
    losses = [float(jax.jit(diversity_loss)(spread * NOISE, NOISE)) for spread in (0.0, 1.0, 2.0)]
    assert 1 == losses[0] > losses[1] > losses[2] > 0


def test_with_head_only_bodies_stay_with_their_clients():
    algorithm = algorithms.fedgen(TASK, RATE, head_only=True, generated_weight=0.0, **SMALL)
    state, own = play(algorithm, DATA, [[0, 1], [1, 2]]), [first_weights(2)] * 4
    for cohort in ([0, 1], [1, 2]):
        own = [sgd_step(w, CLIENTS[k], RATE) if k in cohort else w for k, w in enumerate(own)]
        head = average([own[k] for k in cohort], SIZES[cohort])["head"]
        own = [{**w, "head": head} for w in own]
    assert_close([algorithm.client_model(state, k, DATA, KEY) for k in range(4)], own)
    assert algorithm.global_model(state) is None
    head_and_counts = 4 * (2 * 3 + 3)
    assert int(state.metrics["bytes_up"]) == 2 * head_and_counts
    assert int(state.metrics["bytes_down"]) == 2 * (head_and_counts + size_in_bytes(state.server["generator"]))


def test_private_model_state_is_not_averaged():
    algorithm = algorithms.fedgen(fj.classification(Awkward()), private_model_state=True, **SMALL)
    state = play(algorithm, DATA, [[0, 1], [0, 3]], batch_size=4)
    own = [algorithm.client_model(state, k, DATA, KEY) for k in range(4)]
    assert [model["counters"]["calls"] for model in own] == [4, 1, 0, 3]
    assert distance(own[0]["params"], own[2]["params"]) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"generated_batch_size": 1},
        {"generator_hidden": [0]},
        {"ensemble": "mean"},
        {"aggregator": aggregators.median()},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(fj.UsageError, match=next(iter(options))):
        algorithms.fedgen(TASK, **options)
