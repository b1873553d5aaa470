"""What the cells of a column mean: numbers, in either convention, or names."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.records import Categories, Column
from fedjax_lib.errors import UsageError

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n", "<na>"]
_INFINITE = r"(?i)^[-+\x{2212}]?(inf|infinity|∞)$|^#div/0!$"
_PLAIN = r"^[-+.eE\d]+$"
_UNITS = "[$€£¥%]"
_SPACES = " \xa0\u202f\u2009'\u2019"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{2,3}})*[{thousands}{_SPACES}]\d{{3}})"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def as_text(cells: Any) -> Any:
    """Cells as trimmed text, empty where they are missing."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    return pc.utf8_trim_whitespace(pc.fill_null(cells.cast(pa.string()), ""))


def as_categories(cells: Any) -> Categories:
    """The distinct texts in order, so that the order of rows and files changes no code."""
    text = as_text(cells)
    names = pc.unique(text).sort()
    column = Categories(pc.index_in(text, names).to_numpy().astype(np.int32), tuple(names.to_pylist()))
    # An accent may be stored with its letter or after it.
    return column if pc.all(pc.string_is_ascii(names)).as_py() else column.grouped(partial(normalize, "NFC"))


def interpret(
    sheet: Sheet,
    names: Collection[str],
    decimal: str | None,
    notes: list[str],
    *,
    numbers: bool = False,
    usual: str | None = None,
    cell_by_cell: bool = False,
) -> dict[str, Column]:
    """Each named column as numbers if its cells are numbers or `numbers` says they must be, and else as categories.

    The decimal mark is `decimal`, or else the one that the cells show, or else `usual`. With `cell_by_cell`, a number
    is refused if only other cells tell how to read it.
    """
    columns: dict[str, Column] = {}
    candidates = {}
    for name in names:
        kind = (cells := sheet.columns[name]).type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = cells.cast(pa.float64(), safe=False).to_numpy()
            columns[name] = np.where(np.isinf(values), np.nan, values)
            notes += _infinities(name, np.isinf(values))
        elif (numerals := _Numerals(sheet, name)).are_numbers or numbers:
            candidates[name] = numerals
        else:
            columns[name] = _with_one_spelling_of_truth(as_categories(cells))
    columns |= {name: np.empty(len(sheet)) for name in candidates}
    for semicolons in np.unique(sheet.semicolons):  # Files of the two kinds need not agree.
        rows = np.broadcast_to(sheet.semicolons == semicolons, len(sheet))
        shown = {marks[0] for each in candidates.values() if len(marks := each.marks(rows)) == 1}
        for name, numerals in candidates.items():
            mark = numerals.choose_mark(rows, decimal, min(shown) if len(shown) == 1 else usual, semicolons)
            if cell_by_cell and decimal is None:
                numerals.refuse_doubtful(rows, semicolons or mark == ",")
            columns[name][rows] = numerals.values(rows, mark)  # type: ignore[index]
    for numerals in candidates.values():
        notes += numerals.remarks()
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and np.isinf(column).any():
            refuse(sheet, name, np.isinf(column), "is infinite. Correct it, or leave the cell empty")
    return {name: columns[name] for name in names}


def refuse(sheet: Sheet, name: str, faulty: np.ndarray, cause: str) -> NoReturn:
    """Name the first faulty cell of a column."""
    row = int(np.argmax(faulty))
    others = int(faulty.sum()) - 1
    value = sheet.columns[name][row].as_py()
    cell = "the empty cell" if value in (None, "") else f"{value!r:.60}"
    more = f" {others:,} more {'cell is' if others == 1 else 'cells are'} like it." if others else ""
    raise UsageError(f"{sheet.place(row)}, column {name!r}: {cell} {cause}.{more}")


