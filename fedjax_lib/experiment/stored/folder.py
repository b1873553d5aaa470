"""Folders that are written so that they can be resumed whenever the process dies. This module must not import JAX."""

import contextlib
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.request import Request, read_toml

FORMAT = 1
"""The version of the layout of run and study folders, with their configs and checkpoints."""

Row = dict[str, Any]
PathLike = str | os.PathLike[str]
ROLL_CALL = ".roll-call-"
_PARTIAL, _LOCK = ".partial", ".lock"
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:")  # One letter is a Windows drive.


class Folder:
    """A folder that one process writes at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.report = path / "report.html"

    def write(self, path: Path, content: str | bytes) -> None:
        """Leave either the old file or the whole new one."""
        partial = path.with_name(path.name + _PARTIAL)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)

    def write_json(self, path: Path, value: Any, indent: int | None = 2) -> None:
        self.write(path, json.dumps(_finite(value), indent=indent) + "\n")

    def append(self, path: Path, rows: Iterable[Row], *, durable: bool = False) -> None:
        with path.open("a", encoding="utf-8") as file:
            file.write(_lines(rows))
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another process is running in {self.path}. Wait for it, or stop it.") from None
        except PermissionError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            yield

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock a new or empty folder."""
        self.refuse_if_used()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UsageError(f"Cannot create {self.path}: {error.strerror}. Choose another --out.") from None
        with self.locked():
            self.refuse_if_used()
            yield

    def refuse_if_used(self) -> None:
        leftovers = {_LOCK, f"request.json{_PARTIAL}", f"study.json{_PARTIAL}"}
        if self.path.is_file() or {entry.name for entry in self.path.glob("*")} - leftovers:
            raise UsageError(
                f"{self.path} already exists, and is never overwritten.\n"
                f"Choose another --out, or continue what is there with: fedjax-lib resume {self.path}"
            )

    def give_back(self, files: Iterable[Path], keep_folder: bool) -> None:
        """Undo a claim that came to nothing."""
        for file in (*files, self.path / _LOCK):
            self.remove(file)
        if not keep_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()


class RunFolder(Folder):
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config = path / "config.toml"
        self.encoding = path / "encoding.json"
        self.metrics = path / "metrics.jsonl"
        self.clock = path / "clock.jsonl"
        self.checkpoints = path / "checkpoints"
        self.clients = path / "clients.json"
        self.model = path / "model.msgpack"
        self.signature = path / "model.json"
        self.summary = path / "summary.json"
        # Stands in for the config during the seconds that loading JAX and the data take.
        self._request = path / "request.json"
        self._is_new = self._existed = False

    @classmethod
    @contextlib.contextmanager
    def create(cls, path: Path | None, request: Request) -> Iterator["RunFolder"]:
        """Claim a new or empty folder. If the request or its code fails before the first round, it is given back."""
        folder = cls(path or fresh_path(request.name))
        folder._is_new, folder._existed = True, folder.path.exists()
        with folder.claimed():
            folder.write(folder._request, request.dumps())
            try:
                yield folder
            except Exception as error:
                if not isinstance(error, OSError):
                    folder.abandon()
                raise

    def abandon(self) -> None:
        """Give the folder back, if it is new and no round has been played."""
        if self._is_new and not self.read_metrics():
            self.give_back([self._request, self.config, self.encoding, self.metrics, self.clock], self._existed)

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["RunFolder"]:
        folder = cls(path)
        if not folder.is_begun:
            raise UsageError(f"{path} is not a run folder: it has no config.toml. Start one with `fedjax-lib run`.")
        with folder.locked():
            yield folder

    @property
    def is_begun(self) -> bool:
        return self.config.is_file() or self._request.is_file()

    def read_request(self) -> Request:
        if self.config.is_file():
            return Request(read_toml(self.config), {})
        return Request(**read_json(self._request))

    def write_config(self, text: str) -> None:
        self.write(self.config, text)
        self.remove(self._request)

    def read_metrics(self) -> list[Row]:
        return read_lines(self.metrics)

    def rewind(self, rounds: int) -> None:
        """Forget the rounds after a checkpoint, which are about to be played again."""
        for path in (self.metrics, self.clock):
            self.write(path, _lines(row for row in read_lines(path) if row["round"] <= rounds))

    def append_metrics(self, rows: Iterable[Row], *, durable: bool) -> None:
        """Rows must be durable before their checkpoint is saved, or a power cut could leave a gap."""
        self.append(self.metrics, rows, durable=durable)

    def write_summary(self, summary: Row) -> None:
        """A run has ended once it has a summary, so this comes after all that belongs to its end."""
        self.write_json(self.summary, summary)


class Onlooker(RunFolder):
    """The run folder of a process that is not the first of its run: it reads, and leaves the writing to that one."""

    def __init__(self, path: Path, request: Request | None) -> None:
        super().__init__(path)
        self._given = request

    def read_request(self) -> Request:
        return self._given or super().read_request()

    def write(self, path: Path, content: str | bytes) -> None:
        pass

    def append(self, path: Path, rows: Iterable[Row], *, durable: bool = False) -> None:
        pass

    def remove(self, path: Path) -> None:
        pass


def local_path(path: PathLike) -> Path:
    """`path`, unless it is a URL. pathlib reads gs://bucket as gs:/bucket, in a local folder called "gs:"."""
    first, *rest = Path(path).parts or [""]
    if _SCHEME.fullmatch(first):
        advice = "Mount the bucket or server, as with gcsfuse or s3fs, and give the path of the mounted folder."
        if first.lower() == "file:":
            advice, rest = "Give the plain path.", ["", *rest]
        raise UsageError(f"{first}//{'/'.join(rest)} is a URL, and only folders can be used. {advice}")
    return Path(path)


def read_json(path: Path) -> Any:
    """The contents of a file that we wrote, or an empty dict if there is none."""
    try:
        return json.loads(path.read_text("utf-8")) if path.is_file() else {}
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Was it edited?") from None


def read_lines(path: Path) -> list[Row]:
    """The rows of a JSON Lines file, up to the first that was cut off."""
    rows = []
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as lines:
        for line in lines:
            rows.append(json.loads(line))
    return rows


def fresh_path(name: str, suffix: str = "") -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{attempt}" for attempt in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name + suffix)).exists())


def _lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(_finite(row)) + "\n" for row in rows)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
