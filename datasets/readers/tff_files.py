"""The two containers of TensorFlow Federated, read without TensorFlow.

An HDF5 file holds one split, as arrays at /examples/CLIENT/FIELD. A SQLite file holds several, as a table "examples"
with a split's name, a client and a serialised tf.train.Example in each row.
"""

import contextlib
import dataclasses
import sqlite3
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from fedjax_lib.datasets.files import refusing
from fedjax_lib.datasets.records import require_size
from fedjax_lib.errors import UsageError

Fields = dict[str, np.ndarray]
"""Arrays with one row an example. Strings are objects of bytes."""

TOO_MANY = "Take fewer clients, with data.name=tff and data.most_clients."
_BYTES_A_TEXT = 500  # A sentence and its words as Python's objects.
_IMAGE_SHAPES = {
    ("pixels", 28 * 28): (28, 28),
    ("image", 32 * 32 * 3): (32, 32, 3),
    ("image", 84 * 84 * 3): (84, 84, 3),
}
"""An Example holds flat lists. These are the shapes of EMNIST, CIFAR-100 and CelebA."""


@dataclasses.dataclass(frozen=True)
class Hdf5Split:
    path: Path
    name: str = ""

    def __str__(self) -> str:
        return str(self.path)

    def sizes(self) -> dict[str, int]:
        """Each client's number of examples."""
        with self._clients() as clients:
            return {client: max(map(len, group.values()), default=0) for client, group in clients.items()}

    def first(self, client: str) -> Fields:
        with self._clients() as clients:
            return {field: _checked(self, client, field, array)[:1] for field, array in clients[client].items()}

    def read(self, fields: Sequence[str], wanted: Collection[str]) -> dict[str, Fields]:
        found = {}
        size = 0
        with self._clients() as clients:
            for client in wanted:
                group = clients[client]
                arrays = {field: _checked(self, client, field, group.get(field)) for field in fields}
                size += sum(array.nbytes for array in arrays.values())
                require_size(str(self), size, TOO_MANY)
                found[client] = {field: _narrowed(field, array[()]) for field, array in arrays.items()}
        return found

    @contextlib.contextmanager
    def _clients(self) -> Iterator[h5py.Group]:
        with _reading(self.path, TypeError, AttributeError), h5py.File(self.path, "r") as file:
            clients = file.get("examples")
            if not isinstance(clients, h5py.Group) or not isinstance(next(iter(clients.values()), None), h5py.Group):
                raise UsageError(
                    f"{self} is not in TensorFlow Federated's layout: it needs arrays at /examples/CLIENT/FIELD. "
                    "Save other arrays as an .npz file."
                )
            yield clients


@dataclasses.dataclass(frozen=True)
class SqliteSplit:
    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path} ({self.name})"

    def sizes(self) -> dict[str, int]:
        """Each client's number of examples."""
        with _connected(self.path) as database:
            query = "SELECT CAST(client_id AS TEXT), COUNT(*) FROM examples WHERE split_name = ? GROUP BY 1"
            return dict(database.execute(query, [self.name]))

    def first(self, client: str) -> Fields:
        with contextlib.closing(self._examples(None, {client})) as examples:
            return {field: value[None] for field, value in next(examples)[1].items()}

    def read(self, fields: Sequence[str], wanted: Collection[str]) -> dict[str, Fields]:
        rows: dict[str, list[Fields]] = {client: [] for client in wanted}
        for client, example in self._examples(fields, rows):
            rows[client].append(example)
        found = {}
        for client in wanted:
            own = rows.pop(client)
            if uneven := [field for field in fields if len({example[field].shape for example in own}) > 1]:
                raise UsageError(f"{self}: the examples of client {client!r} differ in the length of {uneven[0]!r}.")
            found[client] = {field: np.stack([example[field] for example in own]) for field in fields}
        return found

    def _examples(
        self, fields: Sequence[str] | None, wanted: Collection[str]
    ) -> Generator[tuple[str, Fields], None, None]:
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

        query = (
            "SELECT CAST(client_id AS TEXT), serialized_example_proto FROM examples WHERE split_name = ? ORDER BY rowid"
        )
        with _reading(self.path, DecodeError, TypeError), _connected(self.path) as database:
            for client, serialised in database.execute(query, [self.name]):
                if client not in wanted:
                    continue
                features = Example.FromString(serialised).features.feature
                example = {}
                for field in fields or features:
                    if (kind := features[field].WhichOneof("kind") if field in features else None) is None:
                        raise UsageError(f"{self}: an example of client {client!r} lacks {field!r}.")
                    example[field] = _values(field, kind, getattr(features[field], kind).value)
                yield client, example


Split = Hdf5Split | SqliteSplit


def splits_of(path: Path) -> list[Split]:
    if path.suffix.lower() in (".lzma", ".bz2"):
        raise UsageError(f"{path} is packed. Unpack it with xz or tar, and give what it holds.")
    if path.suffix.lower() in (".h5", ".hdf5"):
        return [Hdf5Split(path)]
    with _connected(path) as database:
        names = database.execute("SELECT DISTINCT split_name FROM examples ORDER BY 1").fetchall()
    return [SqliteSplit(path, str(name)) for (name,) in names]


def bytes_of(example: Fields) -> int:
    """About what one example takes once it is read."""
    return sum(_BYTES_A_TEXT if x.dtype.kind in "OS" else _narrowed(field, x).nbytes for field, x in example.items())


def _reading(path: Path, *others: type[Exception]) -> contextlib.AbstractContextManager[None]:
    start = f"Cannot read {path} as a file of TensorFlow Federated: "
    return refusing(start, ".", RuntimeError, sqlite3.Error, *others)


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    read_only = f"{path.absolute().as_uri()}?mode=ro"
    with _reading(path), contextlib.closing(sqlite3.connect(read_only, uri=True)) as database:
        yield database


def _checked(split: Hdf5Split, client: str, field: str, array: object) -> h5py.Dataset:
    if not isinstance(array, h5py.Dataset) or not array.ndim:
        raise UsageError(f"{split}: client {client!r} has no array {field!r} with a row an example.")
    require_size(f"{split}: {field!r} of client {client!r}", array.nbytes, "Is the file damaged?")
    return array


def _values(field: str, kind: str, values: Sequence[float | bytes]) -> np.ndarray:
    dtype = {"float_list": np.float32, "int64_list": np.int64, "bytes_list": object}[kind]
    array = np.array(values[:], dtype)
    shape = _IMAGE_SHAPES.get((field, array.size), () if array.size == 1 else array.shape)
    return _narrowed(field, array.reshape(shape))


def _narrowed(field: str, array: np.ndarray) -> np.ndarray:
    """Images of bytes are stored as 64-bit integers."""
    is_image = field in ("image", "pixels") and array.dtype.kind == "i" and array.ndim > 1 and array.size
    return array.astype(np.uint8) if is_image and 0 <= array.min() <= array.max() <= 255 else array
