"""Run one function for many clients: sharded over devices, looped over chunks, vmapped within a chunk.

This is the only module that knows of `vmap`, padding places and collectives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from fedjax_lib.core import trees
from fedjax_lib.core.devices import DEVICE_AXIS, Execution
from fedjax_lib.core.loops import repeat
from fedjax_lib.core.types import PyTree

_SMALL_LEAF = 2**18

Visit = Callable[[PyTree, PyTree, bool], tuple[PyTree, PyTree]]


def spread(
    visit: Visit, members: PyTree, costs: jax.Array, shared: PyTree, execution: Execution
) -> tuple[PyTree, PyTree]:
    """Call `visit(member, shared, chunked) -> (to_sum, to_stack)` for every member whose cost is not zero.

    Returns the sum of the first results, which takes the memory of one chunk, and the stack of the second
    ones in the members' order, with zeros for members that were not visited.
    """
    count, devices = len(costs), execution.num_devices
    places = -(-count // devices)
    chunks = -(-places // min(execution.chunk_width or 1, places))
    width = -(-places // chunks)

    def on_device(device: Any, members: PyTree, costs: jax.Array, shared: PyTree) -> tuple[PyTree, PyTree]:
        queue = _deal(costs, devices, chunks * width)[device].reshape(chunks, width)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def run_chunk(positions: jax.Array) -> tuple[PyTree, PyTree]:
            if width == 1:
                to_sum, to_stack = visit(trees.take(members, positions[0]), shared, False)
                return to_sum, jax.tree.map(lambda leaf: leaf[None], to_stack)
            # An empty place repeats the chunk's first member, which costs no extra steps.
            real = positions < count
            chunk = trees.take(members, jnp.where(real, positions, positions[0]))
            to_sum, to_stack = jax.vmap(lambda one: visit(one, shared, True))(chunk)
            return jax.tree.map(lambda leaf: _sum_where(real, leaf), to_sum), to_stack

        def add_chunk(index: jax.Array, results: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            to_sum, to_stack = run_chunk(queue[index])
            return jax.tree.map(jnp.add, results[0], to_sum), trees.put(results[1], queue[index], to_stack)

        sums, rows = jax.eval_shape(run_chunk, queue[0])
        stacks = jax.tree.map(lambda row: jnp.zeros((count, *row.shape[1:]), row.dtype), rows)
        return repeat(jnp.sum(queue[:, 0] < count), chunks, add_chunk, (trees.zeros_like(sums), stacks))

    if execution.mesh is None:
        return on_device(0, members, costs, shared)

    # With check_vma on, a client's gradient of the replicated model would be summed over devices.
    @jax.shard_map(mesh=execution.mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    def on_all_devices(*inputs: PyTree) -> tuple[PyTree, PyTree]:
        return _sum_over_devices(on_device(lax.axis_index(DEVICE_AXIS), *inputs))

    return on_all_devices(members, costs, shared)


def _deal(costs: jax.Array, devices: int, places: int) -> jax.Array:
    """Each device's members, the costliest first; `len(costs)` marks an empty place.

    Like costs then share a chunk, and dealing back and forth gives the devices like totals.
    """
    count = len(costs)
    order = jnp.argsort(costs, descending=True, stable=True).astype(jnp.int32)
    order = jnp.where(costs[order] > 0, order, count)
    hands = jnp.pad(order, (0, devices * places - count), constant_values=count).reshape(places, devices)
    return jnp.where(jnp.arange(places)[:, None] % 2 == 1, hands[:, ::-1], hands).T


def _sum_where(real: jax.Array, stacked: jax.Array) -> jax.Array:
    kept = jnp.where(real.reshape(-1, *[1] * (stacked.ndim - 1)), stacked, 0)
    return kept.sum(axis=0, dtype=stacked.dtype)


def _sum_over_devices(tree: PyTree) -> PyTree:
    """One collective for all the small leaves of a dtype: each makes the devices wait for one another."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[Any, list[int]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault(leaf.dtype if leaf.size <= _SMALL_LEAF else index, []).append(index)
    for indices in groups.values():
        flat, unflatten = ravel_pytree([leaves[index] for index in indices])
        for index, total in zip(indices, unflatten(lax.psum(flat, DEVICE_AXIS).astype(flat.dtype)), strict=True):
            leaves[index] = total
    return jax.tree.unflatten(structure, leaves)
