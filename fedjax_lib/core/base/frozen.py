"""Frozen weights, which exist once: in `state.frozen`, by name.

Everywhere else a model has a `Frozen` without a value in their place. That has no leaves, so whatever a method does
to a model (send it, average it, noise it, copy it for each client) passes them by. Only the task's own functions put
the values back, from those that the engine is `holding` while it traces a program.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import jax

from fedjax_lib.core.base.types import PyTree, Record, static
from fedjax_lib.errors import UsageError

Arrays = dict[str, jax.Array]
_held: ContextVar[Arrays | None] = ContextVar("held", default=None)


class Frozen(Record):
    """The place of a frozen array in a model. It has the `value` only in a model that `task.init` has just made."""

    name: str = static()
    value: jax.Array | None = None


def is_frozen(node: object) -> bool:
    return isinstance(node, Frozen)


@contextlib.contextmanager
def holding(arrays: Arrays | None) -> Iterator[None]:
    """Let the task's functions read `arrays`. With None they read what they did before."""
    token = _held.set(arrays or held())
    try:
        yield
    finally:
        _held.reset(token)


def held() -> Arrays | None:
    return _held.get()


def places(tree: PyTree) -> list[Frozen]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_frozen) if isinstance(node, Frozen)]


def values(tree: PyTree) -> Arrays | None:
    """The values that `tree` has in its frozen places. Copies of one model share those of the first."""
    found: Arrays = {}
    for place in places(tree):
        if place.value is not None and found.setdefault(place.name, place.value).shape != place.value.shape:
            raise UsageError(f"This method makes models of several shapes, which cannot share the frozen {place.name}.")
    return found or None


def with_values(tree: PyTree, arrays: Arrays | None) -> PyTree:
    """`tree` with these values in its frozen places, or with none."""

    def fill(node: PyTree) -> PyTree:
        return Frozen(node.name, arrays[node.name] if arrays else None) if is_frozen(node) else node

    return jax.tree.map(fill, tree, is_leaf=is_frozen) if places(tree) else tree


def thawed(tree: PyTree) -> PyTree:
    """`tree` with a plain array in each frozen place, as a module takes it."""
    arrays = held() or {}

    def thaw(node: PyTree) -> PyTree:
        if not isinstance(node, Frozen):
            return node
        if node.value is None and node.name not in arrays:
            raise UsageError(
                f"The model lacks its frozen {node.name}. Outside a round, take the whole model from "
                "algorithm.global_model(state), with a state that algorithm.init made."
            )
        return arrays[node.name] if node.value is None else node.value

    return jax.tree.map(thaw, tree, is_leaf=is_frozen) if places(tree) else tree
