"""Checks on what a hook returns. They run while it is traced, and cost a round nothing."""

import math

import chex
import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Count, PyTree, Scalar
from fedjax_lib.errors import UsageError


def by_path(tree: PyTree) -> dict[str, tuple[int, ...]]:
    """The shape of each leaf."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): jnp.shape(leaf) for path, leaf in leaves}


def require_same(hook: str, what: str, before: PyTree, after: PyTree, fix: str = "") -> None:
    """Refuse a `hook` that has changed the structure or the shapes of a tree."""
    try:
        chex.assert_trees_all_equal_structs(before, after)
        chex.assert_trees_all_equal_shapes(*jax.tree.map(_outline, (before, after)))
    except AssertionError as error:
        change = _first_change(by_path(before), by_path(after)) or str(error).partition("failed: ")[2]
        raise UsageError(f"The hook {hook} must keep the structure and shapes of {what}: {change}. {fix}") from None


def require_type(hook: str, result: object, expected: type) -> None:
    if not isinstance(result, expected):
        given = "an array" if isinstance(result, jax.Array) else f"a {type(result).__name__}"
        raise UsageError(f"The hook {hook} must return a {expected.__name__}; got {given}.")


def whole_bytes(name: str, size: Scalar) -> Count:
    """A size that a hook states, rounded up to whole bytes."""
    if isinstance(size, jax.Array):
        return jnp.maximum(jnp.ceil(size), 0).astype(jnp.uint32) if trees.is_float(size) else jnp.maximum(size, 0)
    checks.number(name, size, at_least=0)
    return math.ceil(size)


def _outline(leaf: PyTree) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(leaf), bool)


def _first_change(before: dict[str, tuple[int, ...]], after: dict[str, tuple[int, ...]]) -> str | None:
    for path in before | after:
        if before.get(path) != after.get(path):
            return f"{path or 'it'} went from {before.get(path, 'nothing')} to {after.get(path, 'nothing')}"
    return None
