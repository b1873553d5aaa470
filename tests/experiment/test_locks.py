"""A folder's lock on a file system without `flock`, as Lustre is often mounted."""

import errno
import fcntl
import subprocess
import sys
import time

import pytest

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.stored import locks
from fedjax_lib.experiment.stored.folder import Folder, RunFolder

SECONDS = 1.0
KILLED_ON_ANOTHER_NODE = f"""
import contextlib, errno, fcntl, os, pathlib, socket, sys
from fedjax_lib.experiment.stored import folder, locks

def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = no_flock, lambda: "another-node", {SECONDS}
with contextlib.ExitStack() as held:
    for path in sys.argv[1:]:
        held.enter_context(folder.Folder(pathlib.Path(path)).locked())
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def _without_flock(monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", SECONDS)


def test_a_killed_studys_locks_expire_together_and_a_live_one_holds(tmp_path):
    (run := tmp_path / "runs" / "000").mkdir(parents=True)
    subprocess.run([sys.executable, "-P", "-c", KILLED_ON_ANOTHER_NODE, tmp_path, run], check=True)
    assert len(list(tmp_path.rglob(locks.LEASE))) == 2
    with Folder(tmp_path).locked():
        assert not (run / locks.LEASE).exists()
        with pytest.raises(UsageError, match="Another process"), Folder(tmp_path).locked():
            pass


def test_a_process_whose_lease_was_taken_writes_no_more(tmp_path):
    folder = Folder(tmp_path)

    def keep_writing():
        for _ in range(500):
            folder.append(tmp_path / "metrics.jsonl", [])
            time.sleep(0.02)

    with folder.locked():
        (tmp_path / locks.LEASE).unlink()
        with pytest.raises(UsageError, match="lost its lock"):
            keep_writing()


def test_a_new_folder_is_claimed_and_given_back(tmp_path):
    with pytest.raises(UsageError, match="A mistake"), RunFolder.create(tmp_path / "run", Request({}, {})):
        raise UsageError("A mistake.")
    assert not list(tmp_path.iterdir())
