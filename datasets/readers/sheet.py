"""A table as its file holds it, with enough about each row to say where a fault is."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedjax_lib.datasets.records import require_size
from fedjax_lib.datasets.source import find_name, plain_name
from fedjax_lib.errors import UsageError

MOST_TEXT_BYTES = 2 * 10**9
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
_DELIMITERS = ",;\t|"
_OPENING_CHARACTERS = 2**20
_OPENING_ROWS = 100
_SMALLER = "Keep fewer rows or columns, or pass memory maps to datasets.from_flat."


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Named columns of cells.

    Attributes:
        name: The file, for messages.
        columns: Text, or the types that the file gave them.
        place: From a row's index to where its file has it, such as "data.csv, line 7".
        semicolons: Whether a row, or every row, is from a file divided by semicolons, where a point need not be
            the decimal mark.
    """

    name: str
    columns: dict[str, Any]
    place: Callable[[int], str]
    semicolons: np.ndarray | bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str | None:
        """The column of that name, letter case and stray spaces aside."""
        return self._by_plain_name.get(plain_name(name))

    def only(self, names: Sequence[str]) -> "Sheet":
        """Those columns, under those spellings of their names."""
        found = {name: self.find(name) for name in names}
        if lacking := [name for name in names if found[name] is None]:
            raise UsageError(f"{self.name} lacks the column {lacking[0]!r}. It has: {', '.join(self.columns)}.")
        return dataclasses.replace(self, columns={name: self.columns[own] for name, own in found.items() if own})

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.columns}

    @classmethod
    def of(cls, name: str, table: pa.Table, place: Callable[[int], str] | None = None) -> "Sheet":
        names = _column_names(table.column_names, name)
        if not len(table):
            raise UsageError(f"{name} has no rows below its header.")
        return cls(name, dict(zip(names, table.columns, strict=True)), place or (lambda row: f"{name}, row {row + 1}"))


