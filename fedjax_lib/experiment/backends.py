"""Starting JAX's devices for a command."""

import warnings

import jax
from jax.extend.backend import backends

from fedjax_lib.core.placement.devices import use_all_cores
from fedjax_lib.errors import UsageError


def start_backends(cpu_devices: int | None = None) -> None:
    """Use every core. Beside an accelerator the CPU stays available, since JAX runs host callbacks on it."""
    asked = jax.config.values["jax_platforms"]
    if not asked or "cpu" in asked.split(","):
        with warnings.catch_warnings(action="ignore"):  # A program that calls us may have started JAX.
            use_all_cores(cpu_devices)
        return
    jax.config.update("jax_platforms", f"{asked},cpu")
    try:
        found = set(backends())
        reason = ""
    except RuntimeError as error:
        found = set()
        reason = f"\n{error}"
    finally:
        jax.config.update("jax_platforms", asked)
    if found <= {"cpu"}:  # JAX passes over "cuda" where it sees no GPU, and would train on the CPU.
        raise UsageError(
            f"JAX_PLATFORMS is {asked!r}, but JAX finds no such device. "
            f"Check the driver and JAX's installation, or unset it.{reason}"
        )
