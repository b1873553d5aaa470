"""Which columns of text are numbers, and what numbers. Many columns are matched at once, as a table may be wide."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_lib.datasets.readers import version_1
from fedjax_lib.datasets.readers.cells import as_categories, as_text
from fedjax_lib.datasets.readers.ids import are_codes
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.readers.units import (
    AMOUNT,
    SCALES,
    SYMBOLS,
    THOUSANDS_SPACES,
    is_named_in,
    read_amount,
    units_among,
)
from fedjax_lib.datasets.spelling import MARKERS

_MISSING = sorted({*MARKERS, "none", "unknown", "missing", "not available", "n.d.", "n/d"})
_INFINITE = r"(?i)^[-+\x{2212}]?(inf|infinity|∞)$|^#div/0!$"
_CELLS_AT_ONCE = 2**20


def _pattern(decimal: str, thousands: str) -> str:
    marks = f"[{thousands}{THOUSANDS_SPACES}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({marks}\d{{2,3}})*{marks}\d{{3}})"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class Numbers(NamedTuple):
    """The columns that are numbers, with NaN where one is missing, and the unit of each that is written with one."""

    columns: dict[str, np.ndarray]
    units: dict[str, str]


def read_numbers(
    sheet: Sheet,
    names: Collection[str],
    roles: Roles,
    notes: list[str],
    *,
    required: bool = False,
    usual: str | None = None,
    cell_by_cell: bool = False,
) -> Numbers:
    """Those of the named columns whose cells are numbers. If they are `required` to be, all.

    The decimal mark is that of `roles`, or else the one that the cells show, or else `usual`. With `cell_by_cell`, a
    number is refused if only other cells tell how to read it.
    """
    columns = {name: values for name in names if (values := _typed(sheet, name, roles, notes)) is not None}
    texts = [name for name in names if name not in columns and (required or not _is_moment(sheet.columns[name].type))]
    step = max(1, _CELLS_AT_ONCE // max(len(sheet), 1))
    blocks = [_Block(sheet, texts[start : start + step], roles, required) for start in range(0, len(texts), step)]
    commas = [np.zeros(block.missing.shape, bool) for block in blocks]
    for semicolons in np.unique(sheet.semicolons) if blocks else ():  # Files of the two kinds need not agree.
        rows = np.broadcast_to(sheet.semicolons == semicolons, len(sheet))
        shown = {mark for block in blocks for mark in block.marks_shown(rows)}
        elsewhere = min(shown) if len(shown) == 1 else usual
        for block, own in zip(blocks, commas, strict=True):
            own |= block.has_commas(rows, roles.decimal, elsewhere, bool(semicolons), cell_by_cell)[:, None] & rows
    units: dict[str, str] = {}
    for block, own in zip(blocks, commas, strict=True):
        columns |= block.values(own)
        units |= block.units
        notes += block.remarks()
    return Numbers(columns, units)


def require_units(sheet: Sheet, numbers: Numbers, fitted: Mapping[str, str]) -> None:
    """Refuse numbers in another unit than the one that their column was `fitted` with, if it had any."""
    for name, values in numbers.columns.items():
        own = numbers.units.get(name, "")
        unit = fitted.get(name, "")
        if own not in ("", unit) and (unit or not (own in SYMBOLS or is_named_in(own, name))):
            has_own = np.array(
                [bool(re.search(r"[^-+\d.,]", cell)) for cell in as_text(sheet.columns[name]).to_pylist()]
            )
            cause = f"has another unit than the training rows, which had {repr(unit) if unit else 'none'}. Convert it"
            sheet.refuse(name, has_own & ~np.isnan(values), cause)
        if unit == "%" and not own and 0 < np.fmax.reduce(np.abs(values)) < 1:
            sheet.refuse(name, np.abs(values) > 0, "may be a share or a percentage. Write it with %, as in training")


def _typed(sheet: Sheet, name: str, roles: Roles, notes: list[str]) -> np.ndarray | None:
    """The values of a column whose type is a number's. A duration is in seconds."""
    cells = sheet.columns[name]
    if pa.types.is_duration(cells.type) and roles.reader > 1:
        return cells.to_numpy() / np.timedelta64(1, "s")
    if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)):
        return None
    values = (cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False)).to_numpy()
    if (infinite := np.isinf(values)).any():
        notes.append(_about_infinities(name, infinite))
        return np.where(infinite, np.nan, values)
    return values


