"""The files of a report. They replace an earlier report's, and never a file that a user wrote or edited.

A page ends with the hashes of itself and of its files, which is how a later one knows them.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from fedjax_lib.errors import UsageError

PAGE = "report.html"
_NAME = r"figures/[a-z0-9-]+\.(?:pdf|png)|table\.(?:csv|md|tex)"
_SEAL = b"\n<!-- sha256\n"
_END = b"\n-->\n"
_HASH = re.compile(rf"^([0-9a-f]{{64}}) ({_NAME}|report\.html)$", re.MULTILINE)
_LINK = re.compile(rf'<a href="({_NAME})" download>')
_HEAD = b"""content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""


def file_name(title: str, taken: Collection[str]) -> str:
    """A title may hold a user's text, so only its plain letters and digits reach the file system."""
    return _numbered("-".join(re.findall("[a-z0-9]+", title.lower()))[:60] or "figure", taken)


def write_files(out: Path, page: str, linked: Mapping[str, bytes]) -> None:
    """Write the page and the files that it links to, and remove what is left unchanged of the page that it replaces."""
    hashes = "\n".join(f"{_sha256(content)} {name}" for name, content in {**linked, PAGE: page.encode()}.items())
    files = {**linked, PAGE: page.encode() + _SEAL + hashes.encode() + _END}
    earlier = _read(out / PAGE) or b""
    ours = _unchanged(out, earlier)
    unsure = _unsealed(out, earlier)
    for name, content in files.items():
        if name not in ours | unsure and os.path.lexists(out / name) and _read(out / name) != content:
            raise UsageError(
                f"{out / name} is not as a report left it, and is never overwritten. Move it away, or write the "
                "report elsewhere: fedjax-lib report DIR... --out FOLDER"
            )
    _replace(out, files, unsure)
    for name in ours.difference(files):
        (out / name).unlink()


def _replace(out: Path, files: Mapping[str, bytes], to_set_aside: Collection[str]) -> None:
    """All are written before any takes its place, so that a full disk changes nothing."""
    partials = {name: out / f"{name}.{os.getpid()}.partial" for name in files}
    try:
        for name, partial in partials.items():
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(files[name])
        _set_aside(out, to_set_aside)
        for name, partial in partials.items():
            partial.replace(out / name)
    finally:
        for partial in filter(Path.is_file, partials.values()):
            partial.unlink()


def _unchanged(out: Path, page: bytes) -> set[str]:
    """Those of a page and its files that still have the hashes which it lists."""
    body, _, seal = page.rpartition(_SEAL)
    listed = {name: digest for digest, name in _HASH.findall(seal.decode(errors="replace"))}
    found = {name: _read(out / name) for name in listed} | {PAGE: body if seal.endswith(_END) else None}
    return {name for name, content in found.items() if content is not None and _sha256(content) == listed.get(name)}


def _unsealed(out: Path, page: bytes) -> set[str]:
    """A page of ours that lists no hashes, and its files. Any of them may have been edited."""
    if _SEAL in page or _HEAD not in page:
        return set()
    return {name for name in (PAGE, *_LINK.findall(page.decode(errors="replace"))) if (out / name).is_file()}


def _set_aside(out: Path, names: Collection[str]) -> None:
    aside = out / _numbered("earlier-report", {entry.name for entry in out.iterdir()})
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).rename(aside / name)


def _numbered(stem: str, taken: Collection[str]) -> str:
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
