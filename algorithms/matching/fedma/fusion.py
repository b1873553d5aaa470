"""From every client's copy of a layer to one global layer."""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.matching._common import Weights
from fedjax_lib.algorithms.matching.fedma.bbp_map import Prior, match


class Matching(fj.Record):
    """How the clients' units of one layer map to global units.

    Attributes:
        assignments: For each client, the slot of each of its units.
        active: Which slots hold a unit. The others have zero weights, in and out.
    """

    assignments: jax.Array
    active: jax.Array

    def owners(self, client: jax.Array) -> jax.Array:
        """For each slot, the client's unit in it; one past the last where it has none."""
        slots = trees.take(self.assignments, client)
        return jnp.full(self.active.shape, len(slots)).at[slots].min(jnp.arange(len(slots)), mode="drop")


def fuse_hidden(
    layers: Weights, present: jax.Array, slots: int, prior: Prior, sweeps: int, posterior_mean: bool, key: fj.Key
) -> tuple[Weights, Matching]:
    """Match and average `layers`, which has a row a client. `prior.mean` is that of the biases.

    A unit is its incoming weights and its biases, over all gates. Recurrent weights follow the assignment, and are
    averaged over all clients, with zeros from those that lack a unit.
    """
    clients = len(present)
    width = layers.kernels[0].shape[-1]
    kernels = [kernel.reshape(clients, -1, width) for kernel in trees.widen(layers.kernels)]
    units = jnp.concatenate([*kernels, *(bias[:, None] for bias in layers.biases)], axis=1).swapaxes(1, 2)
    is_bias = jnp.arange(units.shape[2]) >= units.shape[2] - len(layers.biases)
    assignments = match(units, present, slots, prior._replace(mean=prior.mean * is_bias), sweeps, key)
    counts = jnp.zeros(slots, jnp.int32).at[assignments].add(1, mode="drop")
    matching = Matching(assignments, counts > 0)

    def add_client(sums: Weights, client: jax.Array) -> tuple[Weights, None]:
        return trees.add(sums, trees.take(layers, client).pick_units(matching.owners(client))), None

    def mean(sums: jax.Array, prior_mean: jax.Array | float) -> jax.Array:
        total, weight = prior._replace(mean=prior_mean).posterior(sums, counts) if posterior_mean else (sums, counts)
        return jnp.where(matching.active, trees.safe_divide(total, weight), 0)

    blank = trees.zeros_like(jax.eval_shape(lambda: trees.take(layers, 0).pick_units(counts)))
    sums, _ = jax.lax.scan(add_client, trees.widen(blank), jnp.arange(clients))
    fused = Weights(
        tuple(mean(kernel, 0.0) for kernel in sums.kernels),
        tuple(mean(bias, prior.mean) for bias in sums.biases),
        tuple(trees.safe_divide(kernel, present.sum()) for kernel in sums.recurrent),
    )
    return trees.cast_like(fused, blank), matching


def fuse_output(layers: Weights, present: jax.Array, counts: jax.Array) -> Weights:
    """Average each output's weights by `counts`, of shape (clients, outputs); equally where they are all 0."""
    counts = jnp.where(counts.sum(axis=0) > 0, counts, present[:, None])
    shares = trees.safe_divide(counts, counts.sum(axis=0))

    def mean(stacked: jax.Array) -> jax.Array:
        return jnp.sum(jnp.expand_dims(shares, range(1, stacked.ndim - 1)) * stacked, axis=0).astype(stacked.dtype)

    return jax.tree.map(mean, layers)
