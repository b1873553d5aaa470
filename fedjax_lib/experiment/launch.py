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
from fedjax_lib.experiment.stored.folder import ROLL_CALL, Onlooker, PathLike, RunFolder, local_path

_SECONDS_TO_APPEAR = 15.0  # A network file system shows a new file to other hosts after a delay.


class Joining(NamedTuple):
    """The command line's options for several processes."""

    distributed: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


ALONE = Joining()


@contextlib.contextmanager
def run_folder(path: PathLike | None, request: Request | None, joining: Joining = ALONE) -> Iterator[RunFolder]:
    """A new folder for `request`, or without one the run that is at `path`."""
    path = None if path is None else local_path(path)
    if joining == ALONE and not has_partners():
        with _opened(path, request) as folder, exits.advising(how_to_resume(folder.path)):
            yield folder
        return
    if path is None:
        raise UsageError("Several processes need --out, naming a folder that all of them can reach.")
    from fedjax_lib.experiment import cluster, team
    from fedjax_lib.experiment.backends import start_backends
    from fedjax_lib.experiment.programs import keep_programs

    if joining != ALONE:
        cluster.join(joining.coordinator, joining.processes, joining.process_id)
    with cluster.all_or_none(), contextlib.ExitStack() as stack:
        if joining != ALONE:
            cluster.offer_reachable_address()
        keep_programs()
        start_backends()
        refusal = None
        try:
            folder = stack.enter_context(_opened(path, request)) if team.leads() else Onlooker(path, request)
        except UsageError as error:
            refusal = error
        if any(team.largest(refusal is not None)):
            raise refusal or UsageError(f"Process 0 could not open {path}. Its output says why.")
        stack.enter_context(exits.before_leaving(lambda status: folder.abandon() if status == exits.MISUSED else None))
        _require_shared(folder)
        with exits.advising(how_to_resume(path)):
            yield folder
            team.wait()  # The folder is whole before any process goes on to read it.


def has_partners() -> bool:
    """Whether the calling program has joined other processes."""
    if "jax" not in sys.modules:
        return False
    import jax

    return jax.distributed.is_initialized()


def refuse_study_on_several(joining: Joining = ALONE) -> None:
    if joining != ALONE or (has_partners() and sys.modules["jax"].process_count() > 1):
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
    from fedjax_lib.experiment import team

    (number,) = team.largest(secrets.randbits(24))  # Exact in float32.
    marker = folder.path / f"{ROLL_CALL}{int(number)}"
    try:
        folder.append(marker, [], durable=True)
        team.wait()
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (seen := _is_listed(marker)) and time.monotonic() < deadline:
            time.sleep(0.1)
        (blind,) = team.largest(-1 if seen else team.index())
    finally:
        for each in folder.path.glob(f"{ROLL_CALL}*"):
            folder.remove(each)
    if blind >= 0:
        raise UsageError(
            f"{folder.path} is not shared: process {int(blind)} does not see what process 0 writes there. "
            "Name the same folder for every process, on a file system that all hosts mount."
        )


def _is_listed(file: Path) -> bool:
    """Listing a folder refreshes a network file system's cache, where asking for one name may not."""
    return file in file.parent.glob("*")
