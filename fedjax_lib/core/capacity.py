"""Refuse what cannot fit in a device's memory before it starts."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from fedjax_lib.core import checks
from fedjax_lib.errors import UsageError

STORE_ELSEWHERE = (
    "Keep data and client state on the host with fj.on_host(data) (execution.storage=host), or divide them "
    "among devices with fj.shard(data) (execution.storage=sharded)."
)
_ASSUMED_BYTES = 16 * 10**9


def device_memory(mesh: Mesh | None) -> int:
    """The bytes that each device can use: `FEDJAX_LIB_DEVICE_GB` if that is set. CPU devices share the host's."""
    if given := os.environ.get("FEDJAX_LIB_DEVICE_GB"):
        try:
            return int(float(given) * 1e9)
        except ValueError:
            raise UsageError(f"FEDJAX_LIB_DEVICE_GB must be a number of gigabytes; got {given!r}.") from None
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    if devices[0].platform == "cpu":
        return _host_memory() // len(devices)
    return (devices[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_BYTES)


def require_room(needs: Mapping[str, int], mesh: Mesh | None, fix: str) -> None:
    """Refuse `needs`, bytes by what they are for, if a device has less than their sum."""
    available = device_memory(mesh)
    if sum(needs.values()) > available:
        parts = " and ".join(f"{size / 1e9:.3g} GB for {what}" for what, size in needs.items())
        raise UsageError(f"This needs {parts}, and a device has {available / 1e9:.3g} GB.\n{fix}")


def require_room_to_run(program: Any, arguments: Any, mesh: Mesh | None) -> None:
    """Refuse a jitted `program` by the compiler's own count. The compilation is the one that the call will use."""
    if checks.is_traced((arguments, jax.numpy.zeros(()))):
        return
    traced = program.trace(*arguments)
    if checks.is_traced(traced.jaxpr.consts):
        return
    if (usage := traced.lower().compile().memory_analysis()) is not None:
        held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        working = usage.temp_size_in_bytes
        smaller = "Lower chunk_width or batch_size; if the method keeps every reply, lower the cohort's size."
        fix = STORE_ELSEWHERE if held > working else smaller
        require_room({"data and state": held, "working memory": working}, mesh, fix)


def _host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _ASSUMED_BYTES
    with contextlib.suppress(OSError, ValueError):  # A container's limit.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
