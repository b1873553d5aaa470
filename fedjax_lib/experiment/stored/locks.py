"""One writer a folder, on any file system. This module must not import JAX."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from fedjax_lib.errors import UsageError

LOCK = ".lock"
LEASE = ".lease"
_LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def holding(folder: Path, on_loss: Callable[[], None]) -> Iterator[None]:
    """Lock `folder`, or refuse. `on_loss` is called, from another thread, if another process takes it over."""
    try:
        lock = _acquire(folder, on_loss)
    except filelock.Timeout:
        raise UsageError(f"Another process is running in {folder}. Wait for it, or stop it.") from None
    except PermissionError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        yield


def _acquire(folder: Path, on_loss: Callable[[], None]) -> filelock.AcquireReturnProxy:
    """The kernel's lock, which ends with its process; or else a lease, which ends when it is no longer renewed."""
    try:
        # The library's own fallback is a plain file, which only the host of a dead holder can clear.
        return filelock.FileLock(folder / LOCK, fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lease = filelock.SoftFileLease(
        folder / LEASE,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / 10,
        on_compromise=lambda _: on_loss(),
    )
    with contextlib.suppress(filelock.Timeout):
        return lease.acquire(blocking=False)
    # A killed study leaves a lease in each of its runs too. One wait serves for them all.
    before = _renewals(folder)
    held = lease.acquire(timeout=1.25 * _LEASE_SECONDS)
    for path, _ in before & _renewals(folder):
        path.unlink(missing_ok=True)
    return held


def _renewals(folder: Path) -> set[tuple[Path, int]]:
    """The leases of the folders within, each with the time of its last renewal."""
    renewals = set()
    for path in folder.glob(f"*/**/{LEASE}"):
        with contextlib.suppress(FileNotFoundError):
            renewals.add((path, path.stat().st_mtime_ns))
    return renewals
