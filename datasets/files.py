"""Published files: from the user's folder if they are there, else downloaded once."""

import contextlib
import dataclasses
import gzip
import logging
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from fedjax_lib.errors import UsageError

DAMAGE = (OSError, EOFError, ValueError, LookupError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
"""What reading a file raises when it is not what it should be."""


def cache_folder() -> Path:
    """Where downloads and compiled programs are kept: `FEDJAX_LIB_CACHE`, or the user's cache folder."""
    import platformdirs

    return Path(os.environ.get("FEDJAX_LIB_CACHE") or platformdirs.user_cache_dir("fedjax_lib")).expanduser()


class File(NamedTuple):
    """A file's contents, no longer gzipped, and where it lies."""

    path: Path
    content: bytes

    @classmethod
    def of(cls, path: Path, content: bytes) -> "File":
        with blaming_damage(path):
            return cls(path, gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)


@contextlib.contextmanager
def refusing(start: str, end: str, *others: type[Exception]) -> Iterator[None]:
    """Turn what a damaged file raises, and `others`, into a refusal with the cause between `start` and `end`."""
    damage: tuple[type[Exception], ...] = (*DAMAGE, *others)
    try:
        yield
    except UsageError:
        raise
    except damage as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UsageError(f"{start}{cause}{end}") from None


def blaming_damage(path: Path, *others: type[Exception]) -> contextlib.AbstractContextManager[None]:
    return refusing(f"{path} is damaged, or not the published file (", "). Replace or delete it.", *others)


@dataclasses.dataclass(frozen=True)
class Publication:
    """A data set as its publisher offers it.

    Attributes:
        name: Its folder, under `FEDJAX_LIB_DATA` and in the cache.
        url: The address that its downloads are under.
        checksums: The SHA-256 of each download, or None where it is not known.
        archive: The one download that holds all its files, if they do not come one by one.
    """

    name: str
    url: str
    checksums: Mapping[str, str | None]
    archive: str | None = None

    def read(self, *files: str) -> list[File]:
        """The files from `FEDJAX_LIB_DATA`, gzipped or not and unpacked or not; or else from a verified download."""
        if self.archive is not None and not all(map(self._own, files)):
            archive = self.fetch(self.archive)
            found = _members(archive, lambda member: _which(member, files))
            with blaming_damage(archive):
                return [File.of(archive, found[file]) for file in files]
        return [File.of(path, path.read_bytes()) for path in map(self.fetch, files)]

    def find(self, pattern: str) -> list[tuple[re.Match[str], File]]:
        """The files whose paths end in `pattern`, in order, from the archive or from wherever it was unpacked."""
        search = re.compile(rf"(?:^|/)(?:{pattern})$").search

        def wanted(name: str) -> str | None:
            return name if search(name) and not Path(name).name.startswith(".") else None

        own = os.environ.get("FEDJAX_LIB_DATA")
        root = Path(own or "", self.name).expanduser()
        unpacked = os.walk(root, followlinks=True) if own and not self._own(self.archive or "") else ()
        names = (Path(folder, file).relative_to(root).as_posix() for folder, _, files in unpacked for file in files)
        if not (found := {name: (root / name).read_bytes() for name in filter(wanted, names)}):
            root = self.fetch(self.archive or "")
            found = _members(root, wanted)
        if not found:
            raise UsageError(f"{root} holds none of the files of {self.name}. Replace or delete it.")
        return [(match, File(root / name, found[name])) for name in sorted(found) if (match := search(name))]

    def fetch(self, file: str) -> Path:
        return self._own(file) or self._download(file)

    def _own(self, file: str) -> Path | None:
        if not (folder := os.environ.get("FEDJAX_LIB_DATA")):
            return None
        names = (name for each in (file, Path(file).name) for name in (each, f"{each}.gz", each.removesuffix(".gz")))
        forms = (Path(folder, self.name, name).expanduser() for name in names)
        return next((path for path in forms if path.is_file()), None)

    def _download(self, file: str) -> Path:
        import pooch

        pooch.get_logger().setLevel(logging.WARNING)
        url = self.url + quote(file, "+")
        checksum = self.checksums[file]
        own = os.environ.get("FEDJAX_LIB_DATA")
        try:
            folder = cache_folder() / "data" / self.name
            path = Path(pooch.retrieve(url, checksum, file, folder, progressbar=sys.stderr.isatty()))
            if path.suffix == ".zip" and checksum is None and not _is_whole_zip(path):
                path.unlink()
                raise zipfile.BadZipFile
            return path
        except DAMAGE as error:
            cause = "its checksum was wrong" if "SHA256" in str(error) else type(error).__name__
            raise UsageError(
                f"Could not download {url} ({cause}).\nTry again, or get it another way and save it as "
                f"{Path(own or '$FEDJAX_LIB_DATA', self.name, file).expanduser()}"
                f"{'' if own else ', with FEDJAX_LIB_DATA set to a folder of your choice'}."
            ) from None


def _is_whole_zip(path: Path) -> bool:
    with contextlib.suppress(*DAMAGE), zipfile.ZipFile(path) as zipped:
        return zipped.testzip() is None
    return False


def _which(member: str, files: Sequence[str]) -> str | None:
    """The one of `files` that an archive's member is, under any folder of it."""
    return next((file for file in files if f"/{member}".endswith(f"/{file}")), None)


def _members(archive: Path, key_of: Callable[[str], str | None]) -> dict[str, bytes]:
    """The members that have a key. Nothing is extracted, so nothing can be left half-written."""
    with blaming_damage(archive):
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                return {key: zipped.read(member) for member in zipped.namelist() if (key := key_of(member))}
        with tarfile.open(archive) as tar:
            members = ((key, tar.extractfile(member)) for member in tar if (key := key_of(member.name)))
            return {key: member.read() for key, member in members if member}
