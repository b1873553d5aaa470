"""The files that a method leaves in its run folder: a first line, and one more after every round."""

import codecs
import hashlib
import os

from fedjax_lib.core.base.state import State
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import multihost
from fedjax_lib.experiment.stored.checkpoints import Snapshot
from fedjax_lib.experiment.stored.folder import RunFolder


class Journals:
    """Keeps those files in step with the rounds. It is true while there are any, and rounds must come one by one."""

    def __init__(self, folder: RunFolder, algorithm: Algorithm, start: Snapshot) -> None:
        """Read the files up to `start`. A first line waits for the first round, which may yet be refused."""
        state = start.state
        self._folder = folder
        self._algorithm = algorithm
        self._names = list(algorithm.journals(state))
        self._last: dict[str, str] = {}
        self._saved: dict[str, bytes] = {}
        for name, write in algorithm.journals(state).items() if multihost.is_primary() else ():
            if state.round:
                lines = self._read(name, int(state.round), start.journals.get(name))
                self._saved[name] = _joined(lines)
                self._last[name] = lines[-1].decode(errors="replace")
            else:
                self._last[name] = write(state, None)
        self._digests = {name: hashlib.sha256(self._saved.get(name, b"")) for name in self._last}

    def __bool__(self) -> bool:
        return bool(self._names)

    @property
    def digests(self) -> dict[str, str]:
        """Of each file as it is now."""
        return {name: digest.hexdigest() for name, digest in self._digests.items()}

    def rewind(self) -> None:
        """Forget the lines of the rounds that are about to be run again."""
        while self._saved:
            name, content = self._saved.popitem()
            self._folder.write(self._folder.path / name, content)

    def append(self, state: State, *, durable: bool) -> None:
        """Add the round that `state` has just completed. Lines must be durable before their checkpoint is saved."""
        journals = self._algorithm.journals(state)
        self._names = [name for name in self._names if name in journals]  # A later stage may keep none.
        for name in self._names if multihost.is_primary() else ():
            previous = self._last[name]
            self._last[name] = journals[name](state, self._last[name])
            is_first = state.round == 1
            lines = [previous, self._last[name]] if is_first else [self._last[name]]
            content = _joined([line.encode() for line in lines])
            self._digests[name].update(content)
            with (self._folder.path / name).open("wb" if is_first else "ab") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())

    def _read(self, name: str, completed: int, digest: str | None) -> list[bytes]:
        """The lines of the saved rounds, without what an editor adds: blank lines, other line ends, a leading mark."""
        path = self._folder.path / name
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.is_file() else b""
        lines = [line for line in content.splitlines() if line.strip()]
        for candidate in (content.split(b"\n"), lines):  # The method's own lines may be blank.
            if hashlib.sha256(_joined(candidate[: completed + 1])).hexdigest() == digest:
                return candidate[: completed + 1]
        whole = lines if content.endswith(b"\n") else lines[:-1]
        if len(whole) <= completed:
            raise UsageError(
                f"{path} has {len(whole)} lines, and needs {completed + 1} for the {completed} rounds that are saved. "
                "Restore it, or start a new run."
            )
        if digest is not None:
            raise UsageError(f"{path} was edited after round {completed} was saved. Restore it, or start a new run.")
        return whole[: completed + 1]


def _joined(lines: list[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
