"""From sheets to records: which column is what."""

import dataclasses
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from fedjax_lib.datasets.encoding import Columns
from fedjax_lib.datasets.readers.cells import as_categories, interpret, refuse
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet, stack
from fedjax_lib.datasets.records import Categories, Column, Kind, Records, as_target
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.errors import UsageError, unknown

C = TypeVar("C", bound=Column)
_FEW = 20
_NAMED_AS_AN_ID = re.compile(r"(.*[_ .-])?(id|index)|unnamed:? \d+|__index_level_\d+__", re.IGNORECASE)


def read_table(train: Sequence[Sheet], test: Sequence[Sheet], roles: Roles, clients: Categories | None) -> Records:
    """The records of some sheets. `clients` gives the client of each row, where no column does."""
    training_rows, sheet, notes = sum(map(len, train)), stack(train), list[str]()

    def find(role: str, name: str) -> str:
        if (found := sheet.find(name)) is None:
            raise UsageError(f"{role}={name}: {unknown(f'column of {sheet.name}', name, sheet.columns)}")
        return found

    label, categorical = find("label", roles.label), {find("categorical", name) for name in roles.categorical}
    client = roles.client and find("client", roles.client)
    sensitive = roles.sensitive and find("sensitive", roles.sensitive)
    chosen = [find("features", name) for name in roles.features]
    if label in (client, *chosen):
        raise UsageError(f"The label, {label!r}, cannot also be the client or a feature.")
    if client:
        has_clients = bool(test) and all(each.find(client) for each in test)
        owners = stack([_only(each, [client]) for each in (*train, *(test if has_clients else ()))])
        clients = _complete(owners, client, as_categories(owners.columns[client]), "client")
    features = chosen or [name for name in sheet.columns if name not in (label, client)]
    wanted = list(dict.fromkeys([label, *features, *([sensitive] if sensitive else [])]))
    sheet = stack([_only(each, wanted) for each in (*train, *test)])

    needed = [label, *([sensitive] if sensitive else [])]
    columns = typed_columns(sheet, features, needed, chosen, categorical, roles.decimal, notes)
    target = read_target(sheet, label, columns[label], roles.kind, notes)
    inputs = useful_inputs(features, columns, chosen, categorical, notes)
    if not inputs:
        raise UsageError(" ".join([f"{sheet.name} has no column to predict {label!r} from.", *notes]))
    fields = {}
    if sensitive:
        groups = _complete(sheet, sensitive, columns[sensitive], "sensitive attribute")
        fields["sensitive"] = groups if isinstance(groups, Categories) else Categories.of(groups)
    return Records(Columns(inputs), target, training_rows, clients, fields, columns, notes, decimal=roles.decimal)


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


def _only(sheet: Sheet, names: Sequence[str]) -> Sheet:
    found = {name: sheet.find(name) for name in names}
    if lacking := [name for name in names if found[name] is None]:
        raise UsageError(f"{sheet.name} lacks the column {lacking[0]!r}. It has: {', '.join(sheet.columns)}.")
    return dataclasses.replace(sheet, columns={name: sheet.columns[own] for name, own in found.items() if own})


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


def _complete(sheet: Sheet, name: str, column: C, role: str) -> C:
    missing = (column.codes == 0) & (column.names[0] == "") if isinstance(column, Categories) else np.isnan(column)
    if missing.any():
        refuse(sheet, name, missing, f"gives no {role}, and every row needs one. Fill it in, or delete the row")
    return column


def _labels(sheet: Sheet, name: str, column: Column) -> Column:
    column = _complete(sheet, name, column, "label")
    if isinstance(column, Categories):
        counts, spellings = np.bincount(column.codes), dict[str, int]()
        if name in column.names:
            refuse(sheet, name, column.codes == column.names.index(name), "repeats the header. Delete that row")
        for code in np.argsort(-counts, kind="stable"):
            usual = spellings.setdefault(plain_name(column.names[code]).rstrip("."), code)
            if usual != code and len(column.names[code]) > 1:
                cause = f"differs from the label {column.names[usual]!r} only in how it is typed. Spell them alike"
                refuse(sheet, name, column.codes == code, cause)
    return column
