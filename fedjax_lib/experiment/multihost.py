"""The processes of one run on several hosts. They share a file system, and the first does the writing."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import ArrayLike


def is_primary() -> bool:
    return jax.process_index() == 0


def all_max(*numbers: float) -> list[float]:
    """The largest of each number over all processes, which wait here for one another."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(axis=0).tolist()


def barrier() -> None:
    all_max(0)


def broadcast(array: np.ndarray) -> np.ndarray:
    """The first process's `array`."""
    return array if jax.process_count() == 1 else np.asarray(multihost_utils.broadcast_one_to_all(array))


def gather(array: ArrayLike) -> np.ndarray:
    """All of an array, though other processes may hold parts of it."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
