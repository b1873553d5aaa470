"""A classifier of two matrices, as a plain task and again in NumPy."""

import jax
import numpy as np
import optax
from problems import labelled_clients

import fedjax_lib as fj
from fedjax_lib import datasets

CLIENTS = labelled_clients((7, 2, 5, 9))
SIZES = np.array([len(client["y"]) for client in CLIENTS])
DATA = datasets.from_clients(CLIENTS, test=labelled_clients((6, 5, 4, 7), seed=1))


def first_weights(width):
    rng = np.random.default_rng(width)
    return {"body": rng.normal(size=(4, width)) / 2, "head": rng.normal(size=(width, 3)) / 2}


def two_layers(width=2, dtype="float32"):
    """Features `x @ body`, and logits `features @ head`."""

    def features(w, batch):
        return batch["x"] @ w["body"]

    def predict(w, batch):
        return features(w, batch) @ w["head"]

    def loss(w, batch, key):
        logits = predict(w, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return fj.Forward(losses, outputs=logits, features=features(w, batch))

    return fj.Task(
        init=lambda key, batch: jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, dtype), first_weights(width)),
        loss=loss,
        predict=predict,
        features=features,
        head=lambda w, features, batch: features @ w["head"],
        metrics=lambda w, batch: {"accuracy": predict(w, batch).argmax(axis=-1) == batch["y"]},
    )


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def logits_of(w, x):
    return x @ w["body"] @ w["head"]


def backward(w, x, to_logits, to_features=0):
    """The gradient of a mean loss, from each row's gradients in its logits and its features."""
    return {
        "body": x.T @ (to_logits @ w["head"].T + to_features) / len(x),
        "head": (x @ w["body"]).T @ to_logits / len(x),
    }


def label_errors(w, client):
    return softmax(logits_of(w, client["x"])) - np.eye(3)[client["y"]]


def moved(w, direction, rate):
    return {name: w[name] - rate * direction[name] for name in w}


def sgd_step(w, client, rate):
    return moved(w, backward(w, client["x"], label_errors(w, client)), rate)


def average(models, weights):
    return {name: np.average([w[name] for w in models], axis=0, weights=weights) for name in models[0]}
