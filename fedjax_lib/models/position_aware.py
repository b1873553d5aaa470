"""Position-aware neurons. Li et al., Federated Learning with Position-Aware Neurons, arXiv 2203.14666."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.module import InterceptorContext

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Batch, PyTree, Scalar
from fedjax_lib.core.tasks.intercept import Interceptor, intercepted
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

Encoding = Literal["multiplicative", "additive"]
_Call = Callable[..., PyTree]
_WEIGHTED = (nn.Dense, nn.Conv, nn.ConvTranspose)
_NORMALISING = (nn.BatchNorm, nn.GroupNorm, nn.InstanceNorm, nn.LayerNorm, nn.RMSNorm)


@dataclasses.dataclass(frozen=True, eq=False)
class PositionAware:
    """A layer that ties each unit to its place. It has no weights, so it fits linen, nnx and plain functions alike.

    Call it on a hidden layer's outputs `z`, after any normalisation and before the activation. For the `J` units
    on the last axis:

        s_j = amplitude sin(2 pi periods j / J)
        multiplicative:  z_j (1 + s_j)
        additive:        z_j + s_j
    """

    encoding: Encoding = "multiplicative"
    amplitude: Scalar = 0.05
    periods: Scalar = 1.0

    def __post_init__(self) -> None:
        checks.choice("encoding", self.encoding, get_args(Encoding))
        checks.number("periods", self.periods, above=0)
        # At 1 a factor reaches zero, and silences its unit.
        checks.number("amplitude", self.amplitude, at_least=0, below=jnp.inf if self.encoding == "additive" else 1)

    def __call__(self, z: jax.Array) -> jax.Array:
        if checks.is_exactly(self.amplitude, 0):
            return z
        units = z.shape[-1]
        if not checks.is_traced(self.periods) and (2 * float(self.periods) / units).is_integer():
            raise UsageError(
                f"periods is {self.periods:g}, which gives all {units} units of a layer an encoding of zero. "
                "Choose it so that twice its value is no multiple of a layer's width."
            )
        wave = (self.amplitude * jnp.sin(2 * jnp.pi * self.periods * jnp.arange(units) / units)).astype(z.dtype)
        return z + wave if self.encoding == "additive" else z * (1 + wave)

    def added_to(self, task: Task) -> Task:
        """`task` with this layer after every hidden dense or convolutional layer of its linen module.

        Where a normalisation reads such a layer, it goes after that. The parameters stay as they are.
        """
        if not isinstance(task, Task):
            raise UsageError(f"task must be a Task, such as fj.classification(module); got {task!r:.60}.")
        task.require("predict")
        sites: set[tuple[str, ...]] = set()

        def encode(
            call: _Call, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], context: InterceptorContext
        ) -> PyTree:
            outputs = call(*args, **kwargs)
            return self(outputs) if _calls(context, _WEIGHTED + _NORMALISING) in sites else outputs

        def interceptor_for(model: PyTree, batch: Batch) -> Interceptor:
            if not sites:
                sites.update(_hidden_sites(task, model, batch))
            return encode

        return intercepted(task, interceptor_for)


def _hidden_sites(task: Task, model: PyTree, batch: Batch) -> list[tuple[str, ...]]:
    """The paths of the layers whose outputs get an encoding."""
    calls: list[tuple[tuple[str, ...], jax.Array]] = []

    def note(call: _Call, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], context: InterceptorContext) -> PyTree:
        outputs = call(*args, **kwargs)
        if (path := _calls(context, _WEIGHTED)) is not None and not isinstance(context.module.parent, nn.RNNCellBase):
            calls.append((path, outputs))
        elif (path := _calls(context, _NORMALISING)) and calls and calls[-1][1] is (args or [kwargs["x"]])[0]:
            calls[-1] = path, outputs
        return outputs

    predict = task.predict
    assert predict is not None
    with nn.intercept_methods(note):  # A new function, because a cached trace would call no layer.
        jax.eval_shape(lambda *inputs: predict(*inputs), model, batch)
    if not (hidden := [path for path, _ in calls if path != calls[-1][0]]):
        raise UsageError(
            "Position-aware neurons follow the hidden Dense and Conv layers of a linen module, and this model has "
            "none. In any other model, call models.PositionAware() on each hidden layer's outputs yourself."
        )
    return hidden


def _calls(context: InterceptorContext, kinds: tuple[type[nn.Module], ...]) -> tuple[str, ...] | None:
    """The layer's path, if this is a call of a layer of one of these kinds."""
    layer = context.module
    return layer.path if context.method_name == "__call__" and isinstance(layer, kinds) else None
