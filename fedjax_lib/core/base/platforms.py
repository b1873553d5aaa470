"""The code path of a program, which follows the platform that it is compiled for.

A CPU wants narrow chunks, loops that stop early, and convolutions as matrix products. An accelerator wants few and
large kernels, in loops whose length it knows. Both give the same results up to rounding.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import PyTree

CodePath = Literal["cpu", "accelerator"]
FORCED_PATH = "FEDJAX_LIB_CODE_PATH"
Function = TypeVar("Function", bound=Callable[..., Any])

# Unlike a variable of our own, this is part of the key under which `jax.jit` keeps a trace.
code_path = jax.make_user_context(None)


def on_accelerator() -> bool:
    """Whether the code being traced is for an accelerator: within a `specialised` function, or else by default."""
    return (code_path.value or path_for(device_of(None))) == "accelerator"


def specialised(function: Function, mesh: Mesh | None = None) -> Function:
    """`function`, on the code path of the platform that it ends up on.

    Under someone else's `jax.jit`, without a mesh, that is known only when the program is lowered. Then both paths
    are traced, and lowering keeps one.
    """

    def on(path: CodePath, arguments: tuple[PyTree, ...]) -> PyTree:
        with code_path(path):
            return function(*arguments)

    def call(*arguments: PyTree) -> PyTree:
        if code_path.value or mesh is not None or os.environ.get(FORCED_PATH) or not is_staged():
            return on(path_for(device_of(mesh, arguments)), arguments)
        on_cpu, elsewhere = (partial(on, path, arguments) for path in get_args(CodePath))
        return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)

    return cast(Function, call)


def path_for(device: jax.Device) -> CodePath:
    """The code path of a device, unless one is already chosen or the environment forces one."""
    if chosen := code_path.value or os.environ.get(FORCED_PATH):
        checks.choice(FORCED_PATH, chosen, get_args(CodePath))
        return cast(CodePath, chosen)
    return "cpu" if device.platform == "cpu" else "accelerator"


def device_of(mesh: Mesh | None, arguments: PyTree = ()) -> jax.Device:
    """A device on which a call with these arguments runs, by JAX's own rule."""
    if mesh is not None:
        return (mesh.local_devices or [mesh.devices.flat[0]])[0]
    for leaf in jax.tree.leaves(arguments):
        if not checks.is_traced(leaf) and getattr(leaf, "committed", False):
            return next(iter(leaf.devices()))
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def is_staged() -> bool:
    """Whether operations are being recorded for later, as under `jax.jit`."""
    return is_transformed() and checks.is_traced(jnp.zeros(()))


def is_transformed() -> bool:
    """Whether the caller runs under any of JAX's transformations."""
    with jax.core.eval_context():
        plain = get_opaque_trace_state()
    return bool(get_opaque_trace_state() != plain)
