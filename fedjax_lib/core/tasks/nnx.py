"""The adapter for `flax.nnx` modules. The model is an `nnx.State`, ready for `nnx.update(module, model)`."""

import contextvars
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.tasks.batch_norm import is_frozen, normalised
from fedjax_lib.core.tasks.network import (
    MODE_FLAGS,
    Adapter,
    Visit,
    Watch,
    in_types,
    mode_flags,
    narrow_types,
    refuse_sown_loss,
)
from fedjax_lib.core.tasks.task import Layout

# The mask and the watcher of the call that is running.
_running: contextvars.ContextVar[tuple[jax.Array | None, Watch]] = contextvars.ContextVar("running")
_DENSE = (nnx.Linear, nnx.LinearGeneral)


def nnx_network(module: nnx.Module, head: str | None) -> Adapter:
    """An nnx module already has weights, so they are the initial model whatever the key."""
    module = nnx.clone(module)
    for path, layer in list(nnx.iter_graph(module)):
        name = "/".join(map(str, path))
        if isinstance(layer, (nnx.BatchNorm, *_DENSE)) or (isinstance(layer, nnx.Module) and name == (head or "head")):
            layer.__class__ = _intercepted(type(layer), name)
    graph, streams, initial = nnx.split(module, nnx.RngState, ...)  # type: ignore[misc]
    state_paths = {path for path, _ in nnx.to_flat_state(_split(initial)[1] or nnx.State({}))}
    types = narrow_types(_split(initial)[0])

    def init(key: Key, x: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, initial)

    def apply(model: PyTree, x: PyTree, mask: jax.Array | None, key: Key | None, watch: Watch) -> tuple[PyTree, PyTree]:
        training = key is not None
        # Without new keys, every client would draw the same dropout masks.
        copy = nnx.merge(graph, in_types(model, types), streams if key is None else _reseeded(streams, key), copy=True)
        _set_mode(copy, training)
        arguments = mode_flags(copy.__call__, training)
        if "rngs" in inspect.signature(copy.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(0 if key is None else key)
        token = _running.set((mask, watch))
        try:
            outputs = copy(x, **arguments)
        finally:
            _running.reset(token)
        for _, node in nnx.iter_graph(copy):
            if isinstance(node, nnx.Variable):
                refuse_sown_loss(type(node).__name__)
        return outputs, nnx.state(copy, lambda path, _: path in state_paths) if state_paths else None

    return Adapter(init, apply, Layout(_split, _join))


def _set_mode(module: nnx.Module, training: bool) -> None:
    """Tell every layer the mode, except one that its author put in inference mode, as in a frozen backbone."""
    frozen = []
    for layer in [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]:
        for name, in_training in MODE_FLAGS.items():
            if isinstance(given := vars(layer).get(name, ...), bool | None):
                setattr(layer, name, in_training == training)
                if layer is not module and given == (not in_training):
                    frozen.append((layer, name, given))
    (type(module).train if training else type(module).eval)(module)  # A module may have its own.
    for layer, name, given in frozen:
        setattr(layer, name, given)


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
def _intercepted(layer_type: Any, name: str) -> Any:
    """nnx has no interceptors, so our copy of a layer gets a subclass that shows its inputs and knows the mask."""

    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        rows, watch = _running.get()
        if args:
            args = (watch(Visit(name, isinstance(self, _DENSE), args[0])), *args[1:])
        if isinstance(self, nnx.BatchNorm) and is_frozen(name):
            return layer_type.__call__(self, *args[:1], **{**kwargs, "use_running_average": True})
        if rows is not None and isinstance(self, nnx.BatchNorm):
            return _batch_norm(rows, partial(layer_type.__call__, self), self, *args, **kwargs)
        return layer_type.__call__(self, *args, **kwargs)

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": call})


def _batch_norm(
    rows: jax.Array, call: Callable[..., Any], layer: nnx.BatchNorm, x: jax.Array, *args: Any, **kwargs: Any
) -> jax.Array:
    told = args[0] if args else kwargs.get("use_running_average")
    if layer.use_running_average if told is None else told:
        return call(x, *args, **kwargs)
    given = kwargs.pop("mask", None)
    running = (layer.mean[...], layer.var[...])
    return normalised(lambda x, mask: call(x, *args, **kwargs, mask=mask), x, rows, given, running)
