"""Rows to predict for, read into the columns that a table was trained on."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_lib.datasets.declared import spelled_as
from fedjax_lib.datasets.readers.cells import as_categories, interpret
from fedjax_lib.datasets.readers.sheet import Sheet, read_sheet, sheet_of_frame
from fedjax_lib.datasets.records import Categories, Column
from fedjax_lib.errors import UsageError


def read_columns(
    rows: Any, fitted: Sequence[Mapping[str, Any]], decimal: str | None, usual: str | None
) -> list[Column]:
    """One column for each that was fitted, of the kind that it had then. `usual` was the decimal mark then."""
    sheet = _sheet(rows, fitted[0]["name"])
    found = {fit["name"]: own for fit in fitted if (own := sheet.find(fit["name"])) is not None}
    if lacking := [fit["name"] for fit in fitted if fit["name"] not in found]:
        raise UsageError(f"{sheet.name} lacks the column {lacking[0]!r}. It has: {', '.join(sheet.columns)}.")
    numeric = [found[fit["name"]] for fit in fitted if "categories" not in fit]
    numbers = interpret(sheet, numeric, decimal, [], numbers=True, usual=usual)
    for name, column in numbers.items():
        if gaps := np.isnan(column).sum():  # type: ignore[arg-type]
            message = f"Column {name!r} has no number in {gaps} of {len(sheet)} rows, which get its middle value."
            warnings.warn(message, stacklevel=2)
    return [
        _categories(sheet.columns[found[fit["name"]]], fit) if "categories" in fit else numbers[found[fit["name"]]]
        for fit in fitted
    ]


def _sheet(rows: Any, a_column: str) -> Sheet:
    if isinstance(rows, str | os.PathLike):
        if not (path := Path(rows).expanduser()).is_file():
            raise UsageError(f"There is no file {path}.")
        return read_sheet(path, a_column)
    if isinstance(rows, Mapping) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    if isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    return sheet_of_frame("rows", rows)


def _categories(cells: Any, fit: Mapping[str, Any]) -> Categories:
    known = set(fit["categories"])
    column = spelled_as(as_categories(cells), fit["categories"])
    if unseen := [name for name in column.names if name not in known]:
        more = f" and {len(unseen) - 1} more" * (len(unseen) > 1)
        message = f"Column {fit['name']!r} has {unseen[0]!r}{more}, unknown from training, which is encoded as zeros."
        warnings.warn(message, stacklevel=2)
    return column
