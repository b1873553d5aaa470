"""The adapter for `flax.linen` modules. The model is the module's variables."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import linen as nn
from jax.extend.core import get_opaque_trace_state

from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.tasks.batch_norm import is_frozen, normalised, without_padding
from fedjax_lib.core.tasks.network import Adapter, Visit, Watch, in_types, mode_flags, narrow_types, refuse_sown_loss
from fedjax_lib.core.tasks.task import Layout


def linen_network(module: nn.Module) -> Adapter:
    needs: _Needs | None = None

    def in_mode(training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """A module may take its mode as a field or as an argument."""
        fields = mode_flags(type(module), training)
        arguments = mode_flags(module.__call__, training)
        return module.clone(**fields), {name: value for name, value in arguments.items() if name not in fields}

    def init(key: Key, x: PyTree) -> PyTree:
        nonlocal needs
        variant, flags = in_mode(training=True)  # Some layers exist only in training.
        seen = _Needs()
        with nn.intercept_methods(partial(_intercept, None, True)), nn.intercept_methods(seen.note):
            variables = variant.init(key, x, **flags)
        seen.types = narrow_types(_split(variables)[0])
        needs = needs or seen
        return {name: tree for name, tree in variables.items() if name not in seen.per_call}

    def apply(model: PyTree, x: PyTree, mask: jax.Array | None, key: Key | None, watch: Watch) -> tuple[PyTree, PyTree]:
        if needs is None:
            jax.eval_shape(init, jax.random.key(0), x)
        assert needs is not None
        training = key is not None
        variant, flags = in_mode(training)
        params, state = _split(model)
        variables = _join(in_types(params, needs.types), state)
        rngs = needs.rngs(jax.random.key(0) if key is None else key)
        with nn.intercept_methods(partial(_intercept, mask, training)), nn.intercept_methods(partial(_show, watch)):
            outputs, state = variant.apply(variables, x, rngs=rngs, mutable=list(state or ()), **flags)
        return outputs, state or None

    return Adapter(init, apply, Layout(_split, _join))


class _Needs:
    """What a module shows of itself while it is initialised.

    Attributes:
        types: The types of its narrow parameters.
        per_call: The collections that it fills anew in each call, and which are therefore no state.
    """

    def __init__(self) -> None:
        self.types: dict[Any, Any] = {}
        self.per_call = {"intermediates", "perturbations"}
        self._streams: set[str] = set()
        self._lifted = False
        self._outermost = get_opaque_trace_state()

    def note(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Interceptors see neither `make_rng` nor `sow`, so the running copy of a layer gets ones that tell us."""
        layer = context.module

        def make_rng(name: str = "params") -> Key:
            self._streams.add(name)
            self._lifted |= get_opaque_trace_state() != self._outermost
            return type(layer).make_rng(layer, name)

        def sow(col: str, name: str, value: Any, *reduction: Any, **options: Any) -> bool:
            refuse_sown_loss(col)
            if not reduction and not options:  # By default it appends, and state cannot grow.
                self.per_call.add(col)
            return type(layer).sow(layer, col, name, value, *reduction, **options)

        if layer.scope is not None:
            vars(layer).update(make_rng=make_rng, sow=sow)
        return call(*args, **kwargs)

    def rngs(self, key: Key) -> dict[str, Key]:
        """Flax derives a stream that it is not given from "params". But `nn.scan` and `nn.vmap` split them by name."""
        streams = sorted(self._streams, key=lambda name: (name != "params", name)) if self._lifted else []
        return {"params": key} | {name: jax.random.fold_in(key, i) if i else key for i, name in enumerate(streams)}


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
    rows: jax.Array | None, training: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Hand BatchNorm the mask, and tell layers the mode when their module does not."""
    layer = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(layer, nn.BatchNorm):
        if inspect.unwrap(context.orig_method.func) is inspect.unwrap(nn.BatchNorm.__call__):
            return _batch_norm(rows, training, call, layer, *args, **kwargs)
        if rows is not None and "mask" in inspect.signature(context.orig_method).parameters:  # A subclass's own call.
            kwargs = {**kwargs, "mask": without_padding(rows, args[0] if args else kwargs["x"], kwargs.get("mask"))}
    if isinstance(layer, nn.Dropout) and not training:
        return args[0] if args else kwargs["inputs"]
    is_attention = isinstance(layer, nn.MultiHeadDotProductAttention)
    if is_attention and not training:
        vars(layer).update(dropout_rate=0.0)
    drops = is_attention or (isinstance(layer, nn.Dropout) and len(args) < 2)
    if drops and layer.deterministic is None and kwargs.get("deterministic") is None:
        kwargs = {**kwargs, "deterministic": not training}
    return call(*args, **kwargs)


def _batch_norm(
    rows: jax.Array | None,
    training: bool,
    call: Callable[..., Any],
    layer: nn.BatchNorm,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> Any:
    if is_frozen("/".join(["batch_stats", *layer.path])):
        vars(layer).update(use_running_average=None)
        use_running_average = True
    if use_running_average is None and layer.use_running_average is None:
        use_running_average = not training
    if rows is None or use_running_average or layer.use_running_average:
        return call(x, use_running_average, mask=mask)
    running: Any = layer.get_variable("batch_stats", "mean"), layer.get_variable("batch_stats", "var")
    return normalised(lambda x, mask: call(x, use_running_average, mask=mask), x, rows, mask, running)
