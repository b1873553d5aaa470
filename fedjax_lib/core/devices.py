"""Which devices a simulation runs on, and how its inputs get there."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fedjax_lib.core import checks
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.types import PyTree
from fedjax_lib.errors import UsageError

DEVICE_AXIS = "fedjax_lib.devices"
Devices = int | Sequence[Any] | None


@dataclasses.dataclass(frozen=True)
class Execution:
    """How clients are spread out. It changes speed and rounding, and never a random draw.

    Attributes:
        mesh: The devices. None leaves the choice of one device to JAX, or to the caller's `shard_map`.
        chunk_width: Clients that run side by side on a device. None chooses when compiling.
    """

    mesh: Mesh | None = None
    chunk_width: int | None = None

    @property
    def num_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size


def use_all_cores(count: int | None = None) -> int:
    """Make one CPU device a core (or `count` in all), so that clients train on all cores at once.

    Call it before JAX makes its first array. It does not affect GPUs and TPUs, and respects a number of
    CPU devices that is already set. Returns the number of CPU devices.
    """
    already_set = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not already_set:
        try:
            jax.config.update("jax_num_cpu_devices", count or _usable_cores())
        except RuntimeError:
            raise UsageError(
                "use_all_cores() came too late: JAX has already started. Call it right after your imports."
            ) from None
    return jax.local_device_count("cpu")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resolve_execution(devices: Devices, chunk_width: int | None, cohort_size: int) -> Execution:
    """Read the `devices` and `chunk_width` arguments. By default every device that can get a client is used."""
    if chunk_width is not None:
        checks.count("chunk_width", chunk_width)
    if jax.sharding.get_abstract_mesh().manual_axes:  # The caller's shard_map or pmap owns the devices.
        return Execution(None, chunk_width)
    if isinstance(devices, Sequence):
        chosen = list(devices)
        checks.count("The number of devices", len(chosen))
    else:
        available = jax.local_devices()
        count = min(len(available), cohort_size) if devices is None else devices
        checks.count("devices", count)
        if count > len(available):
            raise UsageError(f"devices is {count}, but JAX has {len(available)}. Ask for no more than that.")
        if count == 1:
            return Execution(None, chunk_width)
        chosen = available[:count]
    return Execution(Mesh(chosen, (DEVICE_AXIS,), axis_types=(AxisType.Auto,)), chunk_width)


def replicate(tree: PyTree, execution: Execution) -> PyTree:
    """Put `tree` on every device. Inputs placed alike from the start spare a second compilation."""
    mesh, (leaves, structure) = execution.mesh, jax.tree.flatten(tree)

    def should_move(leaf: Any) -> bool:
        # A tracer stays: moving it would pin its gradient to the device that it came from.
        spans_devices = isinstance(leaf, jax.Array) and not checks.is_traced(leaf) and len(leaf.devices()) > 1
        return spans_devices if mesh is None else not checks.is_traced(leaf)

    moving = {index: leaf for index, leaf in enumerate(leaves) if should_move(leaf)}
    moved = jax.device_put(moving, jax.local_devices()[0] if mesh is None else NamedSharding(mesh, PartitionSpec()))
    return jax.tree.unflatten(structure, [moved.get(index, leaf) for index, leaf in enumerate(leaves)])


def devices_of(array: jax.Array) -> Devices:
    """The devices of the simulation that made `array`, or else one device."""
    count = jax.typeof(array).sharding.mesh.shape.get(DEVICE_AXIS, 1)
    return count if count == 1 or checks.is_traced(array) else list(array.sharding.mesh.devices)  # type: ignore[attr-defined]


def place_data(data: FederatedData, execution: Execution) -> FederatedData:
    """`data` on the devices. It is moved once, and the copy lives as long as `data` does."""
    if checks.is_traced(data) or jax.sharding.get_abstract_mesh().manual_axes:
        return data
    if execution.mesh not in data.placements:
        with jax.ensure_compile_time_eval():
            # Without a mesh the copy stays uncommitted, and so meets a state wherever that is.
            placed = jax.device_put(data) if execution.mesh is None else replicate(data, execution)
        data.placements[execution.mesh] = placed
    return data.placements[execution.mesh]