def read_sheet(path: Path, label: str) -> Sheet:
    """A CSV, TSV or Parquet file. In text, the header is the first row that has the column `label`."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        about = pa.parquet.read_metadata(path)
        groups = map(about.row_group, range(about.num_row_groups))
        cells = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        require_size(str(path), 8 * max(cells, about.num_rows * about.num_columns), _SMALLER)
        return Sheet.of(str(path), pa.parquet.read_table(path))
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{path} is a workbook or an archive. Save the table as CSV or Parquet.")
    require_size(str(path), path.stat().st_size, _SMALLER, MOST_TEXT_BYTES)
    with (gzip.open if magic.startswith(b"\x1f\x8b") else open)(path, "rb") as file:
        content = file.read(MOST_TEXT_BYTES + 1)
    require_size(f"{path}, unpacked, at least", len(content), _SMALLER, MOST_TEXT_BYTES)
    return _parse(str(path), decode(content, path), label)


def decode(content: bytes, path: Path) -> str:
    if (text := charset_normalizer.from_bytes(content, threshold=1, cp_isolation=_ENCODINGS).best()) is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(text).lstrip("\ufeff")


def stack(sheets: Sequence[Sheet]) -> Sheet:
    """Sheets one below another. Their columns are matched by name."""
    first = sheets[0]
    starts = np.cumsum([0, *map(len, sheets)])
    for sheet, other in itertools.chain.from_iterable(((first, each), (each, first)) for each in sheets[1:]):
        if lacking := [name for name in other.columns if sheet.find(name) is None]:
            raise UsageError(f"{sheet.name} lacks the column {lacking[0]!r}, which {other.name} has.")

    def joined(name: str) -> Any:
        parts = [sheet.columns[sheet.find(name) or name] for sheet in sheets]
        if len({part.type for part in parts}) > 1:
            parts = [part.cast(pa.string()) for part in parts]
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return sheets[index].place(row - starts[index])

    semicolons = np.concatenate([np.broadcast_to(sheet.semicolons, len(sheet)) for sheet in sheets])
    return Sheet(first.name, {name: joined(name) for name in first.columns}, place, semicolons)


def _parse(name: str, text: str, label: str) -> Sheet:
    delimiter, header, header_lines = _find_header(name, text[:_OPENING_CHARACTERS], label)
    body = text[sum(map(len, itertools.islice(io.StringIO(text[:_OPENING_CHARACTERS], newline=""), header_lines))) :]

    def records() -> Iterator[tuple[int, list[str]]]:
        return ((header_lines + line, cells) for line, _, cells in _rows(body, delimiter))

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(f"{delimiter} \t\xa0") else "skip"

    def read(text: str, delimiter: str) -> pa.Table:
        names = list(map(str, range(len(header))))
        return pa.csv.read_csv(
            pa.BufferReader((text + "\n").encode()),
            pa.csv.ReadOptions(column_names=names, block_size=2**24, use_threads=False),
            pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    try:
        if f'{delimiter} "' in body:
            raise pa.ArrowInvalid("pyarrow takes a quote after a space for text")
        table = read(body, delimiter)
    except pa.ArrowInvalid:  # Python's reader is slower, but it knows the line.
        table = read(_tidied(name, records(), header, delimiter), delimiter)
    table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], header)
    filled = np.array([pc.not_equal(column, "").to_numpy() for column in table.columns])
    used = [index for index, column in enumerate(header) if column or filled[index].any()]
    table = table.select(used).filter(filled.any(axis=0))
    sheet = Sheet.of(name, table, lambda row: f"{name}, line {next(itertools.islice(records(), row, None))[0]}")
    if "\n" in table.columns[-1][-1].as_py() and not body.rstrip(f"{delimiter} \t\r\n").endswith('"'):
        raise UsageError(f"{sheet.place(len(sheet) - 1)}, column {header[-1]!r}: a quote opens and never closes.")
    return dataclasses.replace(sheet, semicolons=delimiter == ";")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not blank: its first line, its last, and its cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    last = 0
    for cells in reader:
        first = last + 1
        last = reader.line_num
        if any(cell.strip() for cell in cells):
            yield first, last, [cell.strip() for cell in cells]


def _tidied(name: str, records: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str) -> str:
    """The rows as plain CSV of the header's width. Only empty cells at a row's end may differ from it."""
    tidy = io.StringIO()
    named = max(index for index, column in enumerate(header) if column) + 1
    writer = csv.writer(tidy, delimiter=delimiter)
    for line, cells in records:
        if len(cells) < named or any(cells[len(header) :]):
            cause = (
                f"so column {header[len(cells)]!r} has none. Complete the row, or delete it if it is no example"
                if len(cells) < named
                else f"so some lie past column {header[-1]!r}. Put quotes around a value that holds {delimiter!r}"
            )
            raise UsageError(f"{name}, line {line} has {len(cells)} cells and the header {len(header)}, {cause}.")
        writer.writerow([*cells, *[""] * len(header)][: len(header)])
    return tidy.getvalue()


def _find_header(name: str, opening: str, label: str) -> tuple[str, list[str], int]:
    """The delimiter, the header's cells, and the lines up to its end. A header is about as wide as the rows below."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows: list[tuple[int, int, list[str]]] = []
        with contextlib.suppress(csv.Error):  # Under a wrong delimiter, a wide row is one overlong cell.
            rows.extend(itertools.islice(_rows(opening, delimiter), _OPENING_ROWS))
        for index, (_, last, cells) in enumerate(rows):
            below = statistics.mode([len(row[2]) for row in rows[index + 1 :]] or [0])
            if (named := sum(map(bool, cells))) > 1:
                rank = find_name(label, cells) is not None, 2 * named > below, len(cells) == below, -last, named
                candidates.append((rank, delimiter, cells, last))
    if not candidates:
        raise UsageError(f"{name} has no row of several cells divided by commas, semicolons, tabs or bars.")
    return max(candidates)[1:]


def _column_names(header: Sequence[Any], file: str) -> list[str]:
    names = [" ".join(str(name).split()) or f"unnamed {index + 1}" for index, name in enumerate(header)]
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        if seen.setdefault(plain_name(name), index) != index:
            first = seen[plain_name(name)]
            raise UsageError(f"{file}: columns {first + 1} and {index + 1} are both called {name!r}. Rename one.")
    return names


def sheet_of_frame(name: str, frame: Any) -> Sheet:
    """A frame of any library that Arrow can read. A pandas index is no column."""
    if hasattr(frame, "iloc"):
        columns = [_arrow_column(frame.iloc[:, index]) for index in range(frame.shape[1])]
        return Sheet.of(name, pa.table(columns, list(map(str, frame.columns))))
    try:
        return Sheet.of(name, pa.table(frame))
    except (TypeError, pa.ArrowException) as error:
        raise UsageError(f"{name} is not a table: {error}") from None


def _arrow_column(series: Any) -> Any:
    try:
        return pa.array(series)
    except pa.ArrowException:  # Mixed types are read as text, and the stray cell is then named.
        return pa.array(series.astype("string"))
