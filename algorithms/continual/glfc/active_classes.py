"""A classifier that gains classes without changing shape: it has every output, and masks those not yet introduced."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import trees

_MASKED = -1e9


def one_hot(batch: fj.Batch, active: jax.Array) -> jax.Array:
    return jax.nn.one_hot(fj.labels_of(batch), len(active))


def binary_cross_entropy(logits: jax.Array, targets: jax.Array, active: jax.Array) -> jax.Array:
    """For each example, the mean over the active classes."""
    losses = jnp.where(active, optax.sigmoid_binary_cross_entropy(logits, targets), 0)
    return trees.safe_divide(losses.sum(axis=-1), active.sum())


def with_active_classes(task: fj.Task) -> fj.Task:
    """The task of `{"model": model, "active": one flag a class}`, with binary cross-entropy. All start inactive."""
    task.require("predict", "features", "head")
    task.refuse_special_labels("glfc")

    def init(key: fj.Key, batch: fj.Batch) -> fj.PyTree:
        model = task.init(key, batch)
        shape = task.shapes_of("predict", model, batch).shape
        labels = batch["y"]
        if len(shape) != 2 or shape[1] < 2 or labels.size != len(labels):
            raise fj.UsageError(
                "Classes can arrive only in a classifier with one output a class and one label an example; got "
                f"outputs of shape {shape[1:]} and labels of {labels.shape[1:]}. Use fj.classification."
            )
        return {"model": model, "active": jnp.zeros(shape[1], bool)}

    def masked(model: fj.PyTree, logits: jax.Array) -> jax.Array:
        return jnp.where(model["active"], trees.widen(logits), _MASKED)

    def losses(model: fj.PyTree, logits: jax.Array, batch: fj.Batch) -> jax.Array:
        return binary_cross_entropy(logits, one_hot(batch, model["active"]), model["active"])

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward:
        forward = task.loss(model["model"], batch, key)
        if not isinstance(forward, fj.Forward) or forward.outputs is None:
            raise fj.UsageError(
                "This needs the logits of a training pass. Have the task's loss return Forward(outputs=)."
            )
        logits = masked(model, forward.outputs)
        before = split(model)[1]
        after = before if forward.model_state is None else {**before, "model": forward.model_state}
        return fj.Forward(losses(model, logits, batch), after, logits, forward.features)

    def predict(model: fj.PyTree, batch: fj.Batch) -> jax.Array:
        assert task.predict is not None
        return masked(model, task.predict(model["model"], batch))

    def features(model: fj.PyTree, batch: fj.Batch) -> fj.PyTree:
        assert task.features is not None
        return task.features(model["model"], batch)

    def metrics(model: fj.PyTree, batch: fj.Batch) -> dict[str, jax.Array]:
        logits = predict(model, batch)
        hits = logits.argmax(-1) == fj.labels_of(batch)
        return {"loss": losses(model, logits, batch), "accuracy": hits.astype(float)}

    def split(model: fj.PyTree) -> tuple[fj.PyTree, fj.PyTree]:
        params, model_state = task.layout.split(model["model"])
        return params, {**model, "model": model_state}

    def join(params: fj.PyTree, model_state: fj.PyTree) -> fj.PyTree:
        return {**model_state, "model": task.layout.join(params, model_state["model"])}

    return dataclasses.replace(
        task,
        init=init,
        loss=loss,
        predict=predict,
        features=features,
        head=lambda model, features, batch: masked(model, task.from_features(model["model"], features, batch)),
        metrics=metrics,
        layout=fj.Layout(split, join),
    )
