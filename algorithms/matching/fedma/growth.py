"""Run a task's model at other widths than it was made with, and refuse a model that this would change."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.errors import FlaxError

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.matching._common import Chain, predict, read_chain, unsupported
from fedjax_lib.core.tasks.intercept import intercepted

_RESIZABLE = (nn.Dense, nn.Conv, nn.ConvTranspose, nn.Embed, nn.LSTMCell, nn.OptimizedLSTMCell)


def growable(task: fj.Task, spare_units: int) -> fj.Task:
    """`task` for weights of any widths. Its check refuses a model whose units cannot move or gain neighbours."""

    def check(resizable: fj.Task, data: fj.FederatedData) -> None:
        if task.check is not None:
            task.check(resizable, data)
        _require_interchangeable(resizable, jax.eval_shape(data.sample), spare_units)

    return dataclasses.replace(intercepted(task, lambda model, batch: _fit_to_weights), check=check)


def _fit_to_weights(call: Callable[..., Any], args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> Any:
    """A linen layer refuses weights of another width than its `features`, so the running copy is told theirs."""
    # An RNN sizes its carry before it calls its cell.
    layer = context.module.cell if isinstance(context.module, nn.RNN) else context.module
    if isinstance(layer, _RESIZABLE) and layer.scope is not None and (own := layer.variables.get("params")):
        object.__setattr__(layer, "features", jax.tree.leaves(own)[0].shape[-1])
    return call(*args, **kwargs)


def _require_interchangeable(task: fj.Task, batch: fj.Batch, spare_units: int) -> None:
    """What has no weights, such as a skip connection, shows only in the outputs. So units are moved on trial."""
    model = jax.eval_shape(task.init, jax.eval_shape(jax.random.key, 0), batch)
    chain = read_chain(task, model, batch)
    for layer in chain.layers:
        if layer.normalised_by is not None:
            raise unsupported(layer.normalised_by, "normalises")
    model, batch = _at_random((model, batch))
    everywhere = range(len(chain.hidden))
    if _survives_moving(task, chain, everywhere, spare_units, model, batch):
        return
    culprit = next((i for i in everywhere if not _survives_moving(task, chain, [i], spare_units, model, batch)), 0)
    raise unsupported(
        chain.layers[culprit].name,
        "has units whose places matter, as with a skip connection, position-aware neurons or a fixed reshape",
    )


def _survives_moving(
    task: fj.Task, chain: Chain, moved: Collection[int], spare_units: int, model: fj.PyTree, batch: fj.Batch
) -> bool:
    """Whether the outputs stay the same when the units of some layers are shuffled among spare ones."""
    units = [
        np.random.default_rng(index).permutation(layer.width + spare_units)
        if index in moved
        else np.arange(layer.width)
        for index, layer in enumerate(chain.hidden)
    ]

    def outputs(model: fj.PyTree, batch: fj.Batch) -> list[jax.Array]:
        with jax.default_matmul_precision("highest"):
            return [predict(task, each, batch) for each in (model, chain.pick(model, units))]

    try:
        lowered = jax.jit(outputs).lower(model, batch)
    except (TypeError, ValueError, FlaxError):  # Shapes no longer fit.
        return False
    # Compiled by hand, it gives numbers even while the caller is being traced.
    before, after = jax.device_get(lowered.compile()(model, batch))
    tolerance = np.sqrt(float(jnp.finfo(before.dtype).eps)) * np.abs(before.astype(float)).max()
    return before.shape == after.shape and np.allclose(before.astype(float), after.astype(float), 0, tolerance)


def _at_random(shapes: fj.PyTree) -> fj.PyTree:
    """Floats at a scale that carries a signal through many layers, and ones for the rest."""
    rng = np.random.default_rng(0)

    def fill(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if not trees.is_float(leaf):
            return np.ones(leaf.shape, leaf.dtype)
        scale = np.sqrt(2 / np.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 0.1
        return (scale * rng.standard_normal(leaf.shape, np.float32)).astype(leaf.dtype)

    return jax.tree.map(fill, shapes)
