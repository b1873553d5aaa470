"""Classification, regression and next-token prediction with any Flax module.

The module is called on `batch["x"]`, and `batch["y"]` is the target. It learns its mode from an argument
or a field named `train`, `training`, `is_training`, `deterministic` or `use_running_average`. Its Dropout
layers get fresh keys, and its BatchNorm layers never see padding.

`head` names the first layer of its head, by its path such as "classifier" or "block/Dense_0". That layer's input
is the features. By default it is the layer called "head", or else the last dense layer.
"""

import dataclasses
from collections.abc import Callable
from typing import TypedDict, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from fedjax_lib.core import kernels
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Array, Batch, Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.tasks.features import Cut
from fedjax_lib.core.tasks.linen import linen_network
from fedjax_lib.core.tasks.logits import require_logits
from fedjax_lib.core.tasks.network import Adapter
from fedjax_lib.core.tasks.task import Forward, Task, Weighted, as_logits
from fedjax_lib.errors import UsageError

Scores = Callable[[jax.Array, jax.Array], dict[str, jax.Array | Weighted]]
"""From outputs and targets to scores by name, among them the "loss" that is trained on."""
# A prime, which the length of no other axis is likely to be a multiple of.
_TRIAL_ROWS = 251


class TaskOptions(TypedDict, total=False):
    """See `Task`."""

    augment: Callable[[Batch, Key], Batch] | None
    convolution: kernels.Strategy
    compute_dtype: DTypeLike | None


def classification(module: object, *, head: str | None = None, **options: Unpack[TaskOptions]) -> Task:
    """Cross-entropy between the module's logits and integer labels. Scores: "accuracy" and "loss".

    A module with a single output is a binary classifier. One that ends in a sigmoid or a softmax is refused.
    Labels with further axes, as in segmentation,
    are averaged over them.
    """

    def scores(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array | Weighted]:
        losses, hits = _label_scores(logits, labels)
        return {"loss": _mean_per_example(losses), "accuracy": _mean_per_example(hits)}

    return _task(module, head, scores, _labels_check(ignored=None), options)


def regression(module: object, *, head: str | None = None, **options: Unpack[TaskOptions]) -> Task:
    """Squared error, averaged over the outputs. Scores: "loss" and "absolute_error"."""

    def scores(outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array | Weighted]:
        if [n for n in outputs.shape[1:] if n != 1] != [n for n in targets.shape[1:] if n != 1]:
            raise UsageError(f'The model gives shape {outputs.shape} for a batch["y"] of {targets.shape}.')
        errors = outputs - targets.reshape(outputs.shape)
        return {"loss": _mean_per_example(errors**2), "absolute_error": _mean_per_example(jnp.abs(errors))}

    def check(task: Task, data: FederatedData) -> None:
        _check_fields(task, data, ("x", "y"))
        _traced_outputs(task, data)

    return _task(module, head, scores, check, options)


def next_token(
    module: object, *, pad_id: int | None = None, head: str | None = None, **options: Unpack[TaskOptions]
) -> Task:
    """Cross-entropy of each next token, for a causal module from (batch, time) ids to logits.

    `batch["y"]` holds the next tokens. Without it, `batch["x"]` is shifted by one to make them. Targets equal
    to `pad_id` are skipped. Training weighs sequences equally, while the scores "accuracy" and "loss" (the
    log of the perplexity) weigh tokens equally.
    """

    def scores(logits: jax.Array, tokens: jax.Array) -> dict[str, jax.Array | Weighted]:
        counted = jnp.ones(tokens.shape, bool) if pad_id is None else tokens != pad_id
        losses, hits = _label_scores(logits, jnp.where(counted, tokens, 0))
        count = counted.sum(axis=-1)
        return {
            name: Weighted(trees.safe_divide(jnp.sum(values, axis=-1, where=counted), count), count)
            for name, values in {"loss": losses, "accuracy": hits}.items()
        }

    def shifted(batch: Batch) -> tuple[PyTree, jax.Array]:
        return (batch["x"], batch["y"]) if "y" in batch else (batch["x"][:, :-1], batch["x"][:, 1:])

    task = _task(module, head, scores, _labels_check(pad_id, fallback="x"), options, shifted)
    return dataclasses.replace(task, pad_id=pad_id)


