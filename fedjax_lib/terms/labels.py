"""The class labels that a term reads."""

import jax
import jax.numpy as jnp

from fedjax_lib.core.types import Batch
from fedjax_lib.errors import UsageError


def labels_of(batch: Batch, shape: tuple[int, ...], term: str) -> jax.Array:
    """`batch["y"]` as integers of `shape`, or an error that names the `term`."""
    found = batch["y"].shape if "y" in batch else None
    if found not in (shape, (*shape, 1)):
        raise UsageError(f'{term} needs class labels in batch["y"], of shape {shape}; got {found}. Use a classifier.')
    return batch["y"].reshape(shape).astype(jnp.int32)
