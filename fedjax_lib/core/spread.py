"""Run one function for many clients: sharded over devices, looped over chunks, vmapped within a chunk.

This is the only module that knows of `vmap`, padding places and collectives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from fedjax_lib.core import trees
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.devices import DEVICE_AXIS, EVERYWHERE, SHARDED, Execution, data_specs, state_specs
from fedjax_lib.core.loops import repeat
from fedjax_lib.core.state import State
from fedjax_lib.core.types import PyTree

_SMALL_LEAF = 2**18


class Results(NamedTuple):
    """What a visit yields for one member, and `spread` for all.

    Attributes:
        summed: Added up chunk by chunk, in the memory of one chunk.
        stacked: One row a member, in the members' order; zeros for those that were not visited.
        kept: Left on the device that made it, until `store` writes it to the clients' table.
    """

    summed: PyTree = None
    stacked: PyTree = None
    kept: PyTree = None


def spread(
    visit: Callable[[PyTree, State, FederatedData, bool], Results],
    members: PyTree,
    costs: jax.Array,
    homes: Any,
    state: State,
    data: FederatedData,
    execution: Execution,
) -> Results:
    """Call `visit(member, state, data, chunked)` for every member whose cost is not zero.

    `homes` names the device that holds each member's data. If it is None, any device can take any member.
    """
    count, devices = len(costs), execution.num_devices
    share = -(-count // devices)
    width = -(-share // -(-share // min(execution.chunk_width or 1, share)))  # Chunks as even as can be.
    chunks = -(-(share if homes is None else count) // width)

    def on_device(device: Any, members: PyTree, costs: Any, homes: Any, state: State, data: FederatedData) -> Results:
        queue = _queue(costs, homes, device, devices, chunks * width).reshape(chunks, width)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def run_chunk(positions: jax.Array) -> Results:
            if width == 1:
                summed, *rows = visit(trees.take(members, positions[0]), state, data, False)
                return Results(summed, *jax.tree.map(lambda leaf: leaf[None], rows))
            # An empty place repeats the chunk's first member, which costs no extra steps.
            real = positions < count
            chunk = trees.take(members, jnp.where(real, positions, positions[0]))
            summed, *rows = jax.vmap(lambda member: visit(member, state, data, True))(chunk)
            return Results(jax.tree.map(lambda leaf: _sum_where(real, leaf), summed), *rows)

        def add_chunk(index: jax.Array, so_far: Results) -> Results:
            chunk = run_chunk(queue[index])
            return Results(
                jax.tree.map(jnp.add, so_far.summed, chunk.summed),
                trees.put(so_far.stacked, queue[index], chunk.stacked),
                trees.put(so_far.kept, index, chunk.kept),
            )

        shapes = jax.eval_shape(run_chunk, queue[0])
        # No device keeps more rows than it has clients.
        filled = chunks if homes is None else min(chunks, -(-len(data.resident) // width))
        blank = Results(
            trees.zeros_like(shapes.summed),
            jax.tree.map(lambda row: jnp.zeros((count, *row.shape[1:]), row.dtype), shapes.stacked),
            jax.tree.map(lambda row: jnp.zeros((filled, *row.shape), row.dtype), shapes.kept),
        )
        results = repeat(jnp.sum(queue[:, 0] < count), chunks, add_chunk, blank)
        return results._replace(kept=jax.tree.map(_merge_leading_axes, (queue[:filled], results.kept)))

    if execution.mesh is None:
        return on_device(0, members, costs, homes, state, data)

    def on_all_devices(*inputs: PyTree) -> Results:
        summed, stacked, kept = on_device(lax.axis_index(DEVICE_AXIS), *inputs)
        return Results(*_sum_over_devices((summed, stacked)), kept)  # type: ignore[call-arg]

    in_specs = (EVERYWHERE, EVERYWHERE, EVERYWHERE, state_specs(state, data), data_specs(data))
    return _shard_map(on_all_devices, execution, in_specs, Results(EVERYWHERE, EVERYWHERE, SHARDED))(
        members, costs, homes, state, data
    )


def store(table: PyTree, kept: PyTree, clients: jax.Array, data: FederatedData, execution: Execution) -> PyTree:
    """Write what `spread` kept into the rows of `clients`, its members' ids. An id of `NOBODY` is skipped."""
    if not jax.tree.leaves(table):
        return table

    def write(table: PyTree, kept: PyTree, clients: jax.Array, data: FederatedData) -> PyTree:
        if execution.mesh is not None and data.storage != "sharded":
            kept = lax.all_gather(kept, DEVICE_AXIS, tiled=True)
        positions, rows = kept
        ids = clients.at[positions].get(mode="fill", fill_value=NOBODY)
        return trees.put(table, jnp.where(ids == NOBODY, NOBODY, data.slot(ids)), rows)

    if execution.mesh is None:
        return write(table, kept, clients, data)
    spec = SHARDED if data.storage == "sharded" else EVERYWHERE
    return _shard_map(write, execution, (spec, SHARDED, EVERYWHERE, data_specs(data)), spec)(table, kept, clients, data)


def _shard_map(function: Callable[..., Any], execution: Execution, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    # With check_vma on, a client's gradient of the replicated model would be summed over devices.
    return jax.shard_map(function, mesh=execution.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _queue(costs: jax.Array, homes: Any, device: Any, devices: int, places: int) -> jax.Array:
    """One device's members, the costliest first so that like costs share a chunk. `len(costs)` is an empty place."""
    count = len(costs)
    if homes is not None:
        costs = jnp.where(homes == device, costs, 0)
    order = jnp.argsort(costs, descending=True, stable=True).astype(jnp.int32)
    order = jnp.where(costs[order] > 0, order, count)
    turns = jnp.arange(places)
    if homes is None:  # Dealing back and forth gives the devices like totals.
        turns = turns * devices + jnp.where(turns % 2 == 0, device, devices - 1 - device)
    return order.at[turns].get(mode="fill", fill_value=count)


def _merge_leading_axes(array: jax.Array) -> jax.Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _sum_where(real: jax.Array, stacked: jax.Array) -> jax.Array:
    kept = jnp.where(real.reshape(-1, *[1] * (stacked.ndim - 1)), stacked, 0)
    return kept.sum(axis=0, dtype=stacked.dtype)


def _sum_over_devices(tree: PyTree) -> PyTree:
    """One collective for all the small leaves of a dtype: each makes the devices wait for one another."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[Any, list[int]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault(leaf.dtype.name if leaf.size <= _SMALL_LEAF else index, []).append(index)
    for indices in groups.values():
        flat, unflatten = ravel_pytree([leaves[index] for index in indices])
        for index, total in zip(indices, unflatten(lax.psum(flat, DEVICE_AXIS).astype(flat.dtype)), strict=True):
            leaves[index] = total
    return jax.tree.unflatten(structure, leaves)
