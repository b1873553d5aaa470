"""The rules of `reader=1`, by which runs that were stored with it read their data again, to the bit.

Where a rule is not here, that reader had none: it took names, dates, totals and the names of files as they came.
"""

import re
from pathlib import Path

import pyarrow as pa

from fedjax_lib.datasets.readers.cells import as_categories
from fedjax_lib.datasets.records import Categories
from fedjax_lib.datasets.source import find_name

TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n", "<na>"]
_NUMBER = "[-+]?[.,]?\\d[-+\\d.,eE \xa0\u202f\u2009'\u2019]*"
AMOUNT = f"^-?[$€£¥%][\\s\xa0]*{_NUMBER}$|^{_NUMBER}[$€£¥%]$|^-[.,]?\\d[\\d.,]*([eE][-+]?\\d+)?$"
_NAMED_AS_AN_ID = re.compile(r"(.*[_ .-])?(id|index)|unnamed:? \d+|__index_level_\d+__", re.IGNORECASE)
_FEW = 20


def split_folders(path: Path, test: Path | None) -> tuple[Path, Path | None]:
    folders = [each.name for each in path.iterdir() if each.is_dir()] if path.is_dir() else []
    if (train_folder := find_name("train", folders)) is None:
        return path, test
    test_folder = find_name("test", folders) or find_name("val", folders) or find_name("validation", folders)
    return path / train_folder, test or (path / test_folder if test_folder else None)


def is_id(name: str, cells: pa.ChunkedArray) -> bool:
    if not _NAMED_AS_AN_ID.fullmatch(name):
        return False
    names = as_categories(cells).names
    return 2 * len(names) > len(cells) and not any("." in each or "," in each for each in names[:_FEW])


def names_are_ids(name: str, column: Categories) -> bool:
    filled = (column.codes > 0).sum() if column.names[0] == "" else len(column)
    return 2 * len(column.names) > filled and (len(column.names) > _FEW or bool(_NAMED_AS_AN_ID.fullmatch(name)))


def spelling(name: str) -> str:
    return name.lower() if name.lower() in ("true", "false") else name
