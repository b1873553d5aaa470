"""A table as its file holds it, with enough about each row to say where a fault is."""

import dataclasses
import gzip
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import charset_normalizer
import numpy as np
import pyarrow as pa

from fedjax_lib.datasets.records import require_size
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.errors import UsageError

MOST_TEXT_BYTES = 2 * 10**9
SMALLER = "Keep fewer rows or columns, or pass memory maps to datasets.from_flat."
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
_MOST_NAMES_SHOWN = 50


class NoRows(UsageError):
    """A file or a sheet has no example."""


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Named columns of cells.

    Attributes:
        name: The file, for messages.
        columns: Text, or the types that the file gave them.
        place: From a row's index to where its file has it, such as "data.csv, line 7".
        semicolons: Whether a row, or every row, is from a file divided by semicolons, where a point need not be
            the decimal mark.
        categorical: The columns that the file itself calls categories.
        faults: For a column that cannot be read, why. It matters only if the column is used.
        workbook: The workbook that it is a sheet of, if any.
    """

    name: str
    columns: dict[str, pa.ChunkedArray]
    place: Callable[[int], str]
    semicolons: np.ndarray | bool = False
    categorical: frozenset[str] = frozenset()
    faults: Mapping[str, str] = dataclasses.field(default_factory=dict)
    workbook: Path | None = None

    @classmethod
    def of(cls, name: str, table: pa.Table) -> "Sheet":
        return cls.of_columns(name, table.column_names, table.columns, lambda row: f"{name}, row {row + 1}")

    @classmethod
    def of_columns(
        cls, name: str, header: Sequence[str], columns: Sequence[pa.ChunkedArray], place: Callable[[int], str]
    ) -> "Sheet":
        """A column that is there twice, with the same cells, counts once."""
        if not columns or not len(columns[0]):
            raise NoRows(f"{name} has no rows below its header.")
        names = [" ".join(each.split()) or f"unnamed {index + 1}" for index, each in enumerate(header)]
        firsts: dict[str, int] = {}
        faults = {}
        for index, own in enumerate(names):
            first = firsts.setdefault(plain_name(own), index)
            if first != index and not columns[first].equals(columns[index]):
                faults[names[first]] = (
                    f"{name}: columns {first + 1} and {index + 1} are both called {own!r}, and they differ. "
                    "Rename one, or leave the name out of features."
                )
        kept = {names[index]: columns[index] for index in firsts.values()}
        categorical = frozenset(own for own, cells in kept.items() if pa.types.is_dictionary(cells.type))
        return cls(name, kept, place, categorical=categorical, faults=faults)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str | None:
        """The column of that name, letter case and stray spaces aside."""
        return name if name in self.columns else self._by_plain_name.get(plain_name(name))

    def found(self, names: Iterable[str]) -> list[str]:
        """The columns of those of the names that it has."""
        return [own for name in names if (own := self.find(name))]

    def is_like(self, other: "Sheet") -> bool:
        """Whether it is meant as more of the other's rows, and not as a note on them such as a list of the columns."""
        is_as_wide = len(self.columns) == len(other.columns) and len(self) > 2 * len(self.columns) + 10
        return is_as_wide or 2 * len(self.found(other.columns)) > len(other.columns)

    def only(self, names: Iterable[str]) -> "Sheet":
        """Those columns, under those spellings of their names. Each must be there and be readable."""
        owns = {}
        for name in names:
            if (own := self.find(name)) is None:
                shown = ", ".join(itertools.islice(self.columns, _MOST_NAMES_SHOWN))
                raise UsageError(f"{self.name} lacks the column {name!r}. It has: {shown}.")
            if own in self.faults:
                raise UsageError(self.faults[own])
            owns[name] = own
        columns = {name: self.columns[own] for name, own in owns.items()}
        categorical = frozenset(name for name, own in owns.items() if own in self.categorical)
        return dataclasses.replace(self, columns=columns, categorical=categorical, faults={})

    def take(self, rows: np.ndarray) -> "Sheet":
        """Those rows. Each still knows its place in the file."""
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        semicolons = np.broadcast_to(self.semicolons, len(self))[rows]
        return dataclasses.replace(
            self, columns=columns, place=lambda row: self.place(int(rows[row])), semicolons=semicolons
        )

    def refuse(self, name: str, faulty: np.ndarray, cause: str) -> NoReturn:
        """Name the first faulty cell of a column."""
        row = int(np.argmax(faulty))
        others = int(faulty.sum()) - 1
        value = self.columns[name][row].as_py()
        cell = "the empty cell" if value in (None, "") else f"{value!r:.60}"
        more = f" {others:,} more {'cell is' if others == 1 else 'cells are'} like it." if others else ""
        raise UsageError(f"{self.place(row)}, column {name!r}: {cell} {cause}.{more}")

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.columns}


def stack(sheets: Sequence[Sheet], names: Sequence[str] | None = None) -> Sheet:
    """Sheets one below another: the columns of those `names`, or else all, which each sheet then must have."""
    if names is None:
        require_same_columns(sheets)
        names = list(sheets[0].columns)
    sheets = [sheet.only(names) for sheet in sheets]
    if len(sheets) == 1:
        return sheets[0]
    starts = np.cumsum([0, *map(len, sheets)])

    def joined(name: str) -> pa.ChunkedArray:
        parts = [sheet.columns[name] for sheet in sheets]
        if len({part.type for part in parts}) > 1:
            parts = [part.cast(pa.string()) for part in parts]
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return sheets[index].place(row - starts[index])

    semicolons = np.concatenate([np.broadcast_to(sheet.semicolons, len(sheet)) for sheet in sheets])
    return Sheet(sheets[0].name, {name: joined(name) for name in names}, place, semicolons, sheets[0].categorical)


def require_same_columns(sheets: Sequence[Sheet]) -> None:
    first = sheets[0]
    for sheet, other in itertools.chain.from_iterable(((first, each), (each, first)) for each in sheets[1:]):
        if lacking := [name for name in other.columns if sheet.find(name) is None]:
            raise UsageError(f"{sheet.name} lacks the column {lacking[0]!r}, which {other.name} has.")


def read_text(path: Path) -> str:
    """The text of a file, which may be gzipped."""
    require_size(str(path), path.stat().st_size, SMALLER, MOST_TEXT_BYTES)
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    with (gzip.open if is_gzipped else open)(path, "rb") as file:
        content = file.read(MOST_TEXT_BYTES + 1)
    require_size(f"{path}, unpacked, at least", len(content), SMALLER, MOST_TEXT_BYTES)
    if (text := charset_normalizer.from_bytes(content, threshold=1, cp_isolation=_ENCODINGS).best()) is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(text).lstrip("\ufeff")
