"""The mean features of classes, and the classifier that predicts with them."""

import dataclasses
import math

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.distillation._common import classes_and_features

_RULED_OUT = -1e30
_COUNT_AND_CLASS_BYTES = 8


class Prototypes(fj.Record):
    """A row of `means` for each class, which is `valid` once someone has reported that class."""

    means: jax.Array
    valid: jax.Array

    @classmethod
    def none(cls, classes: int, features: int) -> "Prototypes":
        return cls(jnp.zeros((classes, features), float), jnp.zeros(classes, bool))

    def updated(self, reported: "ClassSums") -> "Prototypes":
        """A class that nobody reported keeps its prototype."""
        fresh = reported.counts > 0
        return Prototypes(jnp.where(fresh[:, None], reported.means, self.means), self.valid | fresh)

    def among(self, classes: jax.Array) -> "Prototypes":
        return self.replace(valid=self.valid & classes)


class ClassSums(fj.Record):
    """The sum of the features of each class's examples, and their number."""

    sums: jax.Array
    counts: jax.Array

    @classmethod
    def empty(cls, like: Prototypes) -> "ClassSums":
        return cls(jnp.zeros_like(like.means), jnp.zeros(len(like.means), jnp.int32))

    @property
    def means(self) -> jax.Array:
        return trees.safe_divide(self.sums, self.counts[:, None])

    @property
    def wire_bytes(self) -> jax.Array:
        """Only the classes that have examples travel."""
        return jnp.sum(self.counts > 0) * (trees.size_in_bytes(self.sums[0]) + _COUNT_AND_CLASS_BYTES)

    def adding(self, features: jax.Array, memberships: jax.Array) -> "ClassSums":
        rows = features.reshape(len(features), -1).astype(self.sums.dtype)
        sums = jnp.matmul(memberships.T.astype(rows.dtype), rows, precision="highest")
        return trees.add(self, ClassSums(sums, memberships.sum(axis=0)))

    def counting_once(self) -> "ClassSums":
        """As if each class had one example, at its mean."""
        return ClassSums(self.means, jnp.minimum(self.counts, 1))


class PrototypeModel(fj.Record):
    """A model of the underlying task, and the prototypes among which it chooses."""

    network: fj.PyTree
    prototypes: Prototypes


def by_prototypes(task: fj.Task) -> fj.Task:
    """The task of a `PrototypeModel`. It predicts minus the squared distances, or the logits if no class is valid.

    The head's accuracy becomes "head_accuracy", and other scores stay the head's.
    """

    def init(key: fj.Key, batch: fj.Batch) -> PrototypeModel:
        classes, features = classes_and_features([task], batch)
        return PrototypeModel(task.init(key, batch), Prototypes.none(classes, math.prod(features)))

    def loss(model: PrototypeModel, batch: fj.Batch, key: fj.Key) -> jax.Array:
        return task.forward(model.network, batch, key).losses

    def features(model: PrototypeModel, batch: fj.Batch) -> jax.Array:
        return task.infer("features", model.network, batch)

    def logits(model: PrototypeModel, batch: fj.Batch) -> jax.Array:
        return fj.as_logits(task.infer("predict", model.network, batch))

    def predict(model: PrototypeModel, batch: fj.Batch) -> jax.Array:
        found = features(model, batch)
        prototypes = model.prototypes
        distances = jnp.sum((found.reshape(len(found), 1, -1) - prototypes.means) ** 2, axis=-1)
        nearness = jnp.where(prototypes.valid, -distances, _RULED_OUT)
        return jnp.where(prototypes.valid.any(), nearness, logits(model, batch))

    def metrics(model: PrototypeModel, batch: fj.Batch) -> dict[str, jax.Array]:
        labels = fj.labels_of(batch)
        scores = task.scores(model.network, {"mask": jnp.ones(len(labels), bool), **batch}, jax.random.key(0))
        outputs = {"accuracy": predict(model, batch), "head_accuracy": logits(model, batch)}
        hits = {name: (values.argmax(axis=-1) == labels).astype(float) for name, values in outputs.items()}
        return {name: score.values for name, score in scores.items()} | hits

    def split(model: PrototypeModel) -> tuple[fj.PyTree, fj.PyTree]:
        params, model_state = task.layout.split(model.network)
        return params, PrototypeModel(model_state, model.prototypes)

    def join(params: fj.PyTree, model_state: PrototypeModel) -> PrototypeModel:
        return model_state.replace(network=task.layout.join(params, model_state.network))

    scored = fj.Task(init, loss, predict, features, metrics=metrics, layout=fj.Layout(split, join), kind=task.kind)
    return dataclasses.replace(scored, convolution="native")  # The underlying task has already chosen its kernels.
