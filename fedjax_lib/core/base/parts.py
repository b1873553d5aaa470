"""A part of a tree is the tree with None for every other leaf."""

import jax

from fedjax_lib.core.base.types import PyTree


def only(tree: PyTree, mask: PyTree) -> PyTree:
    """The part of `tree` where `mask`, a tree of Python bools, is true."""
    return jax.tree.map(lambda chosen, leaf: leaf if chosen else None, mask, tree)


def without(tree: PyTree, part: PyTree) -> PyTree:
    """The part of `tree` where `part` has None."""
    if tree is None:
        return None
    return jax.tree.map(lambda taken, leaf: leaf if taken is None else None, part, tree, is_leaf=_is_none)


def within(tree: PyTree, part: PyTree) -> PyTree:
    """The part of `tree` where `part` has leaves."""
    return jax.tree.map(lambda taken, leaf: None if taken is None else leaf, part, tree, is_leaf=_is_none)


def filled(part: PyTree, rest: PyTree) -> PyTree:
    """`part`, with the leaves of `rest` where it has None."""
    return jax.tree.map(lambda own, other: other if own is None else own, part, rest, is_leaf=_is_none)


def _is_none(node: object) -> bool:
    return node is None
