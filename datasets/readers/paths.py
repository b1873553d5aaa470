"""What a file or folder holds, and which reader takes it."""

import collections
import contextlib
import csv
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.files import DAMAGE
from fedjax_lib.datasets.readers import leaf
from fedjax_lib.datasets.readers.arrays import Part, read_parts
from fedjax_lib.datasets.readers.image_inputs import read_pictures
from fedjax_lib.datasets.readers.npz import read_npz, unpacked_size
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import read_sheet
from fedjax_lib.datasets.readers.table import read_table
from fedjax_lib.datasets.records import Categories, Records, require_size
from fedjax_lib.datasets.source import Source, find_name
from fedjax_lib.errors import UsageError

_FORMATS = {
    "tables": (".csv", ".tsv", ".tab", ".parquet", ".pq"),
    "arrays": (".npz",),
    "LEAF files": (".json",),
    "images": (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    "TFF files": (".h5", ".hdf5", ".sqlite", ".sqlite3", ".db", ".lzma"),
}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".p")


@dataclasses.dataclass(frozen=True)
class Place:
    """The files of the training set, of the test set, or of the public data."""

    root: Path
    files: Sequence[Path]

    def client_of(self, file: Path) -> str | None:
        """In a folder, each file is a client."""
        name = file.relative_to(self.root).as_posix()
        return name.removesuffix(".gz").rpartition(".")[0] if self.root.is_dir() else None


Places = dict[str, Place]
"""By use: "train", and perhaps "test" and "public"."""


def read_path(path: Path, test: Path | None, public: Path | None, roles: Roles) -> Source:
    for name, given in {"path": path, "test": test, "public": public}.items():
        if given is not None and not given.exists():
            raise UsageError(f"{name} is {given}, which does not exist.")
    if _format_of(path) == "TFF files":
        from fedjax_lib.datasets.readers.tff import read_tff

        return read_tff(path, test, public, roles)
    everything = _visible_files(path)
    folders = [each.name for each in path.iterdir() if each.is_dir()] if path.is_dir() else []
    if train_folder := find_name("train", folders):
        test_folder = find_name("test", folders) or find_name("val", folders) or find_name("validation", folders)
        path, test = path / train_folder, test or (path / test_folder if test_folder else None)
    kind, roots = _format_of(path), {"train": path, "test": test, "public": public}
    places = {use: Place(root, _files_of(root, kind)) for use, root in roots.items() if root is not None}
    _require_public_apart(places)
    used = {file for place in places.values() for file in place.files}
    require_size(str(path), sum(file.stat().st_size for file in used) * (kind != "images"), "Use fewer files.")
    try:
        read = {"tables": _tables, "arrays": _arrays, "LEAF files": _leaf, "images": _images}[kind](places, roles)
        if isinstance(read, Source):
            return read
        unused = [file for file in everything if file not in used]
        return encode(
            _noting(read, [f"{len(unused):,} other files are not read, such as {file}." for file in unused[:1]])
        )
    except MemoryError:
        raise UsageError(f"{path} unpacks to more than fits in memory. Is one of its values far too long?") from None


def _noting(records: Records, notes: Sequence[str]) -> Records:
    """A file may be named after its client, so under a declared encoding a note about one is shown and not kept."""
    if not records.is_declared:
        return dataclasses.replace(records, notes=[*notes, *records.notes])
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return records


def _require_public_apart(places: Places) -> None:
    own = {file.resolve() for use, place in places.items() if use != "public" for file in place.files}
    if "public" in places and (both := [file for file in places["public"].files if file.resolve() in own]):
        raise UsageError(f"public has {both[0]}, which is among the clients' data. Give data that anyone may see.")


def _visible_files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    files = (file for file in root.rglob("*") if file.is_file())
    return sorted(f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(root).parts))


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _format_of(root: Path) -> str:
    """That of most of a folder's files. A single file of no known ending is a table."""
    suffixes = list(map(_suffix, _visible_files(root)))
    counts = {kind: sum(suffix in known for suffix in suffixes) for kind, known in _FORMATS.items()}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    if root.is_dir():
        raise UsageError(f"{root} holds no CSV, TSV, Parquet, .npz, JSON, HDF5, SQLite or image files.")
    if suffixes[0] in (*_PICKLES, ".npy"):
        raise UsageError(f"{root} is not read: nothing is ever unpickled. Save the data as CSV, Parquet or .npz.")
    return "tables"


