"""Networks whose output is another model's parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_lib.core import checks
from fedjax_lib.core.types import Key, PyTree
from fedjax_lib.models.basic import MLP


class Hypernetwork(NamedTuple):
    """`init(key, embedding, target_params) -> weights`, and `apply(weights, embedding) -> target_params`."""

    init: Callable[[Key, jax.Array, PyTree], PyTree]
    apply: Callable[[PyTree, jax.Array], PyTree]


def mlp_hypernetwork(hidden: Sequence[int] = (100, 100, 100, 100)) -> Hypernetwork:
    """An MLP, then one linear head for each tensor of the target.

    The heads' biases start at the target's initial parameters, and their weights small, so that every
    generated model starts near one that its own initialisers chose.
    """
    checks.count("The number of hidden layers", len(hidden))
    for width in hidden:
        checks.count("hidden", width)
    trunk = MLP(hidden[-1], hidden[:-1])

    def init(key: Key, embedding: jax.Array, target: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(target)
        trunk_key, *keys = jax.random.split(key, len(leaves) + 1)
        heads = [
            jax.random.normal(key, (hidden[-1], leaf.size), leaf.dtype).T / hidden[-1]
            for key, leaf in zip(keys, leaves, strict=True)
        ]
        return {
            "trunk": trunk.init(trunk_key, embedding[None]),
            "heads": jax.tree.unflatten(structure, heads),
            "biases": target,
        }

    def apply(weights: PyTree, embedding: jax.Array) -> PyTree:
        code = jnp.ravel(trunk.apply(weights["trunk"], embedding[None]))  # type: ignore[arg-type]

        def head(kernel: jax.Array, bias: jax.Array) -> jax.Array:
            return (bias + (kernel @ code).reshape(bias.shape)).astype(bias.dtype)

        return jax.tree.map(head, weights["heads"], weights["biases"])

    return Hypernetwork(init, apply)
