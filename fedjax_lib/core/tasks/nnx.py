"""The adapter for `flax.nnx` modules. The model is an `nnx.State`, ready for `nnx.update(module, model)`."""

import contextvars
import inspect
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_lib.core.task import Layout
from fedjax_lib.core.tasks.network import Network, batch_norm_mask, mode_flags
from fedjax_lib.core.types import Key, PyTree

_batch_mask: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar("batch_mask", default=None)


def nnx_network(module: nnx.Module) -> Network:
    """An nnx module already has weights, so they are the initial model whatever the key."""
    module = nnx.clone(module)
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.BatchNorm):
            layer.__class__ = _masked(type(layer))
    graph, streams, initial = nnx.split(module, nnx.RngState, ...)  # type: ignore[misc]
    state_paths = {path for path, _ in nnx.to_flat_state(_split(initial)[1] or nnx.State({}))}

    def init(key: Key, x: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, initial)

    def apply(model: PyTree, x: PyTree, mask: jax.Array | None, key: Key | None) -> tuple[Any, PyTree]:
        training = key is not None
        # Without new keys, every client would draw the same dropout masks.
        copy = nnx.merge(graph, model, streams if key is None else _reseeded(streams, key), copy=True)
        copy.train() if training else copy.eval()
        arguments = mode_flags(copy.__call__, training)
        if "rngs" in inspect.signature(copy.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(0 if key is None else key)
        token = _batch_mask.set(mask)
        try:
            outputs = copy(x, **arguments)
        finally:
            _batch_mask.reset(token)
        return outputs, nnx.state(copy, lambda path, _: path in state_paths) if state_paths else None

    return Network(init, apply, Layout(_split, _join))


def _split(model: PyTree) -> tuple[PyTree, PyTree]:
    params, rest = nnx.split_state(model, nnx.Param, ...)
    return params, rest or None


def _join(params: PyTree, model_state: PyTree) -> PyTree:
    return params if model_state is None else nnx.merge_state(params, model_state)


def _reseeded(streams: PyTree, key: Key) -> PyTree:
    leaves, structure = jax.tree.flatten(streams)
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[index] = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
    return jax.tree.unflatten(structure, leaves)


@cache
def _masked(layer_type: Any) -> Any:
    """nnx has no interceptors, so our copy of each BatchNorm layer gets a subclass that knows the mask."""

    def call(self: Any, x: jax.Array, *args: Any, mask: jax.Array | None = None, **kwargs: Any) -> jax.Array:
        if (rows := _batch_mask.get()) is not None:
            mask = batch_norm_mask(rows, x, mask)
        return layer_type.__call__(self, x, *args, mask=mask, **kwargs)

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})
