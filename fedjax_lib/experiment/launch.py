"""Opening a run's folder, alone or as one of several processes. JAX is imported only for several."""

import contextlib
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import exits
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.stored.folder import PROBE, PathLike, ReadOnlyFolder, RunFolder, local_path

_SECONDS_TO_APPEAR = 15.0  # A network file system shows a new file to other hosts after a delay.


class ClusterOptions(NamedTuple):
    """The command line's options for several processes."""

    distributed: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


SINGLE_PROCESS = ClusterOptions()


@contextlib.contextmanager
def run_folder(
    path: PathLike | None, request: Request | None, options: ClusterOptions = SINGLE_PROCESS
) -> Iterator[RunFolder]:
    """A new folder for `request`, or without one the run that is at `path`."""
    path = None if path is None else local_path(path)
    if options == SINGLE_PROCESS and not is_distributed():
        with _opened(path, request) as folder, exits.advising(how_to_resume(folder.path)):
            yield folder
        return
    if path is None:
        raise UsageError("Several processes need --out, naming a folder that all of them can reach.")
    from fedjax_lib.experiment import cluster, multihost
    from fedjax_lib.experiment.backends import start_backends
    from fedjax_lib.experiment.programs import keep_programs

    if options != SINGLE_PROCESS:
        cluster.join(options.coordinator, options.processes, options.process_id)
    with cluster.all_or_none(), contextlib.ExitStack() as stack:
        if options != SINGLE_PROCESS:
            cluster.offer_reachable_address()
        keep_programs()
        start_backends()
        refusal = None
        try:
            folder = (
                stack.enter_context(_opened(path, request)) if multihost.is_primary() else ReadOnlyFolder(path, request)
            )
        except UsageError as error:
            refusal = error
        if any(multihost.all_max(refusal is not None)):
            raise refusal or UsageError(f"Process 0 could not open {path}. Its output says why.")
        stack.enter_context(exits.before_leaving(lambda status: folder.abandon() if status == exits.MISUSED else None))
        _require_shared(folder)
        with exits.advising(how_to_resume(path)):
            yield folder
            multihost.barrier()  # The folder is whole before any process goes on to read it.


def is_distributed() -> bool:
    """Whether the calling program has joined other processes."""
    if "jax" not in sys.modules:
        return False
    import jax

    return jax.distributed.is_initialized()


def refuse_study_on_several(options: ClusterOptions = SINGLE_PROCESS) -> None:
    if options != SINGLE_PROCESS or (is_distributed() and sys.modules["jax"].process_count() > 1):
        raise UsageError("A sweep or a comparison uses one process. Start it without joining a cluster.")


def how_to_resume(path: Path) -> str:
    return f"Continue with: fedjax-lib resume {shlex.quote(str(path))}"


def _opened(path: Path | None, request: Request | None) -> contextlib.AbstractContextManager[RunFolder]:
    if request is not None:
        return RunFolder.create(path, request)
    assert path is not None
    return RunFolder.open(path)


def _require_shared(folder: RunFolder) -> None:
    """Process 0 writes a file of a new name, which a copy of the folder on another host cannot hold."""
    import jax

    from fedjax_lib.experiment import multihost

    (number,) = multihost.all_max(secrets.randbits(24))  # Exact in float32.
    marker = folder.path / f"{PROBE}{int(number)}"
    try:
        folder.append(marker, [], durable=True)
        multihost.barrier()
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (seen := _is_listed(marker)) and time.monotonic() < deadline:
            time.sleep(0.1)
        (blind,) = multihost.all_max(-1 if seen else jax.process_index())
    finally:
        for each in folder.path.glob(f"{PROBE}*"):
            folder.remove(each)
    if blind >= 0:
        raise UsageError(
            f"{folder.path} is not shared: process {int(blind)} does not see what process 0 writes there. "
            "Name the same folder for every process, on a file system that all hosts mount."
        )


def _is_listed(file: Path) -> bool:
    """Listing a folder refreshes a network file system's cache, where asking for one name may not."""
    return file in file.parent.glob("*")
