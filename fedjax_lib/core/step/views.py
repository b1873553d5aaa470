"""A client that trains on other examples than just its own: a part of them, or more."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import Batch
from fedjax_lib.core.data import FederatedData, Split
from fedjax_lib.core.step.client import Client


def stored(client: Client, positions: jax.Array) -> Batch:
    """Some of a client's training examples before any preprocessing, by their positions below `client.size`."""
    data = client.data.replace(preprocess=None)
    batch = data.batch(data.train, data.first_row(data.train, client.id) + positions, jnp.ones(len(positions), bool))
    return {name: column for name, column in batch.items() if name != "mask"}


def stored_as_of(client: Client, positions: jax.Array, rounds: jax.Array) -> Batch:
    """`stored`, with each example as the client had it in one of `rounds`."""

    def one(position: jax.Array, round_index: jax.Array) -> Batch:
        return trees.take(stored(client.replace(data=client.data.at(round_index)), position[None]), 0)

    return stored(client, positions) if client.data.drift is None else jax.vmap(one)(positions, rounds)


def prepared(client: Client, examples: Batch) -> Batch:
    """Stored examples as the task sees them."""
    return client.data.preprocess(examples) if client.data.preprocess else examples


def view(client: Client, size: jax.Array, largest: int, read: Callable[[jax.Array], Batch]) -> Client:
    """`client` with `size` examples, at most `largest`, for its `train` and `visit`. `read(positions)` makes a batch.

    A straggler does the same share of the work on these as it would have done on its own.
    """
    offsets = jnp.stack([0, size]).astype(jnp.int32)
    split = Split({"position": jnp.arange(largest, dtype=jnp.int32)}, offsets, largest, largest)
    data = FederatedData(split, None, None, {}, 1, preprocess=lambda batch: read(batch["position"]))
    done = trees.safe_divide(client.steps, client.work.total_steps(client.data.train, client.size))
    steps = client.work.total_steps(split, offsets[1])
    steps = jnp.clip(jnp.round(done * steps).astype(jnp.int32), 1, steps)
    return client.replace(id=jnp.zeros_like(client.id), data=data, steps=steps)
