"""`jax.jit` as the engine uses it: on the platform's code path, and to the same bits in every process."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from fedjax_lib.core.platforms import code_path, device_of, is_staged, is_transformed, path_for, specialised

DETERMINISTIC = {
    "xla_gpu_deterministic_ops": True,  # No kernel that adds in the order in which its threads arrive.
    "xla_gpu_autotune_level": 0,  # No kernel that is chosen by a timing, which another process may not repeat.
}
"""The `compiler_options` of `jax.jit` under which a GPU repeats its results bit for bit."""


class Program:
    """`function` under `jax.jit`, for the devices of `mesh` or else of its arguments.

    The `leading` arguments come before those of every call.
    XLA takes options for whole programs only, so under the caller's own transformation there are none.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh | None = None,
        deterministic: bool = True,
        leading: tuple[Any, ...] = (),
        **options: Any,
    ) -> None:
        self._mesh = mesh
        self._deterministic = deterministic
        self._leading = leading
        self._plain = jax.jit(function, **options)
        self._repeatable = jax.jit(function, compiler_options=DETERMINISTIC, **options)

    def __call__(self, *arguments: Any) -> Any:
        if is_staged():
            return specialised(lambda: self._plain(*self._leading, *arguments), self._mesh)()
        device = device_of(self._mesh, arguments)
        with code_path(path_for(device)):
            return self._jitted(device)(*self._leading, *arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        """What a call with these arguments, or with ones of these shapes, would compile."""
        device = device_of(self._mesh, arguments)
        with code_path(path_for(device)):
            return self._jitted(device).lower(*self._leading, *arguments)

    def _jitted(self, device: Any) -> Any:
        repeatable = self._deterministic and device.platform == "gpu" and not is_transformed()
        return self._repeatable if repeatable else self._plain
