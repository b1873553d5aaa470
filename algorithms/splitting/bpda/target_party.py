"""The party that adapts a model to its own unlabelled examples, and the two losses that it trains on."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.distillation._common import ADAM, divergence


def target_examples(data: fj.FederatedData, name: str = "train") -> fj.FederatedData:
    """A split's examples of the held-out clients, or else of all, as the training examples of a single client."""
    split = data.split(name)
    bounds = jnp.stack([split.offsets[data.participants if data.held_out else 0], split.offsets[-1]])
    largest = min(split.num_examples, (data.held_out or data.num_clients) * split.largest)
    return data.pooled().replace(train=split.replace(offsets=bounds, largest=largest))


def answered(x: jax.Array, answers: jax.Array) -> fj.FederatedData:
    """Inputs and the sources' answers to them, likewise."""
    split = fj.Split({"x": x, "answers": answers}, jnp.array([0, len(x)], jnp.int32), len(x), len(x))
    return fj.FederatedData(split, None, None, {}, 1)


def random_batch(examples: fj.FederatedData, work: fj.Work, key: fj.Key) -> fj.Batch:
    split = examples.train
    size = split.size_of(0)
    positions = jnp.arange(work.rows(split), dtype=jnp.int32)
    chosen = fj.permute(key, jnp.where(positions < size, positions, 0), size)
    return examples.batch(split, examples.first_row(split, 0) + chosen, positions < size)


def with_blank_labels(batch: fj.Batch) -> fj.Batch:
    """A classifier's training pass reads labels, even where nothing reads its loss."""
    return {**batch, "y": jnp.zeros(len(batch["x"]), jnp.int32)}


def needing_no_labels(task: fj.Task) -> fj.Task:
    """`task`, for data that may have no field "y"."""

    def check(_: fj.Task, data: fj.FederatedData) -> None:
        if task.check is not None and "y" in data.example:
            task.check(task, data)

    return dataclasses.replace(
        task,
        init=lambda key, batch: task.init(key, with_blank_labels(batch) | batch),
        loss=lambda model, batch, key: task.loss(model, with_blank_labels(batch) | batch, key),
        check=check,
    )


def distilling(task: fj.Task, rate: fj.Scalar) -> fj.Solver:
    """Adam on `KL(batch["answers"] || q)`."""
    return _training(task, rate, lambda logits, batch: divergence(batch["answers"], logits), lambda model, _: model)


def refining(task: fj.Task, rate: fj.Scalar) -> fj.Solver:
    """Adam on `mean Ent(q) - Ent(mean q)`, with the head frozen."""

    def head_frozen(model: fj.PyTree, batch: fj.Batch) -> fj.PyTree:
        parts = task.split(model)
        in_head = task.in_head(model, batch)
        params = jax.tree.map(lambda frozen, leaf: trees.held(leaf) if frozen else leaf, in_head, parts.params)
        return task.join(parts.replace(params=params))

    return _training(task, rate, lambda logits, batch: indecision(logits, batch["mask"]), head_frozen)


def indecision(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Each row's entropy, less that of the real rows' mean prediction. It is least for sure and varied predictions."""
    log_q = jax.nn.log_softmax(logits)
    log_mean = jax.nn.logsumexp(log_q, axis=0, where=mask[:, None]) - jnp.log(mask.sum())
    return jnp.sum(jnp.exp(log_mean) * log_mean) - jnp.sum(jnp.exp(log_q) * log_q, axis=-1)


def _training(
    task: fj.Task,
    rate: fj.Scalar,
    losses: Callable[[jax.Array, fj.Batch], jax.Array],
    prepared: Callable[[fj.PyTree, fj.Batch], fj.PyTree],
) -> fj.Solver:
    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward:
        forward = task.loss(prepared(model, batch), with_blank_labels(batch), key)
        assert isinstance(forward, fj.Forward)  # `classes_and_features` has refused any other task.
        return forward.replace(losses=losses(fj.as_logits(forward.outputs), batch))

    return fj.local_solver(dataclasses.replace(task, loss=loss), rate, optimizer=adam)


def adam(rate: fj.Scalar) -> optax.GradientTransformation:
    return optax.chain(ADAM, optax.scale_by_learning_rate(rate))
