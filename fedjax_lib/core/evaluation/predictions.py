"""Scores that are no mean over examples, and so need the predictions one by one: ROC AUC, average precision and R²."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.base.types import Array, Batch, PyTree
from fedjax_lib.core.tasks.task import Task, as_logits
from fedjax_lib.errors import UsageError

RANKING: Final = ("auc", "average_precision")
REGRESSION = ("r2", "rmse", "mae")
MOST_PREDICTIONS = 2**28


class Predictions(NamedTuple):
    """One row an example, or a pixel of one, and one column a class or an output."""

    outputs: jax.Array
    targets: jax.Array
    counted: jax.Array


def predictions_of(task: Task, model: PyTree, batch: Batch, ranking: bool) -> Predictions:
    """Those of a batch, with the axes example, pixel and column. For `ranking`, each class stands against the rest."""
    outputs = task.infer("predict", model, batch)
    if not isinstance(outputs, jax.Array) or "y" not in batch:
        raise UsageError('These scores need a task that predicts one array, and targets in batch["y"].')
    predictions = _against_the_rest(task, outputs, batch["y"]) if ranking else _amounts(task, outputs, batch["y"])
    outputs, targets, counted = (each.reshape(len(each), -1, each.shape[-1]) for each in predictions)
    return Predictions(outputs, targets, counted & batch["mask"][:, None, None])


@partial(jax.jit, static_argnums=(0, 3))
def prediction_scores(
    names: tuple[str, ...], predictions: Predictions, groups: jax.Array, count: int, scale: Array | None
) -> dict[str, jax.Array]:
    """Each of the named scores within each of `count` groups of examples, as the mean over the columns that have one.

    It is NaN where none has, as in a group of one class. `scale` turns an error into the label's units.
    """
    groups = jnp.repeat(groups, predictions.outputs.shape[1])
    columns = Predictions(*(each.reshape(len(groups), -1).T for each in predictions))
    score = _errors if set(names) <= set(REGRESSION) else _ranking

    def of_column(column: Predictions) -> dict[str, jax.Array]:
        return score(column, jnp.where(column.counted, groups, count), count)

    scores = jax.lax.map(of_column, columns)
    if "rmse" in scores:
        units = 1 if scale is None else jnp.reshape(scale, (-1, 1))
        scores["mae"] *= units
        scores["rmse"] *= units**2
    means = {name: jnp.nanmean(scores[name], axis=0) for name in names}
    return {name: jnp.sqrt(mean) if name == "rmse" else mean for name, mean in means.items()}


def _against_the_rest(task: Task, outputs: jax.Array, labels: jax.Array) -> Predictions:
    if task.kind == "multilabel":
        labels = labels.reshape(outputs.shape)
        return Predictions(outputs, labels > 0.5, task.counted(labels))
    logits = as_logits(outputs)
    true, counted = task.classes_in(labels, logits)
    targets = jax.nn.one_hot(true, logits.shape[-1], dtype=bool)
    if logits.shape[-1] == 2:  # The margin keeps its order where a probability would be rounded to 1.
        return Predictions(logits[..., 1:] - logits[..., :1], targets[..., 1:], counted[..., None])
    return Predictions(jax.nn.log_softmax(logits), targets, jnp.broadcast_to(counted[..., None], targets.shape))


def _amounts(task: Task, outputs: jax.Array, targets: jax.Array) -> Predictions:
    if targets.size != outputs.size or task.kind not in ("regression", None):
        raise UsageError('r2, rmse and mae score a regression, with one amount an output in batch["y"].')
    outputs = outputs.reshape(len(outputs), -1)
    return Predictions(outputs, targets.reshape(outputs.shape).astype(outputs.dtype), jnp.ones(outputs.shape, bool))


def _summing(groups: jax.Array, count: int) -> Callable[[jax.Array], jax.Array]:
    """The sum of some values within each group. The group `count` holds what does not count."""
    return lambda values: add_at(jnp.zeros(count, float), groups, jnp.where(groups < count, values, 0).astype(float))


def _errors(column: Predictions, groups: jax.Array, count: int) -> dict[str, jax.Array]:
    total = _summing(groups, count)
    sizes = total(jnp.ones(len(groups)))
    errors = column.outputs - column.targets
    deviations = column.targets - trees.take(total(column.targets) / sizes, groups)
    squares = total(errors**2)
    spread = total(deviations**2)
    # The mean of equal targets may be off by its rounding, which must not pass for their spread.
    varies = spread > jnp.finfo(spread.dtype).eps ** 2 * 16 * total(column.targets**2)
    return {
        "r2": jnp.where(varies, 1 - trees.safe_divide(squares, spread), jnp.nan),
        "rmse": squares / sizes,
        "mae": total(jnp.abs(errors)) / sizes,
    }


def _ranking(column: Predictions, groups: jax.Array, count: int) -> dict[str, jax.Array]:
    """Exact, by one sort. Equal outputs share a threshold, as in scikit-learn."""
    outputs = jax.lax.stop_gradient(column.outputs) + 0.0  # A sort would tell -0 from 0.
    groups, outputs, positive = jax.lax.sort((groups, outputs, column.targets), num_keys=2)
    new_group = jnp.append(True, groups[1:] != groups[:-1])
    group_start, group_end = _runs(new_group)
    tie_start, tie_end = _runs(new_group | jnp.append(True, outputs[1:] != outputs[:-1]))
    earlier = jnp.append(0, jnp.cumsum(positive, dtype=jnp.int32))

    def positives(start: jax.Array, end: jax.Array) -> jax.Array:
        return earlier[end] - earlier[start]

    def negatives(start: jax.Array, end: jax.Array) -> jax.Array:
        return end - start - positives(start, end)

    beaten = negatives(group_start, tie_start) + negatives(tie_start, tie_end) / 2
    precision = positives(tie_start, group_end) / (group_end - tie_start)
    total = _summing(groups, count)
    found = total(positive)
    is_defined = (found > 0) & (total(~positive) > 0) & (total(jnp.isnan(outputs)) == 0)
    shares = {"auc": trees.safe_divide(beaten, negatives(group_start, group_end)), "average_precision": precision}
    return {name: jnp.where(is_defined, total(positive * share) / found, jnp.nan) for name, share in shares.items()}


def _runs(starts_here: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each place, where its run begins, and where the next one does."""
    places = jnp.arange(len(starts_here), dtype=jnp.int32)
    following = jnp.append(jnp.where(starts_here, places, len(places))[1:], len(places))
    return jax.lax.cummax(jnp.where(starts_here, places, 0)), jax.lax.cummin(following, reverse=True)