def _files_of(root: Path, kind: str) -> list[Path]:
    if (own := _format_of(root)) != kind:
        raise UsageError(f"{root} holds {own}, and the training data {kind}. They must be alike.")
    return [file for file in _visible_files(root) if file == root or _suffix(file) in _FORMATS[kind]]


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"Cannot read {file}: it is nested too deeply.") from None
    except (*DAMAGE, RuntimeError, csv.Error, pa.ArrowException, Image.DecompressionBombError) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UsageError(f"Cannot read {file}: {cause}.") from None


def _tables(places: Places, roles: Roles) -> Records:
    roles.allow_only("tables", "label", "client", "features", "sensitive", "categorical", "kind", "decimal")
    sheets, names = collections.defaultdict(list), []
    for use, place in places.items():
        for file in place.files:
            with reading(file):
                sheets[use].append(read_sheet(file, roles.label))
            if (name := place.client_of(file)) is not None and places["train"].root.is_dir() and use != "public":
                names.append((name, len(sheets[use][-1])))
    clients = None
    if names:
        clients = Categories.of([name for name, _ in names])[np.repeat(range(len(names)), [size for _, size in names])]
    return read_table(sheets["train"], sheets["test"], roles, clients, sheets["public"])


def _arrays(places: Places, roles: Roles) -> Records:
    roles.allow_only(".npz files", "label", "client", "features", "kind", "shape")
    if len(roles.features) > 1:
        raise UsageError(f"features must name one array of an .npz file; got {', '.join(roles.features)}.")
    size = 0
    for place in places.values():
        for file in place.files:
            with reading(file):
                size += unpacked_size(file)
        require_size(f"{place.root}, unpacked,", size, "Pass memory maps to datasets.from_flat.")
    parts, notes = collections.defaultdict[str, list[Part]](list), list[str]()
    for use, place in places.items():
        for file in place.files:
            with reading(file):
                *splits, remarks = read_npz(file, dataclasses.replace(roles, client=None) if use == "public" else roles)
            notes += remarks
            for own, into in zip(splits, (use, "public" if use == "public" else "test"), strict=True):
                parts[into] += [
                    part._replace(clients=place.client_of(file)) if part.clients is None else part for part in own
                ]
    return _noting(read_parts(parts["train"], parts["test"], roles, public=parts["public"]), notes[:3])


def _leaf(places: Places, roles: Roles) -> Records | Source:
    roles.allow_only("LEAF files", "kind", "shape")
    parts = collections.defaultdict[str, list[Part]](list)
    for use, place in places.items():
        for file in place.files:
            with reading(file):
                parts[use] += leaf.read_leaf(file)
    return leaf.read_users(parts["train"], parts["test"], parts["public"], roles)


def _images(by_use: Places, roles: Roles) -> Records:
    roles.allow_only("folders of images", "shape")
    if "public" in by_use:
        raise UsageError("public does not apply to folders of images. List the classes in categories.label.")
    places = list(by_use.values())
    labelled = []
    for place in places:
        folders = [file.relative_to(place.root).parts[:-1] for file in place.files]
        for file, own in zip(place.files, folders, strict=True):
            if len(own) not in (1, 2) or len(own) != len(folders[-1]):
                raise UsageError(
                    f"{file} is out of place. Arrange all images as class/image, or as client/class/image."
                )
        labelled.append(([own[-1] for own in folders], [own[0] for own in folders] if len(folders[0]) == 2 else None))
    parts = [Part(str(place.root), place.files, *about) for place, about in zip(places, labelled, strict=True)]
    records = read_pictures(parts[:1], parts[1:], roles)
    undeclared = records.undeclared and records.undeclared._replace(takes_public=False)
    return dataclasses.replace(records, undeclared=undeclared)
