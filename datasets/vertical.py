"""Parties that hold different columns of the same examples."""

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Batch
from fedjax_lib.core.data import FederatedData, require_federation
from fedjax_lib.datasets.encoding import Encoding
from fedjax_lib.datasets.source import find_name
from fedjax_lib.errors import UsageError, unknown

Shaped = np.ndarray | jax.Array | jax.ShapeDtypeStruct


class ColumnIndex(NamedTuple):
    """The columns' `names`, if they have any, and the `spans` of inputs that they became."""

    names: list[str]
    spans: list[range]

    @classmethod
    def of(cls, x: Shaped, encoding: Encoding | None) -> "ColumnIndex":
        """`x` is a batch of inputs, or has the shape of one."""
        named = encoding.columns() if encoding else {}
        width = x.shape[column_axis(x)] if x.ndim > 1 else 0
        return cls(list(named), list(named.values()) or [range(index, index + 1) for index in range(width)])

    def find(self, argument: str, column: str | int) -> int:
        if isinstance(column, str) and self.names:
            if (found := find_name(column, self.names)) is None:
                raise UsageError(f"{argument}: {unknown('column', column, self.names)}")
            return self.names.index(found)
        if not isinstance(column, int | np.integer) or not 0 <= column < len(self.spans):
            raise UsageError(f"{argument} must number the columns from 0 to {len(self.spans) - 1}; got {column!r}.")
        return int(column)


def by_columns(data: FederatedData, parties: int | Sequence[Sequence[str | int]] = 2) -> FederatedData:
    """The same examples, with a record of which party holds which columns. The first, the active party, has the labels.

    A column is a table's column with all inputs made from it, an image's column of pixels, or else an entry of the
    last axis. The rows stay joined, so a method other than `vertical` reads every column.

    Args:
        data: The federation.
        parties: Each party's columns, by name or index; or how many parties share them evenly, in order. The active
            party may have none.
    """
    require_federation(data)
    if np.ndim(data.example.get("x", 0)) < 2:
        raise UsageError('parties need examples with columns, in the field "x".')
    known = ColumnIndex.of(data.example["x"], data.about.encoding)
    spans = known.spans
    named = known.names
    names = named or list(map(str, range(len(spans))))

    def listed(columns: Iterable[int]) -> str:
        return textwrap.shorten(", ".join(names[index] for index in columns), 200, placeholder=" ...")

    if isinstance(parties, Sequence):
        if any(isinstance(columns, str) or not np.iterable(columns) for columns in parties):
            raise UsageError(
                f'parties must hold a list for each party, as in [["age"], ["job", "pay"]]; got {parties}.'
            )
        shares = [[known.find("parties", each) for each in columns] for columns in parties]
        notes = []
    else:
        checks.count("parties", parties)
        if data.parties:
            raise UsageError("parties is a count, and this data has its parties. Leave it out, or list their columns.")
        # One party more than there are columns is already refused below.
        shares = [share.tolist() for share in np.array_split(np.arange(len(spans)), min(parties, len(spans) + 1))]
        notes = [f"Party {party} holds: {listed(share)}." for party, share in enumerate(shares) if named]
    if not any(shares) or not all(shares[1:]):
        raise UsageError(f"parties must give every passive party a column, of: {listed(range(len(spans)))}.")
    holders = np.bincount([index for share in shares for index in share], minlength=len(spans))
    if holders.max() > 1:
        raise UsageError(f"parties must give a column to one party only; {names[holders.argmax()]!r} is listed twice.")
    if holders.min() == 0:
        notes.append(
            f"No party holds these columns, so vertical training omits them: {listed(*np.where(holders == 0))}."
        )
    return data.replace(
        parties=tuple(tuple(place for index in share for place in spans[index]) for share in shares),
        about=dataclasses.replace(data.about, notes=(*data.about.notes, *notes)),
    )


def column_axis(x: Shaped) -> int:
    """The axis of a batch of inputs along which parties divide them."""
    return 2 if x.ndim == 4 else x.ndim - 1


def holdings(sample: Batch) -> Sequence[Any]:
    """Each party's places on that axis, from `data.sample()`. Where the data names no parties, two hold a half each."""
    return sample.get("parties") or np.array_split(np.arange(sample["x"].shape[column_axis(sample["x"])]), 2)


def require_parties(data: FederatedData) -> None:
    """Refuse data that two halves would not suit: a table's could cut through the inputs of one column."""
    x = data.example.get("x", 0)
    encoding = data.about.encoding
    if np.ndim(x) < 2 or (encoding is not None and encoding.inputs["kind"] in ("words", "characters")):
        raise UsageError('Vertical training needs a table, images or signals in the field "x".')
    if not data.parties and ((encoding is not None and encoding.columns()) or x.shape[column_axis(x)] < 2):
        raise UsageError(
            "This data does not say which party holds which columns. Set partition.parties=2, or to a list of columns "
            "for each party. In Python, use datasets.by_columns."
        )
