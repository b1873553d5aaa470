"""Tables whose columns have types: data frames and Parquet files."""

import dataclasses
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fedjax_lib.datasets.readers.sheet import SMALLER, Sheet
from fedjax_lib.datasets.records import require_size
from fedjax_lib.errors import UsageError


def sheet_of_frame(name: str, frame: object) -> Sheet:
    """A frame of any library that Arrow can read. A pandas index is no column."""
    if isinstance(frame, pd.DataFrame):
        columns = [_arrow_column(series) for _, series in frame.items()]
        return Sheet.of(name, pa.table(columns, list(map(str, frame.columns))))
    try:
        return Sheet.of(name, pa.table(frame))
    except (TypeError, pa.ArrowException) as error:
        if isinstance(frame, dict) and _are_equal_lists(list(frame.values())):
            return sheet_of_frame(name, pd.DataFrame(frame, dtype=object))  # Its lists mix numbers and text.
        raise UsageError(f"{name} is not a table: {error}") from None


def read_parquet(path: Path) -> Sheet:
    about = pa.parquet.read_metadata(path)
    groups = map(about.row_group, range(about.num_row_groups))
    cells = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    require_size(str(path), 8 * max(cells, about.num_rows * about.num_columns), SMALLER)
    table = pa.parquet.ParquetFile(path).read()
    sheet = Sheet.of(str(path), table)
    # Categories that are numbers come back as plain numbers, and only pandas' own record tells.
    recorded = (table.schema.pandas_metadata or {}).get("columns", ())
    categorical = sheet.found(str(each["name"]) for each in recorded if each["pandas_type"] == "categorical")
    return dataclasses.replace(sheet, categorical=sheet.categorical.union(categorical))


def _arrow_column(series: pd.Series) -> pa.Array:
    kind = series.cat.categories.dtype if isinstance(series.dtype, pd.CategoricalDtype) else series.dtype
    if isinstance(kind, pd.IntervalDtype | pd.PeriodDtype):
        return pa.array(series.astype("string"))
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):  # Mixed types are read as text, and a stray cell is then named.
        return pa.array(series.astype("string"))


def _are_equal_lists(columns: list[object]) -> bool:
    lengths = [len(column) for column in columns if isinstance(column, list)]
    return len(lengths) == len(columns) and len(set(lengths)) == 1
