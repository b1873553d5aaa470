"""The covariance of tasks in multi-task learning, fitted to their models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees


class Relations(NamedTuple):
    """Omega, of trace 1, and its inverse. A client without examples has zeros in both."""

    omega: jax.Array
    inverse: jax.Array

    @property
    def members(self) -> jax.Array:
        return jnp.diag(self.omega) > 0

    @property
    def even_shares(self) -> jax.Array:
        return self.members / self.members.sum()

    def pull_on(self, client: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The shares of the models in the mixture that `client` is pulled towards, and the pull's strength.

        One that is no member is pulled towards the members' mean, with their mean strength.
        """
        itself = jnp.arange(len(self.omega)) == client
        row = trees.take(self.inverse, client)
        known = jnp.any(itself & self.members)
        strength = jnp.where(known, trees.take(row, client), jnp.sum(jnp.diag(self.inverse) * self.even_shares))
        return jnp.where(known, jnp.where(itself, 0, -row / strength), self.even_shares), strength


def unrelated(members: jax.Array) -> Relations:
    """`I / K`, for the `K` members."""
    identity = jnp.diag(members.astype(float))
    return Relations(identity / members.sum(), identity * members.sum())


def fit_relations(models: jax.Array, members: jax.Array, epsilon: fj.Scalar) -> Relations:
    """`(W^T W + epsilon I)^(1/2)` over its trace, where the columns of `W` are the members' rows of `models`."""
    ridge = jnp.sqrt(epsilon) * jnp.eye(len(models), dtype=models.dtype)
    both = _gram_roots(jnp.concatenate([jnp.where(members[:, None], models, 0), ridge], axis=1))
    root, inverse_root = (jnp.where(members & members[:, None], each, 0) for each in both)
    return Relations(root / jnp.trace(root), inverse_root * jnp.trace(root))


def _spectrum(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors of `rows @ rows.T`, and the roots of its eigenvalues.

    Models are nearly parallel, so forming that product in float32 would round away how they differ.
    """
    vectors, roots, _ = jnp.linalg.svd(jnp.linalg.qr(rows.T, mode="r").T)
    return vectors, roots


def _from_basis(vectors: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.einsum("ia,ab,jb->ij", vectors, matrix, vectors, precision="highest")


@jax.custom_jvp
def _gram_roots(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The square root of `rows @ rows.T`, and its inverse."""
    vectors, roots = _spectrum(rows)
    return _from_basis(vectors, jnp.diag(roots)), _from_basis(vectors, jnp.diag(1 / roots))


@_gram_roots.defjvp
def _gram_roots_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> fj.PyTree:
    # The decomposition's own derivative divides by the gaps between eigenvalues, which equal models close.
    (rows,) = primals
    (change,) = tangents
    vectors, roots = _spectrum(rows)
    half = _from_basis(vectors.T, jnp.matmul(change, rows.T, precision="highest"))
    of_root = (half + half.T) / (roots + roots[:, None])
    return _gram_roots(rows), (_from_basis(vectors, of_root), _from_basis(vectors, -of_root / jnp.outer(roots, roots)))
