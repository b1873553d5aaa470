"""Gradient inversion: how much of a simulated client's examples can be rebuilt from what it sends.

Geiping et al., Inverting Gradients, arXiv 2003.14053; Zhao et al., iDLG, arXiv 2001.02610. It measures leakage from
below: a failed reconstruction proves no privacy.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree, Scalar
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.tasks.task import Task, masked_mean
from fedjax_lib.errors import UsageError


def released_change(algorithm: Algorithm, state: State, cohort: Cohort) -> PyTree:
    """The cohort's mean change as it leaves the uplink. After one step of SGD it points against the gradient.

    Under central DP, a cohort of one shows what someone learns who knows all the other clients' changes.
    """
    current = algorithm.at(state)
    cohort = cohort.replace(data=cohort.data.at(state.round)).with_width(current.task)
    return exchange(state, cohort, current.method.request).combined.delta


def read_label(head_gradient: jax.Array) -> jax.Array:
    """One example's label, from the gradient of the last bias, or of the last kernel if its inputs are positive.

    Under cross-entropy only the true class has a negative error.
    """
    return head_gradient.reshape(-1, head_gradient.shape[-1]).sum(axis=0).argmin().astype(jnp.int32)


def read_input(kernel_gradient: jax.Array, bias_gradient: jax.Array) -> jax.Array:
    """One example's input to a dense layer: each column of the kernel's gradient is it, times the bias's gradient."""
    _require_a_gradient(bias_gradient)
    unit = jnp.abs(bias_gradient).argmax()
    return kernel_gradient[:, unit] / bias_gradient[unit]


def invert(
    task: Task,
    model: PyTree,
    gradient: PyTree,
    labels: jax.Array,
    shape: tuple[int, ...],
    *,
    key: Key,
    steps: int = 500,
    restarts: int = 3,
    learning_rate: Scalar = 0.1,
    smoothness: Scalar = 1e-3,
    limits: tuple[float, float] = (0.0, 1.0),
) -> jax.Array:
    """The inputs, one for each label, whose gradient points most nearly the way of `gradient`.

    Args:
        task: The client's task.
        model: The model that it received.
        gradient: Its gradient at any scale, or minus its change.
        labels: Its labels: known, or for one example from `read_label`.
        shape: The shape of one input, as the task sees it.
        key: The source of the starts.
        steps: Steps of Adam. Its rate falls tenfold after 3/8, 5/8 and 7/8 of them.
        restarts: How many random starts are tried. The one that ends with the lowest objective wins.
        learning_rate: Adam's first rate.
        smoothness: The weight of the total variation, if inputs have a height and a width.
        limits: The range of an input's entries.
    """
    checks.count("steps", steps)
    checks.count("restarts", restarts)
    checks.number("learning_rate", learning_rate, above=0)
    checks.number("smoothness", smoothness, at_least=0)
    _require_a_gradient(gradient)

    def objective(x: jax.Array) -> jax.Array:
        roughness = sum(jnp.abs(jnp.diff(x, axis=axis)).mean() for axis in (1, 2) if x.ndim > 2 and x.shape[axis] > 1)
        return mismatch(task, model, gradient, x, labels, key) + smoothness * roughness

    decays = {steps * eighths // 8: 0.1 for eighths in (3, 5, 7)}
    optimizer = optax.adam(optax.piecewise_constant_schedule(learning_rate, decays))

    def attempt(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        (end,) = descend(objective, optimizer, start, steps, limits=limits)
        return end, objective(end)

    ends, scores = jax.lax.map(attempt, jax.random.uniform(key, (restarts, len(labels), *shape), float, *limits))
    return ends[scores.argmin()]


def mismatch(task: Task, model: PyTree, gradient: PyTree, x: jax.Array, labels: jax.Array, key: Key) -> jax.Array:
    """One minus the cosine between `gradient` and that of some examples. No scale changes it, so nor does clipping."""
    parts = task.split(model)
    batch = {"x": x, "y": labels, "mask": jnp.ones(len(x), bool)}

    def loss(params: PyTree) -> jax.Array:
        return masked_mean(task.forward(task.join(parts.replace(params=params)), batch, key).losses, batch)

    with jax.default_matmul_precision("highest"):  # Near a match, the result is a small difference.
        own = jax.grad(loss)(parts.params)
    lengths = trees.safe_sqrt(trees.dot(own, own)) * trees.safe_sqrt(trees.dot(gradient, gradient))
    return 1 - trees.safe_divide(trees.dot(own, gradient), lengths)


def descend(
    objective: Callable[[jax.Array], jax.Array],
    optimizer: optax.GradientTransformation,
    start: jax.Array,
    steps: int,
    kept: int = 1,
    limits: tuple[float, float] | None = None,
) -> jax.Array:
    """The last `kept` iterates of a descent, in no particular order. A step that is not finite is skipped."""

    def iterate(
        index: jax.Array, carry: tuple[jax.Array, optax.OptState, jax.Array]
    ) -> tuple[jax.Array, optax.OptState, jax.Array]:
        sample, state, last = carry
        step, state = optimizer.update(jax.grad(objective)(sample), state, sample)
        sample = jnp.where(trees.all_finite(step), sample + step, sample)
        sample = sample if limits is None else jnp.clip(sample, *limits)
        return sample, state, last.at[index % kept].set(sample)

    return jax.lax.fori_loop(0, steps, iterate, (start, optimizer.init(start), jnp.stack([start] * kept)))[2]


def psnr(recovered: ArrayLike, true: ArrayLike, peak: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Each true input's peak signal-to-noise ratio in decibels, and its recovered input, matched one to one.

    Read it beside the ratio of the data set's mean input, which takes no attack.
    """
    from scipy.optimize import linear_sum_assignment

    recovered = np.asarray(recovered, float)
    true = np.asarray(true, float)
    if recovered.shape != true.shape:
        raise UsageError(f"recovered must have the shape of the true inputs, {true.shape}; got {recovered.shape}.")
    errors = np.square(true[:, None] - recovered).reshape(len(true), len(true), -1).mean(axis=-1)
    ratios = -10 * np.log10(np.maximum(errors / peak**2, 1e-15))  # An exact copy scores 150.
    rows, partners = linear_sum_assignment(ratios, maximize=True)
    return ratios[rows, partners], recovered[partners]


def _require_a_gradient(gradient: PyTree) -> None:
    if not checks.is_traced(gradient) and not any(np.any(leaf) for leaf in jax.tree.leaves(gradient)):
        raise UsageError("The gradient is zero, so nothing can be recovered from it.")
