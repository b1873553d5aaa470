"""What this family needs to know about a classifier, and the arithmetic that it shares."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import trees

ADAM = optax.scale_by_adam(eps=0.0, eps_root=1e-16)
"""Adam's direction, with its 1e-8 under the root, where it keeps hypergradients finite at a gradient of zero."""
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def memberships(batch: fj.Batch, classes: int) -> jax.Array:
    """A row an example with a 1 for its class. The rows of padding are zero."""
    return jax.nn.one_hot(fj.labels_of(batch), classes, dtype=jnp.int32) * batch["mask"][:, None]


def shares_of(weights: jax.Array) -> jax.Array:
    """`weights` divided by their sum along the first axis; zeros stay zeros."""
    return trees.safe_divide(weights, weights.sum(axis=0)).astype(float)


def divergence(target: jax.Array, logits: jax.Array) -> jax.Array:
    """`KL(target || softmax(logits))` for each row."""
    # The target's entropy moves no model, and its slope is infinite at a probability of zero.
    entropy = jax.scipy.special.entr(jax.lax.stop_gradient(target)).sum(axis=-1)
    return optax.softmax_cross_entropy(logits, target) - entropy


def output_shape(tasks: Sequence[fj.Task], sample: fj.Batch) -> tuple[int, ...]:
    """The shape of one example's logits, after refusing tasks that are not classifiers of the same classes."""
    return _common_shape(tasks, sample, "predict", "outputs")


def classes_and_features(tasks: Sequence[fj.Task], sample: fj.Batch) -> tuple[int, tuple[int, ...]]:
    """The number of classes and the shape of one example's features, on which the tasks must agree."""
    *positions, classes = output_shape(tasks, sample)
    if positions or "y" not in sample:
        raise fj.UsageError('This method needs one class label an example, in the field "y".')
    return classes, _common_shape(tasks, sample, "features", "features")


def _common_shape(
    tasks: Sequence[fj.Task], sample: fj.Batch, function: Literal["predict", "features"], field: str
) -> tuple[int, ...]:
    def example(task: fj.Task, key: jax.Array) -> jax.Array:
        model = task.init(key, sample)
        if task.metrics is not None and "accuracy" not in task.scores(model, sample, key):
            raise fj.UsageError(
                'This method is for classifiers, and the task has no "accuracy". Use fj.classification.'
            )
        inferred = task.infer(function, model, sample)
        trained = getattr(task.forward(model, sample, key), field)
        if trained is None or trained.shape != inferred.shape:
            raise fj.UsageError(
                f"This method needs the task's loss to return fj.Forward(losses, {field}=...), with {field} "
                f"of the shape that its {function} returns."
            )
        return (fj.as_logits(inferred) if field == "outputs" else inferred)[0]

    shapes = [jax.eval_shape(lambda task=task: example(task, jax.random.key(0))).shape for task in tasks]
    if len(set(shapes)) > 1:
        raise fj.UsageError(
            f"The architectures' {field} must have one shape; got {shapes}. Give them equal widths there."
        )
    return shapes[0]
