"""How many clients should run side by side on a device."""

import dataclasses

import jax

from fedjax_lib.core import trees
from fedjax_lib.core.capacity import device_memory
from fedjax_lib.core.cohort import Cohort
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.devices import Execution
from fedjax_lib.core.task import Task

_CPU_CACHE_BYTES = 2 * 2**20
_MODEL_COPIES = 6  # The model, its gradient, optimiser state, the reply, and a method's own vectors.


def with_width(cohort: Cohort, task: Task) -> Cohort:
    """`cohort` with its chunk width decided."""
    width = choose_width(task, cohort.data, cohort.work.rows(cohort.data.train), cohort.execution)
    return cohort.replace(execution=dataclasses.replace(cohort.execution, chunk_width=width))


def choose_width(task: Task, data: FederatedData, batch_rows: int, execution: Execution) -> int:
    """The chunk width that `execution` gives, or else one that suits the model and the device.

    A CPU is fastest when a chunk stays in its cache. An accelerator wants as many clients as fit in
    half of its memory.
    """
    if execution.chunk_width is not None:
        return execution.chunk_width
    device = jax.local_devices()[0] if execution.mesh is None else execution.mesh.local_devices[0]
    budget = _CPU_CACHE_BYTES if device.platform == "cpu" else device_memory(execution.mesh) // 2
    return max(1, budget // client_footprint(task, data, batch_rows))


def client_footprint(task: Task, data: FederatedData, batch_rows: int) -> int:
    """An estimate of the bytes that one client needs while it trains."""
    example = jax.eval_shape(data.sample)
    key = jax.eval_shape(jax.random.key, 0)
    model = jax.eval_shape(task.init, key, example)
    forward = jax.make_jaxpr(task.loss)(model, example, key)
    activations = trees.size_in_bytes([example, *(out.aval for eqn in forward.eqns for out in eqn.outvars)])
    return max(1, _MODEL_COPIES * trees.size_in_bytes(model) + batch_rows * activations)