def _task(
    module: object,
    head: str | None,
    scores: Scores,
    check: Callable[[Task, FederatedData], None],
    options: TaskOptions,
    unpack: Callable[[Batch], tuple[PyTree, jax.Array]] = lambda batch: (batch["x"], batch["y"]),
) -> Task:
    network = _network(module, head)
    cut = Cut(network, head)

    def init(key: Key, batch: Batch) -> PyTree:
        return network.init(key, unpack(batch)[0])

    def loss(model: PyTree, batch: Batch, key: Key) -> Forward:
        x, y = unpack(batch)
        outputs, model_state, features = cut.forward(model, x, batch.get("mask"), key)
        if not isinstance(outputs, jax.Array):
            raise UsageError(
                f"The module must return one array; got a {type(outputs).__name__}. Wrap it, or use fj.Task."
            )
        losses = scores(trees.widen(outputs), y)["loss"]
        return Forward(losses.values if isinstance(losses, Weighted) else losses, model_state, outputs, features)

    def predict(model: PyTree, batch: Batch) -> jax.Array:
        return cut.forward(model, batch["x"], batch.get("mask"), None)[0]

    def features(model: PyTree, batch: Batch) -> jax.Array:
        return cut.features(model, batch["x"], batch.get("mask"))

    def apply_head(model: PyTree, features: jax.Array, batch: Batch) -> jax.Array:
        return cut.head(model, features, batch["x"])

    def metrics(model: PyTree, batch: Batch) -> dict[str, jax.Array | Weighted]:
        return criterion(predict(model, {**batch, "x": unpack(batch)[0]}), batch)

    def criterion(outputs: jax.Array, batch: Batch) -> dict[str, jax.Array | Weighted]:
        return scores(trees.widen(outputs), unpack(batch)[1])

    functions = init, loss, predict, features, apply_head, metrics
    return Task(*functions, layout=network.layout, check=check, criterion=criterion, **options)


def _network(module: object, head: str | None) -> Adapter:
    if isinstance(module, nn.Module):
        return linen_network(module)
    from flax import nnx  # Slow to import, and most users never need it.

    from fedjax_lib.core.tasks.nnx import nnx_network

    if not isinstance(module, nnx.Module):
        raise UsageError(
            f"module must be an instance of a flax.linen or flax.nnx Module; got {module!r:.60}. "
            "For plain functions use fj.Task(init=..., loss=...)."
        )
    return nnx_network(module, head)


def _label_scores(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cross-entropy of each label, and whether it has the highest logit."""
    logits = as_logits(logits)
    if labels.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        raise UsageError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}; got "
            f"{labels.shape}. If the labels are one-hot, take their argmax."
        )
    labels = labels.reshape(logits.shape[:-1]).astype(jnp.int32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses, (logits.argmax(axis=-1) == labels).astype(logits.dtype)


def _mean_per_example(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).mean(axis=1)


def _check_fields(task: Task, data: FederatedData, needed: tuple[str, ...]) -> None:
    fields = set(jax.eval_shape(data.sample)) - {"mask"}
    if not fields.issuperset(needed):
        raise UsageError(f"This task reads the fields {list(needed)}, and the data has {sorted(fields)}.")


def _traced_outputs(task: Task, data: FederatedData) -> Jaxpr:
    """The program of a training pass's outputs. Its batch shows a BatchNorm that has other than examples first."""

    def outputs(key: Key, sample: Batch) -> jax.Array:
        rows = {name: field for name, field in sample.items() if name != "parties"}
        batch = {**sample, **jax.tree.map(lambda field: field.repeat(_TRIAL_ROWS, axis=0), rows)}
        return cast(Forward, task.loss(task.init(key, sample), batch, key)).outputs

    return jax.make_jaxpr(outputs)(jax.random.key(0), data.sample()).jaxpr


def _labels_check(ignored: int | None, fallback: str = "y") -> Callable[[Task, FederatedData], None]:
    """A label out of range would not fail on the device. It would quietly spoil training."""

    def check(task: Task, data: FederatedData) -> None:
        _check_fields(task, data, ("x", fallback))
        field = "y" if "y" in data.train.examples else fallback
        require_logits(traced := _traced_outputs(task, data))
        classes = jax.eval_shape(as_logits, traced.outvars[0].aval).shape[-1]
        for name, split in data.splits().items():
            if field not in split.examples or checks.is_traced(split.examples[field]):
                continue
            labels = _local_values(split.examples[field])
            wrong = labels[((labels < 0) | (labels >= classes) | (labels % 1 != 0)) & (labels != ignored)]
            if wrong.size:
                raise UsageError(
                    f"The {name} data has the label {wrong.flat[0]}, but the model's labels are the whole numbers "
                    f"from 0 to {classes - 1}. Give it one output a class, and number the classes from 0."
                )

    return check


def _local_values(column: Array) -> np.ndarray:
    """What this process holds of an array that may be sharded over several."""
    if isinstance(column, jax.Array):
        return np.concatenate([shard.data for shard in column.addressable_shards], axis=None)
    return np.asarray(column)