class _Numerals:
    """A column of text that may be numbers."""

    def __init__(self, sheet: Sheet, name: str) -> None:
        self._name = name
        self._refuse = partial(refuse, sheet, name)
        self._cells = as_text(sheet.columns[name])
        self._infinite = _matches(self._cells, _INFINITE)
        self._missing = pc.is_in(pc.utf8_lower(self._cells), pa.array(_MISSING)).to_numpy() | self._infinite
        self._text = self._cells
        self._has_units = False
        self._is_plain = (_matches(self._text, _PLAIN) | self._missing).all()
        if not self._is_plain:
            self._text = pc.replace_substring(self._text, "\u2212", "-")
            if _matches(self._text, _UNITS).any():
                units = rf"^(-?){_UNITS}[\s\xa0]*|[\s\xa0]*{_UNITS}$"
                self._text = pc.replace_substring_regex(self._text, units, r"\1")
                self._has_units = True
        self._fits = {mark: _matches(self._text, pattern) | self._missing for mark, pattern in _NUMBER.items()}
        self._numeric = self._fits["."] | self._fits[","]
        self.are_numbers = 2 * np.sum(self._numeric & ~self._missing) > np.sum(~self._missing)

    def marks(self, rows: np.ndarray) -> list[str]:
        """The decimal marks with which all of `rows` are numbers."""
        return [mark for mark, fits in self._fits.items() if fits[rows].all()]

    def choose_mark(self, rows: np.ndarray, given: str | None, shown_elsewhere: str | None, semicolons: bool) -> str:
        if not self._numeric.all():
            fix = "Correct it, leave it empty if it is missing, or list the column as categorical"
            self._refuse(~self._numeric, f"is not a number, as most of the column is. {fix}")
        marks = self.marks(rows)
        usual = given or max(self._fits, key=lambda mark: self._fits[mark][rows].sum())
        if usual not in marks:
            self._refuse(rows & ~self._fits[usual], f"does not have the decimal mark {usual!r}. Correct it")
        if given or len(marks) == 1:
            return usual
        if shown_elsewhere:
            return shown_elsewhere
        self.refuse_doubtful(rows, semicolons)
        return "."

    def refuse_doubtful(self, rows: np.ndarray, points_too: bool) -> None:
        """Refuse a cell with a comma, or perhaps a point, that is a number under either mark."""
        either = rows & ~self._missing & self._fits["."] & self._fits[","]
        if (doubtful := either & _matches(self._text, "[.,]" if points_too else ",")).any():
            self._refuse(doubtful, 'may be thousands or have three decimals. Say which: decimal="." or decimal=","')

    def values(self, rows: np.ndarray, mark: str) -> np.ndarray:
        text = pc.if_else(self._missing, None, self._text).filter(np.ascontiguousarray(rows))
        if mark == "," or not self._is_plain:
            text = pc.replace_substring(pc.replace_substring_regex(text, rf"[^-+eE\d{mark}]", ""), ",", ".")
        return text.cast(pa.float64()).to_numpy()

    def remarks(self) -> Iterator[str]:
        """What reading the column as numbers loses. Several units are refused."""
        yield from _infinities(self._name, self._infinite)
        if _matches(self._text, r"^0\d+$").any():
            yield f"Column {self._name!r} is read as numbers. If its leading zeros matter, make it categorical."
        if self._has_units:
            units = as_categories(pc.replace_substring_regex(self._cells, f"[^{_UNITS[1:]}", ""))
            usual = np.bincount(units.codes[~self._missing]).argmax()
            if (other := (units.codes != usual) & ~self._missing).any():
                self._refuse(other, "has another unit than most of the column. Use one unit")
            yield f"Column {self._name!r} is read as numbers, without its {units.names[usual]!r}."


def _infinities(name: str, infinite: np.ndarray) -> list[str]:
    """Tools write infinity for a rate over no time, which is no measurement."""
    return [f"Column {name!r}: {infinite.sum():,} infinite values are read as missing."] if infinite.any() else []


def _matches(text: Any, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy()


def _with_one_spelling_of_truth(column: Categories) -> Categories:
    """Spreadsheets turn true into TRUE."""
    is_truth = len(column.names) < 10 and {name.lower() for name in column.names} <= {"true", "false", ""}
    return column.grouped(str.lower) if is_truth else column
