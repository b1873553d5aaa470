"""Several parties' tables as one: which rows belong together, and whose each column is."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_lib.datasets.inputs import Columns
from fedjax_lib.datasets.readers.cells import as_categories
from fedjax_lib.datasets.readers.columns import typed_columns
from fedjax_lib.datasets.readers.declared_columns import Known
from fedjax_lib.datasets.readers.ids import Order
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.readers.table_files import read_sheet
from fedjax_lib.datasets.records import Column, Fit, Records
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.datasets.undeclared import Undeclared
from fedjax_lib.errors import UsageError, unknown
from fedjax_lib.secure.intersection import intersect


def read_parties(
    files: Sequence[Path], id: str, roles: Roles, private: bool
) -> tuple[Records, tuple[tuple[str, ...], ...]]:
    """The common rows in the order of their ids, and the names of each party's inputs, the active party's first."""
    if len(files) < 2:
        raise UsageError(f"paths must list a file for each of two or more parties; got {', '.join(map(str, files))}.")
    if plain_name(id) in map(plain_name, (roles.label, *roles.features)):
        raise UsageError(f"The id, {id!r}, cannot also be the label or a feature.")
    if plain_name(roles.label) in map(plain_name, roles.features):
        raise UsageError(f"The label, {roles.label!r}, cannot also be a feature.")
    sheets = _active_first([_read(file, id, roles) for file in files], roles)
    notes = list[str]()
    sheets, rows = _aligned(sheets, id, private, notes)
    while roles.declared and notes:  # They count rows and quote ids, so they are shown and not kept.
        warnings.warn(notes.pop(0), stacklevel=2)
    roles.declared.require_among([name for sheet in sheets for name in sheet.columns if name != sheet.find(id)])

    held = list[dict[str, Column]]()
    fits = list[Fit]()
    scale = None
    units: list[dict[str, str]] = []
    for sheet, own_rows in zip(sheets, rows, strict=True):  # One at a time, since each file has its own decimal mark.
        label = sheet.find(roles.label)
        remarks = list[str]()
        chosen = sheet.found(roles.features)
        features = chosen if roles.features else [name for name in sheet.columns if name not in (label, sheet.find(id))]
        if roles.declared:
            known = Known(sheet.only([*features, *sheet.found([roles.label])]), roles)
            if label:
                target, scale = known.target(label)
            own = known.inputs(features, remarks)
            held.append(dict(own.columns))
            fits += own.fits or ()
            units.append({})
        else:
            needed = [label] if label else []
            typed = typed_columns(sheet, features, needed, roles, remarks)
            if label:
                target = typed.target(label, remarks)
            order = Order.of(np.zeros(len(sheet), int), target, np.argsort(own_rows))
            held.append(typed.inputs(features, order, remarks))
            units.append(typed.units)
        if not label and not held[-1]:
            raise UsageError(" ".join([f"{sheet.name} has no column to predict {roles.label!r} from.", *remarks]))
        notes += [f"{Path(sheet.name).name}: {remark}" for remark in remarks]
    fitted = {name: column for own in held for name, column in own.items()} | {roles.label: target}
    in_order = [own_units.get(name, "") for own, own_units in zip(held, units, strict=True) for name in own]
    held = _named_apart(held, notes)
    inputs = {name: column for own in held for name, column in own.items()}
    columns = Columns(inputs, units={name: unit for name, unit in zip(inputs, in_order, strict=True) if unit})
    records = Records(columns, target, len(target), attributes=inputs, notes=notes, reading=roles.reading)
    if roles.declared:
        fits = [{**fit, "name": name} for name, fit in zip(inputs, fits, strict=True)]
        records = dataclasses.replace(records, inputs=Columns(inputs, fits), scale=scale, is_declared=True)
    else:
        records = dataclasses.replace(records, undeclared=Undeclared.of(fitted)._replace(takes_public=False))
    return records, tuple(map(tuple, held))


def _read(file: Path, id: str, roles: Roles) -> Sheet:
    if not file.is_file():
        raise UsageError(f"paths lists {file}, which is not a file.")
    sheet = read_sheet(file, id, roles)
    if sheet.find(id) is None:
        raise UsageError(f"id={id}: {unknown(f'column of {sheet.name}', id, sheet.columns)}")
    return sheet


def _active_first(sheets: list[Sheet], roles: Roles) -> list[Sheet]:
    """The sheets with the labelled one first, after checking that every column that was named is somewhere."""
    for role, names in {"label": [roles.label], "features": roles.features, "categorical": roles.categorical}.items():
        for name in names:
            if not any(sheet.find(name) for sheet in sheets):
                columns = {column for sheet in sheets for column in sheet.columns}
                raise UsageError(f"{role}={name}: {unknown('column', name, columns)}")
    active, *others = (sheet for sheet in sheets if sheet.find(roles.label))
    if others:
        raise UsageError(
            f"Both {active.name} and {others[0].name} have the label {roles.label!r}, and only the active party may. "
            "Delete that column from one of them."
        )
    return [active, *(sheet for sheet in sheets if sheet is not active)]


def _aligned(sheets: list[Sheet], id: str, private: bool, notes: list[str]) -> tuple[list[Sheet], Sequence[np.ndarray]]:
    """The common rows of each sheet, and where its file has them."""
    ids = [_ids(sheet, sheet.find(id) or id) for sheet in sheets]
    if private:
        common, rows, costs = intersect(*ids)
        notes.append(f"Private set intersection found {len(common):,} common ids, in {costs.sent.total():,} bytes.")
    else:
        common = tuple(sorted(set(ids[0]).intersection(*ids[1:])))
        rows = tuple(np.array([own[name] for name in common], np.int64) for own in ids)
    if not common:
        examples = "; ".join(f"{sheet.name} has {next(iter(own))!r}" for sheet, own in zip(sheets, ids, strict=True))
        raise UsageError(f"No id is in every file. Ids are compared as text, so write them alike: {examples}.")
    for party, (sheet, own) in enumerate(zip(sheets, ids, strict=True)):
        note = f"{Path(sheet.name).name} is party {party}{', the active one' * (party == 0)}."
        if unmatched := own.keys() - common:
            note += (
                f" {len(unmatched):,} of its {len(own):,} rows are left out, as another file lacks their id, "
                f"such as {min(unmatched)!r}."
            )
        notes.append(note)
    return list(map(Sheet.take, sheets, rows)), rows


def _ids(sheet: Sheet, name: str) -> dict[str, int]:
    """The row of each id."""
    column = as_categories(sheet.columns[name])
    if column.names[0] == "":
        sheet.refuse(name, column.codes == 0, "gives no id, and every row needs one. Fill it in, or delete the row")
    first_row = np.unique(column.codes, return_index=True)[1][column.codes]
    if (repeats := first_row != np.arange(len(sheet))).any():
        earlier = sheet.place(int(first_row[repeats][0])).removeprefix(f"{sheet.name}, ")
        sheet.refuse(name, repeats, f"is also the id of {earlier}. Keep one row for each id")
    return {column.names[code]: row for row, code in enumerate(column.codes.tolist())}


def _named_apart(held: list[dict[str, Column]], notes: list[str]) -> list[dict[str, Column]]:
    """A name that several parties use gains the party's number."""
    uses = collections.Counter(plain_name(name) for own in held for name in own)

    def renamed(name: str, party: int) -> str:
        if uses[plain_name(name)] == 1:
            return name
        new = f"{name} (party {party})"
        if plain_name(new) in uses:
            raise UsageError(f"Several files have a column {name!r}, and one has {new!r}. Rename one of them.")
        notes.append(f"Several files have a column {name!r}. That of party {party} is called {new!r}.")
        return new

    return [{renamed(name, party): column for name, column in own.items()} for party, own in enumerate(held)]
