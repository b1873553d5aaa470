"""The adapter for `flax.linen` modules. The model is the module's variables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import linen as nn

from fedjax_lib.core.task import Layout
from fedjax_lib.core.tasks.network import Network, Visit, Watch, batch_norm_mask, mode_flags
from fedjax_lib.core.types import Key, PyTree

_PER_CALL_COLLECTIONS = ("intermediates", "perturbations")


def linen_network(module: nn.Module) -> Network:
    def in_mode(training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """A module may take its mode as a field or as an argument."""
        fields, arguments = mode_flags(type(module), training), mode_flags(module.__call__, training)
        return module.clone(**fields), {name: value for name, value in arguments.items() if name not in fields}

    def init(key: Key, x: PyTree) -> PyTree:
        variant, flags = in_mode(training=True)  # Some layers exist only in training.
        with nn.intercept_methods(partial(_intercept, None, True)):
            variables = variant.init(key, x, **flags)
        return {name: tree for name, tree in variables.items() if name not in _PER_CALL_COLLECTIONS}

    def apply(model: PyTree, x: PyTree, mask: jax.Array | None, key: Key | None, watch: Watch) -> tuple[Any, PyTree]:
        training = key is not None
        variant, flags = in_mode(training)
        # Flax derives every stream that it is not given, such as "dropout", from "params".
        rngs = {"params": jax.random.key(0) if key is None else key}
        with nn.intercept_methods(partial(_intercept, mask, training)), nn.intercept_methods(partial(_show, watch)):
            outputs, state = variant.apply(model, x, rngs=rngs, mutable=list(_split(model)[1] or ()), **flags)
        return outputs, state or None

    return Network(init, apply, Layout(_split, _join))


def _split(variables: PyTree) -> tuple[PyTree, PyTree]:
    return variables.get("params", {}), {name: tree for name, tree in variables.items() if name != "params"} or None


def _join(params: PyTree, model_state: PyTree) -> PyTree:
    return {"params": params, **(model_state or {})}


def _show(watch: Watch, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name == "__call__" and args and layer.scope is not None and layer.path:
        args = (watch(Visit("/".join(layer.path), isinstance(layer, nn.Dense | nn.DenseGeneral), args[0])), *args[1:])
    return call(*args, **kwargs)


def _intercept(
    mask: jax.Array | None, training: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Hand BatchNorm the mask, and tell layers the mode when their module does not."""
    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, nn.BatchNorm | nn.Dropout):
        return call(*args, **kwargs)
    is_dropout = isinstance(layer, nn.Dropout)
    x = args[0] if args else kwargs["inputs" if is_dropout else "x"]
    if is_dropout and not training:
        return x
    flag = "deterministic" if is_dropout else "use_running_average"
    if getattr(layer, flag) is None and kwargs.get(flag) is None and len(args) < 2:
        kwargs = {**kwargs, flag: not training}
    if not is_dropout and mask is not None:
        kwargs = {**kwargs, "mask": batch_norm_mask(mask, x, kwargs.get("mask"))}
    return call(*args, **kwargs)
