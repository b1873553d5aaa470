"""A `Source` from the tables of parties who know different things about the same people."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fedjax_lib.datasets.declared import Declared
from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.readers.roles import Names, Roles, listed
from fedjax_lib.datasets.records import Kind
from fedjax_lib.datasets.source import Source


def from_parties(
    paths: Sequence[str] | Sequence[os.PathLike[str]] | str,
    id: str = "id",
    label: str = "label",
    *,
    features: Names = None,
    categorical: Names = None,
    kind: Kind = "auto",
    decimal: Literal[".", ","] | None = None,
    private: bool = True,
    ranges: dict[str, Any] | None = None,
    categories: dict[str, Any] | None = None,
    verbatim: Names = None,
    reader: int = 2,
) -> Source:
    """Your own tables, one file a party, joined on the ids that all of them have.

    The file with the label is the active party's. Each is read as `from_path` reads a table.

    Args:
        paths: Two or more files, as a list or divided by commas.
        id: The column that says whose each row is. Ids are compared as text, so 007 is not 7.
        label: The column to predict, which exactly one file has.
        features: The columns to predict from. By default all others, but for ids, dates and free text.
        categorical: Columns that hold categories, though they look like numbers or ids.
        kind: Whether the label is a class or an amount. By default text and few whole numbers are classes.
        decimal: The decimal mark, where the numbers leave it open.
        private: Finds the common ids by private set intersection, which needs the extra "crypto". A plain join
            gives the same rows sooner.
        ranges: For columns of numbers, the lowest and the highest value. Once any column is declared, nothing is
            fitted on the rows, and other columns are left out.
        categories: For columns of names, and for a label of classes, all the values.
        verbatim: Columns whose names are taken exactly as written, so that a and A are two, and NA is one.
        reader: The version of the rules by which data is read. A stored run keeps its own.
    """
    from fedjax_lib.datasets.readers.joined import read_parties

    declared = Declared.of(ranges, categories)
    roles = Roles(
        label, features=listed(features), categorical=listed(categorical), kind=kind, decimal=decimal, declared=declared
    )
    roles = dataclasses.replace(roles, verbatim=listed(verbatim), reader=reader)
    records, parties = read_parties(files_in(paths), id, roles, private)
    return dataclasses.replace(encode(records), parties=parties)


def files_in(paths: object) -> list[Path]:
    """The files of a list, or of text such as a.csv,b.csv. A shell may have left it as [a.csv,b.csv]."""
    if isinstance(paths, str):
        paths = listed(paths[1:-1] if paths.startswith("[") and paths.endswith("]") else paths)
    return [Path(str(path)).expanduser() for path in (paths if isinstance(paths, Sequence) else [paths])]
