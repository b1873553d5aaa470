"""Networks whose output is another model's parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Key, PyTree, Scalar
from fedjax_lib.models.basic import MLP

_FEW_FACTORS = 16


class LowRank(NamedTuple):
    """The matrix `left.T @ right` for each leaf of `rights`. Its rank is at most the factors' number of rows."""

    left: jax.Array
    rights: PyTree

    def scaled(self, factor: Scalar) -> "LowRank":
        return self._replace(left=factor * self.left)

    def matrices(self) -> PyTree:
        """As sums of outer products, which fuse into whatever reads them, unless there are many."""

        def product(right: jax.Array) -> jax.Array:
            if len(right) > _FEW_FACTORS:
                return jnp.matmul(self.left.T, right, precision="highest")
            return functools.reduce(jnp.add, map(jnp.outer, self.left, right))

        return jax.tree.map(product, self.rights)

    def squared_norm(self) -> jax.Array:
        left = self.left
        if len(left) > left.shape[1]:  # The factors' Gram matrices would cost more than the product.
            return trees.dot(self.matrices(), self.matrices())
        gram = sum(jnp.matmul(right, right.T, precision="highest") for right in jax.tree.leaves(self.rights))
        return jnp.maximum(jnp.sum(jnp.matmul(left, left.T, precision="highest") * gram), 0)


class Hypernetwork(NamedTuple):
    """A function from an embedding to the parameters of a target, which may be any tree of floats.

    Attributes:
        init: `(key, embedding, target_params) -> weights`.
        apply: `(weights, embedding) -> target_params`.
        encode: `(weights["trunk"], embedding) -> code`, if it was made by `with_linear_heads`.
    """

    init: Callable[[Key, jax.Array, PyTree], PyTree]
    apply: Callable[[PyTree, jax.Array], PyTree]
    encode: Callable[[PyTree, jax.Array], jax.Array] | None = None

    def generate(self, weights: PyTree, embeddings: jax.Array) -> PyTree:
        """A target for each row of `embeddings`."""
        return jax.vmap(self.apply, (None, 0))(weights, embeddings)

    def pull_back(
        self, weights: PyTree, embeddings: jax.Array, errors: PyTree, shares: jax.Array
    ) -> tuple[PyTree, jax.Array, LowRank | None]:
        """The gradients of `sum_k shares[k] <errors[k], apply(weights, embeddings[k])>` in weights and embeddings.

        That of linear heads is None among the weights, and comes third, in factors.
        """
        if self.encode is None:
            scaled = jax.vmap(trees.scale)(errors, shares)
            for_weights, for_embeddings = jax.vjp(self.generate, weights, embeddings)[1](scaled)
            return for_weights, for_embeddings, None
        codes, through_trunk = jax.vjp(jax.vmap(self.encode, (None, 0)), weights["trunk"], embeddings)
        # The shares scale only what is small, and the errors are transposed in place of the much larger heads.
        rows = jax.tree.map(lambda error: error.reshape(len(error), -1), trees.widen(errors))
        products = jax.tree.map(lambda head, each: head @ jax.lax.optimization_barrier(each.T), weights["heads"], rows)
        for_trunk, for_embeddings = through_trunk((sum(jax.tree.leaves(products)) * shares).T.astype(codes.dtype))
        for_biases = jax.tree.map(lambda error: jnp.tensordot(shares, error, 1), errors)
        for_weights = {"trunk": for_trunk, "heads": None, "biases": for_biases}
        return for_weights, for_embeddings, LowRank(shares[:, None] * codes, rows)

    def for_one(self, weights: PyTree, index: int) -> tuple["Hypernetwork", PyTree]:
        """The network and the weights that generate one entry of a target that is a tuple."""
        if self.encode is None:
            return self._replace(apply=lambda *inputs: self.apply(*inputs)[index]), weights
        return self, {**weights, "heads": weights["heads"][index], "biases": weights["biases"][index]}


def with_linear_heads(trunk: nn.Module) -> Hypernetwork:
    """A linen module from a batch of embeddings to their codes, then one linear head for each tensor of the target.

    The heads' biases start at the target's initial parameters, and their weights small, so that every
    generated model starts near one that its own initialisers chose.
    """

    def encode(variables: PyTree, embedding: jax.Array) -> jax.Array:
        return jnp.asarray(trunk.apply(variables, embedding[None])).ravel()

    def init(key: Key, embedding: jax.Array, target: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(target)
        trunk_key, *keys = jax.random.split(key, len(leaves) + 1)
        variables = trunk.init(trunk_key, embedding[None])
        width = jax.eval_shape(encode, variables, embedding).size
        heads = [
            jax.random.normal(key, (width, leaf.size), leaf.dtype) / width
            for key, leaf in zip(keys, leaves, strict=True)
        ]
        return {"trunk": variables, "heads": jax.tree.unflatten(structure, heads), "biases": target}

    def apply(weights: PyTree, embedding: jax.Array) -> PyTree:
        code = encode(weights["trunk"], embedding)

        def head(kernel: jax.Array, bias: jax.Array) -> jax.Array:
            return (bias + (code @ kernel).reshape(bias.shape)).astype(bias.dtype)

        return jax.tree.map(head, weights["heads"], weights["biases"])

    return Hypernetwork(init, apply, encode)


def mlp_hypernetwork(hidden: Sequence[int] = (100, 100, 100, 100)) -> Hypernetwork:
    """An MLP with linear heads."""
    checks.count("The number of hidden layers", len(hidden))
    for width in hidden:
        checks.count("hidden", width)
    return with_linear_heads(MLP(hidden[-1], hidden[:-1]))
