"""One-hot, ignored and several labels, weights for classes, and inputs that are a dict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from problems import KEY, assert_close, labelled_clients, play

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models, privacy

CLIENTS = labelled_clients((9, 4, 14))
DATA = datasets.from_clients(CLIENTS)
ZERO = {"kernel_init": nn.initializers.zeros}


def trained(task, data=DATA, factory=algorithms.fedavg):
    return play(factory(task, 1.0), data, [range(data.participants)])


def with_labels(change):
    return datasets.from_clients([{**client, "y": change(client["y"])} for client in CLIENTS])


def test_one_hot_labels_train_as_their_classes():
    task = fj.classification(models.Linear(3))
    assert_close(trained(task, with_labels(lambda y: np.eye(3)[y])).params, trained(task).params)


def test_ignored_pixels_count_in_no_loss_and_no_score():
    masks = np.array([[[0, 0], [1, 255]], [[255, 255], [255, 255]]])
    client = {"x": np.ones((2, 2, 2, 1), np.float32), "y": masks}
    data = datasets.from_clients([client], test=[client])
    algorithm = algorithms.fedavg(fj.classification(nn.Dense(2, **ZERO), ignore=255), 1.0)
    scores = fj.evaluate(algorithm, algorithm.init(KEY, data), data, key=KEY, extras=["recall", "auc"])
    assert_close(
        [scores[f"global_{name}"] for name in ("accuracy", "loss", "recall_0", "auc")], [2 / 3, np.log(2), 1, 0.5]
    )
    assert_close(play(algorithm, data, [[0]]).params["bias"], np.array([1, -1]) / 12)


@pytest.mark.parametrize("storage", [lambda data: data, fj.shard])
def test_balanced_weights_are_those_of_the_participants_pooled_labels(storage):
    data = DATA.replace(held_out=1, population=2)
    counts = np.bincount(np.concatenate([client["y"] for client in CLIENTS[:2]]))
    weights = counts.sum() / (3 * counts)
    by_example = [{**client, "example_weight": weights[client["y"]]} for client in CLIENTS[:2]]
    expected = trained(fj.classification(models.Linear(3)), datasets.from_clients(by_example)).params
    for class_weight in ("balanced", weights.tolist(), dict(enumerate(weights))):
        assert_close(
            trained(fj.classification(models.Linear(3), class_weight=class_weight), storage(data)).params, expected
        )


def test_several_labels_train_on_binary_cross_entropy():
    data = datasets.from_clients([{"x": np.ones((4, 1), np.float32), "y": np.array([[1, 0], [0, 0], [0, 1], [0, 1]])}])
    plain = trained(fj.multilabel(nn.Dense(2, **ZERO)), data)
    assert_close((plain.metrics["train_loss"], plain.params["bias"]), (np.log(2), np.array([-1 / 8, 0])))
    for class_weight in ("balanced", [3, 1]):
        assert_close(
            trained(fj.multilabel(nn.Dense(2, **ZERO), class_weight=class_weight), data).params["bias"], np.zeros(2)
        )


class Pair(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(jnp.concatenate([x["readings"], nn.Embed(5, 2)(x["ward"])], axis=-1))


@pytest.mark.parametrize("storage", [lambda data: data, fj.shard, fj.on_host])
def test_inputs_may_be_a_dict(storage):
    clients = [{"x": {"readings": each["x"], "ward": each["y"]}, "y": each["y"]} for each in CLIENTS]
    data = storage(datasets.from_clients(clients, test=clients))
    algorithm = algorithms.fedavg(fj.classification(Pair()), 1.0)
    _, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=30, key=KEY, eval_every=30, devices=1)
    assert history["global_accuracy"][-1] == 1


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        (lambda: fj.classification(nn.Dense(3)), with_labels(lambda y: np.ones((len(y), 3))), "use fj.multilabel"),
        (lambda: fj.classification(nn.Dense(3)), with_labels(lambda y: y - 1), "label -1.*ignore="),
        (lambda: fj.classification(nn.Dense(3), class_weight=[1, 2]), DATA, "2 classes, and the model has 3"),
        (lambda: fj.classification(nn.Dense(3), class_weight={5: 2}), DATA, "6 classes"),
        (lambda: fj.classification(nn.Dense(3), class_weight=[1, -2, 1]), DATA, "at least 0"),
        (lambda: fj.classification(nn.Dense(3), class_weight="balance"), DATA, "balanced"),
        (lambda: fj.classification(nn.Dense(3), ignore="?"), DATA, "whole number"),
        (lambda: fj.multilabel(nn.Dense(3)), DATA, "one output a label"),
        (lambda: fj.multilabel(nn.Dense(3)), with_labels(lambda y: 2 * np.eye(3)[y]), "0 or 1"),
        (lambda: fj.multilabel(nn.Sequential([nn.Dense(3), nn.relu])), with_labels(lambda y: np.eye(3)[y]), "a relu"),
    ],
)
def test_mistakes_are_named(task, data, message):
    with pytest.raises(fj.UsageError, match=message):
        jax.eval_shape(lambda: algorithms.fedavg(task()).init(KEY, data))


def test_weights_that_would_leak_or_be_passed_over_are_refused():
    task = fj.classification(models.MLP(3), class_weight="balanced")
    with pytest.raises(fj.UsageError, match="differential privacy would not cover"):
        algorithms.fedavg(task, uplink=[privacy.central()]).init(KEY, DATA)
    for factory in (algorithms.glfc, algorithms.privatize, algorithms.vertical):
        with pytest.raises(fj.UsageError, match="takes no class weights"):
            factory(task)
