"""members.jsonl: a line for each member of each round. This module must not import JAX."""

import codecs
import hashlib
import json
from collections.abc import Sequence

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.stored.folder import RunFolder, json_lines
from fedjax_lib.experiment.stored.json_files import Row, damaged


class MembersFile:
    """Keeps the file in step with the checkpoints, each of which has a digest of it so far."""

    def __init__(self, folder: RunFolder, completed: int, digests: dict[str, str], *, is_wanted: bool) -> None:
        """Read it up to the round `completed`. A run may begin or cease to want records when it resumes."""
        path = folder.members
        lines = _lines(folder)
        while lines and ((last := _parsed(lines[-1])) is None or last["round"] > completed):
            lines.pop()
        self._folder = folder
        self._exists = is_wanted or path.is_file()
        self._saved = b"".join(line + b"\n" for line in lines)
        self._digest = hashlib.sha256(self._saved)
        if is_wanted and digests.get(path.name) not in (None, self._digest.hexdigest()):
            raise UsageError(
                f"{path} {'was edited' if path.is_file() else 'went missing'} after round {completed} was saved. "
                "Restore it, or go on without it, with output.members=false."
            )

    @property
    def digests(self) -> dict[str, str]:
        return {self._folder.members.name: self._digest.hexdigest()} if self._exists else {}

    def rewind(self, *, owner_only: bool) -> None:
        """Forget the lines of the rounds that are about to be run again."""
        if self._exists:
            self._folder.write(self._folder.members, self._saved, owner_only=owner_only)
        self._saved = b""

    def append(self, records: Sequence[Row], *, durable: bool) -> None:
        """Lines must be durable before their checkpoint is saved."""
        if self._exists:
            text = json_lines(records)
            self._digest.update(text.encode())
            self._folder.append_text(self._folder.members, text, durable=durable)


def read_members(folder: RunFolder) -> list[Row]:
    """Every record. A last line that a kill has cut off is passed over."""
    if not folder.members.is_file():
        raise UsageError(f"The run in {folder.path} kept no records of its members. Run it with output.members=true.")
    records = list(map(_parsed, _lines(folder)))
    if None in records[:-1]:
        raise damaged(folder.members, f"record {records.index(None) + 1} is not a member's")
    return list(filter(None, records))


def _lines(folder: RunFolder) -> list[bytes]:
    """Without what an editor adds: blank lines, other line ends, a leading mark."""
    content = folder.members.read_bytes().removeprefix(codecs.BOM_UTF8) if folder.members.is_file() else b""
    return [line for line in content.splitlines() if line.strip()]


def _parsed(line: bytes) -> Row | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get("round")) is int else None
