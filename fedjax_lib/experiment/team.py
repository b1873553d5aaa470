"""The processes of one run on several hosts. They share a file system, and the first does the writing."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def index() -> int:
    return jax.process_index()


def leads() -> bool:
    return index() == 0


def largest(*numbers: float) -> list[float]:
    """The largest of each number over all processes, which wait here for one another."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(axis=0).tolist()


def wait() -> None:
    largest(0)


def leaders(array: np.ndarray) -> np.ndarray:
    """The first process's `array`."""
    return array if jax.process_count() == 1 else np.asarray(multihost_utils.broadcast_one_to_all(array))


def whole(array: Any) -> np.ndarray:
    """All of an array, though other processes may hold parts of it."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