def _is_moment(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind)


class _Block:
    """Some columns of text that may be numbers. Each mask has a row for a column, and in it an entry for a cell."""

    def __init__(self, sheet: Sheet, names: Sequence[str], roles: Roles, required: bool) -> None:
        self._sheet = sheet
        self._names = names
        self._roles = roles
        self.units: dict[str, str] = {}
        texts = [sheet.columns[name] for name in names]
        chunks = [chunk for cells in texts for chunk in (cells if cells.type == pa.string() else as_text(cells)).chunks]
        self._text = as_text(pa.chunked_array([pa.concat_arrays(chunks)])).chunk(0)
        self._fits = {mark: self._matches(pattern) for mark, pattern in _NUMBER.items()}
        self.missing = np.zeros_like(self._fits["."])
        self._infinite = np.zeros_like(self.missing)
        self._unit_codes = np.zeros(self.missing.shape, np.int32)
        self._unit_names = {"": 0}
        if (others := ~self._numeric).any():
            self._read_others(others)
        numbers = self._numeric.sum(axis=1)
        self._are_numbers = (2 * numbers > (~self.missing).sum(axis=1)) | required
        is_irregular = (~self._numeric & ~self.missing).any(axis=1) | self._unit_codes.any(axis=1)
        for index in _indices(self._are_numbers & is_irregular):
            self._are_numbers[index] = self._settle(index, required)
        self._fits = {mark: fits | self.missing for mark, fits in self._fits.items()}

    def marks_shown(self, rows: np.ndarray) -> list[str]:
        """The decimal marks that some column's numbers need."""
        point, comma = (self._fits[mark][:, rows].all(axis=1) & self._are_numbers for mark in ".,")
        return [mark for mark, alone in ((".", point & ~comma), (",", comma & ~point)) if alone.any()]

    def has_commas(
        self, rows: np.ndarray, given: str | None, elsewhere: str | None, semicolons: bool, cell_by_cell: bool
    ) -> np.ndarray:
        """For each column, whether the comma is its decimal mark in `rows`."""
        point, comma = (self._fits[mark][:, rows].sum(axis=1) for mark in ".,")
        commas = np.full(len(self._names), given == ",") if given else comma > point
        for index in _indices(self._are_numbers & (np.where(commas, comma, point) < rows.sum())):
            mark = "," if commas[index] else "."
            self._refuse(index, rows & ~self._fits[mark][index], f"does not have the decimal mark {mark!r}. Correct it")
        if given:
            return commas
        is_open = point == comma
        commas |= is_open & (elsewhere == ",")
        checked = self._are_numbers & (cell_by_cell | (is_open & (elsewhere is None)))
        if checked.any():
            either = checked[:, None] & rows & ~self.missing & self._fits["."] & self._fits[","]
            has_mark = self._matches(",") | (self._matches(r"\.") & (commas | semicolons)[:, None])
            for index in _indices((either & has_mark).any(axis=1)):
                cause = 'may be thousands or have three decimals. Say which: decimal="." or decimal=","'
                self._refuse(index, (either & has_mark)[index], cause)
        return commas

    def values(self, commas: np.ndarray) -> dict[str, np.ndarray]:
        """`commas` tells the cells whose decimal mark is the comma."""
        values = np.full(self.missing.shape, np.nan)
        for mark, cells in ((".", ~commas), (",", commas)):
            cells = cells & self._are_numbers[:, None] & ~self.missing
            text = self._text.filter(cells.ravel())
            if mark == ",":
                text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
            if pc.any(pc.match_substring_regex(text, r"[^-+eE\d.]")).as_py():
                text = pc.replace_substring_regex(text, r"[^-+eE\d.]", "")
            values[cells] = text.cast(pa.float64()).to_numpy()
        for index in _indices(np.isinf(values).any(axis=1)):
            self._refuse(index, np.isinf(values[index]), "is infinite. Correct it, or leave the cell empty")
        return {self._names[index]: values[index] for index in _indices(self._are_numbers)}

    def remarks(self) -> Iterator[str]:
        """What reading the columns as numbers loses."""
        for index in _indices(self._are_numbers & self._infinite.any(axis=1)):
            yield _about_infinities(self._names[index], self._infinite[index])
        for index in _indices(self._are_numbers & self._matches(r"^0\d+$").any(axis=1)):
            yield f"Column {self._names[index]!r} is read as numbers. If its leading zeros matter, make it categorical."
        for name, unit in self.units.items():
            yield f"Column {name!r} is read as numbers, without its {unit!r}."

    @property
    def _numeric(self) -> np.ndarray:
        return self._fits["."] | self._fits[","]

    def _matches(self, pattern: str) -> np.ndarray:
        return _matches(self._text, pattern).reshape(len(self._names), -1)

    def _refuse(self, index: int, faulty: np.ndarray, cause: str) -> NoReturn:
        self._sheet.refuse(self._names[index], faulty, cause)

    def _read_others(self, others: np.ndarray) -> None:
        """Among the cells that are no plain numbers, find those that are missing and those that are amounts."""
        encoded = self._text.filter(others.ravel()).dictionary_encode()
        codes = encoded.indices.to_numpy()
        texts = pc.replace_substring(encoded.dictionary, "\u2212", "-")
        is_first = self._roles.reader == 1
        markers = pa.array(version_1.MISSING if is_first else _MISSING)
        self._infinite[others] = _matches(texts, _INFINITE)[codes]
        self.missing[others] = pc.is_in(pc.utf8_lower(texts), markers).to_numpy(zero_copy_only=False)[codes]
        self.missing |= self._infinite
        may_be = _matches(texts, version_1.AMOUNT if is_first else AMOUNT)
        if not may_be.any():
            return
        amounts = [read_amount(text) for text in texts.filter(may_be).to_pylist()]
        places = np.full(others.shape, -1)
        places[others] = np.where(may_be, np.cumsum(may_be) - 1, -1)[codes]
        is_amount = np.zeros_like(others)
        for index in _indices(np.max(places, axis=1) >= 0):
            own = {
                place: amount
                for place in np.unique(places[index]).tolist()
                if place >= 0 and (amount := amounts[place])
            }
            units = units_among(own.values())
            is_amount[index] = np.isin(places[index], [place for place, each in own.items() if each.unit in units])
        chosen = places[is_amount]
        numbers = pa.array([each.number if each else "" for each in amounts], pa.string())
        names = self._unit_names
        unit_codes = np.array([names.setdefault(each.unit if each else "", len(names)) for each in amounts])
        self._unit_codes[is_amount] = unit_codes[chosen]
        self._text = pc.replace_with_mask(self._text, pa.array(is_amount.ravel()), numbers.take(chosen))
        for mark, pattern in _NUMBER.items():
            self._fits[mark][is_amount] = _matches(numbers, pattern)[chosen]

    def _settle(self, index: int, required: bool) -> bool:
        """Whether a column that is mostly numbers, with units or with other cells, is amounts or else codes."""
        name = self._names[index]
        filled = ~self.missing[index]
        strays = filled & ~(self._fits["."][index] | self._fits[","][index])
        codes = self._unit_codes[index]
        counts = np.bincount(codes[filled & ~strays], minlength=2)
        usual = int(counts[1:].argmax()) + 1 if counts[1:].any() else 0
        unit = list(self._unit_names)[usual]
        # A bare number is in the unit of the others, where they or the column's name leave no doubt of it.
        if counts[0] > counts[usual] and not is_named_in(unit, name):
            usual = 0
        other = filled & ~strays & (codes != usual) & ((codes > 0) | (unit in SCALES))
        if not (strays.any() or other.any()):
            self.units |= {name: unit} if unit else {}
            return True
        if not required and are_codes(name, as_categories(self._sheet.columns[name]), filled, strays | other):
            return False
        if strays.any():
            fix = "Correct it, leave it empty if it is missing, or list the column as categorical"
            self._refuse(index, strays, f"is not a number, as most of the column is. {fix}")
        return self._refuse(index, other, "has another unit than most of the column. Use one unit")


def _indices(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _about_infinities(name: str, infinite: np.ndarray) -> str:
    """Tools write infinity for a rate over no time, which is no measurement."""
    return f"Column {name!r}: {infinite.sum():,} infinite values are read as missing."


def _matches(text: pa.StringArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)
