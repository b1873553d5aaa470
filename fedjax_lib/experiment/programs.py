"""Compiled programs, kept on disk from run to run.

JAX writes them from process 0 alone. Its own size limit fails on entries that were written without one, and makes
every read wait for one lock. It has no public hook for either, so two of its private functions are replaced.
"""

import contextlib
import os
import stat
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, compiler

from fedjax_lib.datasets.files import cache_folder
from fedjax_lib.experiment.stored.folder import local_path

_MOST_BYTES = 2 * 2**30
_jax_store = compilation_cache.get_file_cache


class Store:
    """A folder that drops its least recently used programs. Any number of processes use it without a lock."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path = path
        self._most_bytes = most_bytes

    def get(self, key: str) -> bytes | None:
        program = None
        with contextlib.suppress(OSError):
            program = self._file(key).read_bytes()
            os.utime(self._file(key))
        return program

    def put(self, key: str, value: bytes) -> None:
        if len(value) > self._most_bytes:
            return
        unfinished = self._path / f"{uuid.uuid4().hex}.partial"
        try:
            unfinished.write_bytes(value)
            with contextlib.suppress(FileNotFoundError):  # Another process has trimmed it away.
                unfinished.replace(self._file(key))
        finally:
            unfinished.unlink(missing_ok=True)
        self.trim()

    def trim(self) -> None:
        files = []
        room = self._most_bytes
        for path in self._path.rglob("*"):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                if stat.S_ISREG((status := path.stat()).st_mode):
                    files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _file(self, key: str) -> Path:
        return self._path / f"{key}-cache"


def keep_programs() -> None:
    """Keep them in the cache folder, unless the caller has named a folder to JAX."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None:
        folder = local_path(cache_folder()) / "programs"
        limit = settings["jax_compilation_cache_max_size"]
        with contextlib.suppress(OSError):  # Without a cache, runs only start more slowly.
            folder.mkdir(parents=True, exist_ok=True)
            (store := Store(folder, _MOST_BYTES if limit < 0 else limit)).trim()
            compilation_cache.get_file_cache = partial(_store_at, {str(folder): store})
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # A bucket is shared by all hosts, and limits how often one name is written.
    if jax.distributed.is_initialized() and "://" not in (jax.config.values["jax_compilation_cache_dir"] or ""):
        compiler._cache_write = _write_from_any_process


def _store_at(ours: dict[str, Store], path: str) -> Any:
    return (ours[path], path) if path in ours else _jax_store(path)


def _write_from_any_process(
    cache_key: str,
    compile_time_secs: float,
    module_name: str,
    backend: Any,
    executable: Any,
    host_callbacks: Sequence[object] = (),
) -> None:
    """Hosts may have caches of their own, and a program's key may depend on the process.

    JAX 0.10 passes `host_callbacks`, and 0.11 does not.
    """
    if not host_callbacks and compile_time_secs >= jax.config.values["jax_persistent_cache_min_compile_time_secs"]:
        with contextlib.suppress(OSError, jax.errors.JaxRuntimeError):  # It is then compiled again next time.
            compilation_cache.put_executable_and_time(
                cache_key, module_name, executable, backend, int(compile_time_secs)
            )
