"""What a sheet's columns hold, and which of them can help to predict, judged by their own cells."""

import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from fedjax_lib.datasets.readers.cells import as_categories, interpret, refuse
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.records import Categories, Column, Kind, as_target
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.errors import UsageError

C = TypeVar("C", bound=Column)
_FEW = 20
_NAMED_AS_AN_ID = re.compile(r"(.*[_ .-])?(id|index)|unnamed:? \d+|__index_level_\d+__", re.IGNORECASE)


def typed_columns(
    sheet: Sheet,
    features: Sequence[str],
    needed: Sequence[str],
    chosen: Sequence[str],
    categorical: set[str],
    decimal: str | None,
    notes: list[str],
) -> dict[str, Column]:
    """The `needed` columns, and the `features` that can be read, as numbers or names. The user named those `chosen`."""
    wanted = list(dict.fromkeys([*needed, *features]))
    unreadable = {name for name in wanted if not _has_plain_cells(sheet.columns[name].type)}
    if missed := unreadable & {*needed, *chosen, *categorical}:
        raise UsageError(f"Column {min(missed)!r} holds {sheet.columns[min(missed)].type}, not numbers or text.")
    ids = {name for name in {*features} - {*chosen, *unreadable} if _is_id(name, sheet.columns[name])}
    named = (categorical | ids) & {*wanted}
    columns = interpret(
        sheet, [name for name in wanted if name not in named and name not in unreadable], decimal, notes
    )
    return columns | {name: as_categories(sheet.columns[name]) for name in named}


def read_target(sheet: Sheet, label: str, column: Column, kind: Kind, notes: list[str]) -> Column:
    return as_target(f"Column {label!r}", _labels(sheet, label, column), kind, notes)


def useful_inputs(
    features: Sequence[str], columns: dict[str, Column], chosen: Sequence[str], categorical: set[str], notes: list[str]
) -> dict[str, Column]:
    """The `features` that can help to predict."""
    inputs = {}
    for name in features:
        reason = _uselessness(name, columns[name]) if name in columns else "holds neither numbers nor text"
        if reason is None or name in categorical or (chosen and not isinstance(columns[name], Categories)):
            inputs[name] = columns[name]
        elif chosen:
            raise UsageError(f"Column {name!r} {reason}. Leave it out of features, or list it as categorical.")
        else:
            notes.append(f"Column {name!r} is left out: it {reason}.")
    return inputs


def _has_plain_cells(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType))


def _is_id(name: str, cells: pa.ChunkedArray) -> bool:
    """Whether it is named as an id and looks like one. It is then no number, even if made of digits."""
    if not _NAMED_AS_AN_ID.fullmatch(name):
        return False
    names = as_categories(cells).names
    return 2 * len(names) > len(cells) and not any("." in each or "," in each for each in names[:_FEW])


def _uselessness(name: str, column: Column) -> str | None:
    """Why a column cannot help to predict, if it cannot."""
    if not isinstance(column, Categories):
        return "is empty" if np.isnan(column).all() else None
    if column.names == ("",):
        return "is empty"
    filled = np.count_nonzero(column.codes) if column.names[0] == "" else len(column)
    if 2 * len(column.names) > filled and (len(column.names) > _FEW or _NAMED_AS_AN_ID.fullmatch(name)):
        return f"has {len(column.names):,} distinct values in {len(column):,} rows, as ids, dates and free text do"
    return None


def complete(sheet: Sheet, name: str, column: C, role: str) -> C:
    """`column`, after refusing an empty cell."""
    missing = (column.codes == 0) & (column.names[0] == "") if isinstance(column, Categories) else np.isnan(column)
    if missing.any():
        refuse(sheet, name, missing, f"gives no {role}, and every row needs one. Fill it in, or delete the row")
    return column


def _labels(sheet: Sheet, name: str, column: Column) -> Column:
    column = complete(sheet, name, column, "label")
    if isinstance(column, Categories):
        counts = np.bincount(column.codes)
        spellings = dict[str, int]()
        if name in column.names:
            refuse(sheet, name, column.codes == column.names.index(name), "repeats the header. Delete that row")
        for code in np.argsort(-counts, kind="stable"):
            usual = spellings.setdefault(plain_name(column.names[code]).rstrip("."), code)
            if usual != code and len(column.names[code]) > 1:
                cause = f"differs from the label {column.names[usual]!r} only in how it is typed. Spell them alike"
                refuse(sheet, name, column.codes == code, cause)
    return column
