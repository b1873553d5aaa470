"""Which devices a simulation runs on, and how its inputs get there."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.placement.memory import STORE_ELSEWHERE, require_room
from fedjax_lib.errors import UsageError

DEVICE_AXIS = "fedjax_lib.devices"
EVERYWHERE = PartitionSpec()
SHARDED = PartitionSpec(DEVICE_AXIS)
Devices = int | Sequence[jax.Device] | None


@dataclasses.dataclass(frozen=True)
class Execution:
    """How clients are spread out. It changes speed and rounding, and never a random draw.

    Attributes:
        mesh: The devices. None leaves the choice of one device to JAX, or to the caller's `shard_map`.
        chunk_width: Clients that run side by side on a device. None chooses when compiling.
        deterministic: Whether a GPU is held to kernels that repeat bit for bit.
    """

    mesh: Mesh | None = None
    chunk_width: int | None = None
    deterministic: bool = True

    @property
    def num_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size


def use_all_cores(count: int | None = None) -> int:
    """Make one CPU device a core (or `count` in all), so that clients train on all cores at once.

    Call it before JAX makes its first array. It does not affect GPUs and TPUs, and respects a number of
    CPU devices that is already set. Returns the number of CPU devices: 0 if `JAX_PLATFORMS` leaves the CPU out.
    """
    if "cpu" not in (jax.config.values["jax_platforms"] or "cpu").split(","):
        return 0
    already_set = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not already_set:
        try:
            jax.config.update("jax_num_cpu_devices", count or _usable_cores())
        except RuntimeError:
            message = "use_all_cores() has no effect once JAX has started. Call it right after your imports."
            warnings.warn(message, stacklevel=2)
    return jax.local_device_count("cpu")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resolve_execution(data: FederatedData, devices: Devices, chunk_width: int | None, cohort_size: int) -> Execution:
    """Read the `devices` and `chunk_width` arguments. By default every device that can get a client is used."""
    if chunk_width is not None:
        checks.count("chunk_width", chunk_width)
    if data.storage == "sharded":
        return Execution(data.mesh, chunk_width)
    if jax.sharding.get_abstract_mesh().manual_axes:  # The caller's shard_map or pmap owns the devices.
        return Execution(None, chunk_width)
    if isinstance(devices, Sequence):
        return Execution(mesh_of(devices), chunk_width)
    available = jax.local_devices()
    count = min(len(available), cohort_size) if devices is None else devices
    checks.count("devices", count)
    if count > len(available):
        raise UsageError(f"devices is {count}, but JAX has {len(available)}. Ask for no more than that.")
    return Execution(None if count == 1 else mesh_of(available[:count]), chunk_width)


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    checks.count("The number of devices", len(devices))
    return Mesh(list(devices), (DEVICE_AXIS,), axis_types=(AxisType.Auto,))


def state_specs(state: State, data: FederatedData) -> State:
    """How each leaf of `state` lies on the devices."""
    table_spec = SHARDED if data.storage == "sharded" else EVERYWHERE
    return _specs(state, EVERYWHERE).replace(clients=_specs(state.clients, table_spec))


def data_specs(data: FederatedData) -> FederatedData:
    """How each leaf of `data` lies on the devices."""
    specs = _specs(data, EVERYWHERE)
    if data.storage != "sharded":
        return specs
    specs = specs.map_splits(lambda split: split.replace(examples=_specs(split.examples, SHARDED), starts=SHARDED))
    return specs.replace(resident=SHARDED)


def _specs(tree: PyTree, spec: PartitionSpec) -> PyTree:
    return jax.tree.map(lambda _: spec, tree)


def replicate(tree: PyTree, execution: Execution) -> PyTree:
    """Put `tree` on every device. Inputs placed alike from the start spare a second compilation."""
    mesh = execution.mesh
    leaves, structure = jax.tree.flatten(tree)

    def should_move(leaf: object) -> bool:
        # A tracer stays: moving it would pin its gradient to the device that it came from.
        spans_devices = isinstance(leaf, jax.Array) and not checks.is_traced(leaf) and len(leaf.devices()) > 1
        return spans_devices if mesh is None else not checks.is_traced(leaf)

    moving = {index: leaf for index, leaf in enumerate(leaves) if should_move(leaf)}
    moved = jax.device_put(moving, jax.local_devices()[0] if mesh is None else NamedSharding(mesh, EVERYWHERE))
    return jax.tree.unflatten(structure, [moved.get(index, leaf) for index, leaf in enumerate(leaves)])


def devices_of(array: jax.Array) -> Devices:
    """The devices of the simulation that made `array`, or else one device."""
    count = jax.typeof(array).sharding.mesh.shape.get(DEVICE_AXIS, 1)
    return count if count == 1 or checks.is_traced(array) else list(array.sharding.mesh.devices)  # type: ignore[attr-defined]


def place_data(data: FederatedData, execution: Execution) -> FederatedData:
    """`data` on the devices; of host data, all but the examples. It moves once, and stays while `data` lives."""
    if data.storage == "sharded" or checks.is_traced(data) or jax.sharding.get_abstract_mesh().manual_axes:
        return data
    if execution.mesh not in data.placements:
        moving = without_host_rows(data)
        require_room({"the data": trees.size_in_bytes(moving)}, execution.mesh, STORE_ELSEWHERE)
        with jax.ensure_compile_time_eval():
            # Without a mesh the copy stays uncommitted, and so meets a state wherever that is.
            placed = jax.device_put(moving) if execution.mesh is None else replicate(moving, execution)
        data.placements[execution.mesh] = placed
    return data.placements[execution.mesh]


def place_state(state: State, data: FederatedData, execution: Execution) -> State:
    """`state` on the devices. One that was made from sharded data is there already."""
    if data.storage == "host":  # Its table stays on the host.
        return replicate(state.replace(clients={}), execution).replace(clients=state.clients)
    return state if data.storage == "sharded" else replicate(state, execution)


def without_host_rows(data: FederatedData) -> FederatedData:
    return data.map_splits(lambda split: split.replace(examples={})) if data.storage == "host" else data
