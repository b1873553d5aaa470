"""Names for the kinds of value that pass through the engine."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax

PyTree = Any
Key = jax.Array
Batch = dict[str, Any]
"""Arrays with one row an example. `batch["mask"]` is false on rows that are padding."""
Scalar = float | jax.Array
"""A hyperparameter: a number, or a tracer under `jax.grad` or `jax.vmap`."""
Rate = float | jax.Array | Callable[[jax.Array], Any]
"""A learning rate: a number, or a schedule from the round's index to a number."""

Count = int | jax.Array
"""A whole number, which may be known only at run time."""

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declare a field of a `Record` that is known when compiling."""
    return dataclasses.field(metadata={"static": True}, **options)


def unset() -> Any:
    """The default of a field that the engine always fills. It is None in a record that is made by hand without it."""
    return None


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Record:
    """Subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
