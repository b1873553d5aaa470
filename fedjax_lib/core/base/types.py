"""Names for the kinds of value that pass through the engine."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np

PyTree = Any
Key = jax.Array
Batch = dict[str, Any]
"""Arrays with one row an example. `batch["mask"]` is false on rows that are padding."""
Scalar = float | jax.Array
"""A hyperparameter: a number, or a tracer under `jax.grad` or `jax.vmap`."""
Rate = float | jax.Array | Callable[[jax.Array], Any]
"""A learning rate: a number, or a schedule from the round's index to a number."""

Array = jax.Array | np.ndarray
"""An array on a device or on the host."""
Count = int | jax.Array
"""A whole number, which may be known only at run time."""

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declare a field of a `Record` that is known when compiling."""
    return dataclasses.field(metadata={"static": True}, **options)


def aside(**options: Any) -> Any:
    """Declare a field of a `Record` that compiled code never reads, so that another value compiles nothing anew."""
    return dataclasses.field(metadata={"static": True, "aside": True}, **options)


def unset() -> Any:
    """The default of a field that the engine always fills. It is None in a record that is made by hand without it."""
    return None


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, aside))
class Record:
    """Subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        _register(cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclasses.dataclass(frozen=True)
class _Structure:
    """What tells two records' programs apart, and what only comes along."""

    static: tuple[tuple[str, Hashable], ...]
    aside: dict[str, object] = dataclasses.field(compare=False)


def _register(cls: type) -> None:
    fields = dataclasses.fields(cls)
    asides = [field.name for field in fields if "aside" in field.metadata]
    if not asides:
        jax.tree_util.register_dataclass(cls)
        return
    children = [field.name for field in fields if "static" not in field.metadata]
    statics = [field.name for field in fields if field.name not in (*children, *asides)]

    def flatten(record: Record) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], _Structure]:
        values = vars(record)
        structure = _Structure(tuple((name, values[name]) for name in statics), {name: values[name] for name in asides})
        return [(jax.tree_util.GetAttrKey(name), values[name]) for name in children], structure

    def unflatten(structure: _Structure, leaves: Iterable[PyTree]) -> Record:
        return cls(**dict(zip(children, leaves, strict=True)), **dict(structure.static), **structure.aside)

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
