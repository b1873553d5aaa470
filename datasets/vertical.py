"""Parties that hold different columns of the same examples."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fedjax_lib.core import checks
from fedjax_lib.datasets.source import Examples, Source, find_name
from fedjax_lib.errors import UsageError, unknown


def by_columns(source: Source, parties: int | Sequence[Sequence[str | int]] = 2) -> list[Source]:
    """One source a party, with rows in the same order. Only the first, the active party, has the targets.

    Args:
        source: The data set. A column is a table's column with all inputs made from it, an image's column of
            pixels, or else an entry of the last axis.
        parties: Each party's columns, by name or index; or how many parties share them evenly, in order.
    """
    x = source.train["x"]
    axis = 2 if x.ndim == 4 else x.ndim - 1
    named = source.encoding.columns() if source.encoding else {}
    spans = list(named.values()) or [range(index, index + 1) for index in range(x.shape[axis] if axis else 0)]

    def index_of(column: str | int) -> int:
        if isinstance(column, str):
            if (found := find_name(column, named)) is None:
                raise unknown("column", column, named)
            return list(named).index(found)
        return column

    if isinstance(parties, Sequence):
        shares = [list(map(index_of, columns)) for columns in parties]
    else:
        checks.count("parties", parties)
        shares = [share.tolist() for share in np.array_split(np.arange(len(spans)), parties)]
    if sorted(index for share in shares for index in share) != list(range(len(spans))) or not all(shares):
        columns = ", ".join(named) or f"0 to {len(spans) - 1}"
        raise UsageError(f"Every party needs a column, and every column exactly one party. The columns: {columns}.")

    def part(examples: Examples, party: int) -> Examples:
        inputs = np.take(examples["x"], [place for index in shares[party] for place in spans[index]], axis)
        return {**(examples if party == 0 else {}), "x": inputs}

    return [
        dataclasses.replace(
            source,
            train=part(source.train, party),
            test=source.test and part(source.test, party),
            classes=None if party else source.classes,
            encoding=None,
            refit=None,
        )
        for party in range(len(shares))
    ]
