"""FedProto against NumPy, and its identities."""

import jax
import numpy as np
import pytest
from problems import KEY, Awkward, assert_close, distance, play
from two_layers import CLIENTS, DATA, backward, first_weights, label_errors, logits_of, moved, sgd_step, two_layers

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets

TASK, RATE, LAM = two_layers(), 0.3, 2.0
COHORTS = [[1], [0, 1], [2, 3], [1]]


def reference(cohorts, uniform=False):
    own, prototypes = [first_weights(2)] * 4, {}
    for cohort in cohorts:
        reports = {}
        for k in cohort:
            x, y = CLIENTS[k]["x"], CLIENTS[k]["y"]
            errors = np.array([f - prototypes.get(c, f) for f, c in zip(x @ own[k]["body"], y, strict=True)])
            pull = LAM * 2 * errors / errors.shape[1]
            own[k] = moved(own[k], backward(own[k], x, label_errors(own[k], CLIENTS[k]), pull), RATE)
            for c in set(y):
                reports.setdefault(c, []).append(((x[y == c] @ own[k]["body"]).mean(0), 1 if uniform else sum(y == c)))
        for c, pairs in reports.items():
            prototypes[c] = np.average([mean for mean, _ in pairs], axis=0, weights=[count for _, count in pairs])
    return own, np.array([prototypes[c] for c in range(3)])


def trained(algorithm, cohorts):
    """Cohorts are padded to one size, so that they share a program."""
    state = algorithm.init(KEY, DATA)
    for clients in cohorts:
        cohort = fj.make_cohort(DATA, [0, 1], key=KEY)
        cohort = cohort.replace(clients=np.int32(clients * 2)[:2], present=np.arange(2) < len(clients))
        state = jax.jit(algorithm.round)(state, cohort)
    return state


@pytest.fixture(scope="module")
def algorithm():
    assert len(set(CLIENTS[1]["y"])) < 3
    return algorithms.fedproto(TASK, RATE, lam=LAM)


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_rounds_match_numpy(weighting):
    state = trained(algorithms.fedproto(TASK, RATE, lam=LAM, weighting=weighting), COHORTS)
    own, prototypes = reference(COHORTS, weighting == "uniform")
    assert_close(state.clients["model"]["params"], jax.tree.map(lambda *rows: np.stack(rows), *own))
    assert_close(state.server["prototypes"].means, prototypes)


def test_a_client_predicts_the_nearest_class_that_it_holds_and_one_that_never_trained_uses_its_head(algorithm):
    cohorts = [[0, 1], [1, 3]]
    scores, (own, prototypes) = fj.evaluate(algorithm, trained(algorithm, cohorts), DATA, key=KEY), reference(cohorts)
    for k, w in enumerate(own):
        test = DATA.test.client(k)
        distances = np.linalg.norm((test["x"] @ w["body"])[:, None] - prototypes, axis=-1)
        nearest = np.where(np.isin(range(3), CLIENTS[k]["y"]), distances, np.inf).argmin(axis=-1)
        by_head = logits_of(w, test["x"]).argmax(axis=-1)
        assert_close(scores["client_accuracy"][k], np.mean((by_head if k == 2 else nearest) == test["y"]))
        assert_close(scores["client_head_accuracy"][k], np.mean(by_head == test["y"]))
    assert distance(scores["client_accuracy"], scores["client_head_accuracy"]) > 0


def test_only_the_classes_held_go_up_and_no_weights_travel(algorithm):
    metrics = trained(algorithm, [[0, 1]]).metrics
    held = len(set(CLIENTS[0]["y"])) + len(set(CLIENTS[1]["y"]))
    assert (int(metrics["bytes_up"]), int(metrics["bytes_down"])) == (held * (2 * 4 + 8), 2 * 3 * (2 * 4 + 1))


def test_without_the_term_clients_train_alone():
    task, options = fj.classification(Awkward()), {"learning_rate": RATE, "momentum": 0.5}
    ours = play(algorithms.fedproto(task, lam=0.0, **options), DATA, [[0, 1], [3, 0]], batch_size=3)
    alone = play(algorithms.local(task, **options), DATA, [[0, 1], [3, 0]], batch_size=3)
    assert_close(ours.clients["model"], alone.clients["model"])


def test_with_one_embedding_the_prototypes_are_the_pooled_class_means():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(120, 4)).astype(np.float32), rng.integers(3, size=120)
    data = datasets.from_flat({"x": x, "y": y}, [75, 40, 5])
    state = play(algorithms.fedproto(TASK, 0.0), data, [[0, 1, 2]], batch_size=4)
    expected = [x[y == c].mean(axis=0) @ first_weights(2)["body"] for c in range(3)]
    assert_close(state.server["prototypes"].means, np.array(expected))


def test_the_last_epochs_embeddings_are_those_before_its_steps():
    state = play(algorithms.fedproto(TASK, RATE, embeddings="last_epoch"), DATA, [[3]], epochs=2)
    x, y = CLIENTS[3]["x"], CLIENTS[3]["y"]
    body = sgd_step(first_weights(2), CLIENTS[3], RATE)["body"]
    assert_close(state.server["prototypes"].means, np.array([x[y == c].mean(axis=0) @ body for c in range(3)]))


def test_features_of_different_sizes_are_refused():
    with pytest.raises(fj.UsageError, match=r"features must have one shape; got \[\(2,\), \(3,\)\]"):
        algorithms.fedproto([TASK, two_layers(3)]).init(KEY, DATA)
