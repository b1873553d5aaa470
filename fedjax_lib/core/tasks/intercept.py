"""Change what the layers of a task's linen module do, without touching the module."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.tasks.task import Task

Interceptor = Callable[[Callable[..., Any], Any, Any, Any], Any]
"""`(call, args, kwargs, context) -> result`, as `flax.linen.intercept_methods` takes it."""

# The functions that run the model, each with the place of the batch among its arguments.
_BATCH_AT = {"loss": 1, "predict": 1, "features": 1, "head": 2, "metrics": 1}


def intercepted(task: Task, interceptor_for: Callable[[PyTree, Batch], Interceptor]) -> Task:
    """`task`, with the model run under `interceptor_for(model, batch)` everywhere but in `init`."""

    def wrap(function: Callable[..., Any], batch_at: int) -> Callable[..., Any]:
        def wrapped(*arguments: PyTree) -> PyTree:
            with nn.intercept_methods(interceptor_for(arguments[0], arguments[batch_at])):
                return function(*arguments)

        return wrapped

    functions: dict[str, Any] = {
        name: wrap(function, place) for name, place in _BATCH_AT.items() if (function := getattr(task, name))
    }
    return dataclasses.replace(task, **functions)
