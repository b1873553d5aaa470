"""The processes of one run on several hosts. They share a file system, and the first does the writing."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedjax_lib.core.devices import use_all_cores
from fedjax_lib.errors import UsageError


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Meet the other processes. With no settings, JAX reads them from the TPU pod, Slurm or MPI."""
    given = [setting is not None for setting in (coordinator, processes, process_id)]
    if any(given) and not all(given):
        raise UsageError("Give --coordinator, --processes and --process-id together, or only --distributed.")
    explicit: dict[str, Any] = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **(explicit if all(given) else {}))
    except ValueError as error:
        raise UsageError(
            f"Cannot join the cluster: {error}\nCheck --coordinator, --processes and --process-id."
        ) from None
    use_all_cores()


def leads() -> bool:
    return jax.process_index() == 0


def largest(*numbers: float) -> list[float]:
    """The largest of each number over all processes, which wait here for one another."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(axis=0).tolist()


def wait() -> None:
    largest(0)


def whole(array: Any) -> np.ndarray:
    """All of an array, though other processes may hold parts of it."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
