"""From sheets to records: which column is what."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from fedjax_lib.datasets.inputs import Columns
from fedjax_lib.datasets.readers import overlap
from fedjax_lib.datasets.readers.cells import as_categories, read_names
from fedjax_lib.datasets.readers.columns import complete, typed_columns
from fedjax_lib.datasets.readers.declared_columns import Known
from fedjax_lib.datasets.readers.ids import Order
from fedjax_lib.datasets.readers.label_columns import read_label_columns, read_weights
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet, require_same_columns, stack
from fedjax_lib.datasets.readers.splits import may_tell_uses, uses_of_rows
from fedjax_lib.datasets.records import Categories, Column, Records
from fedjax_lib.datasets.undeclared import Undeclared
from fedjax_lib.errors import UsageError, unknown


def read_table(
    train: Sequence[Sheet],
    test: Sequence[Sheet],
    roles: Roles,
    clients: Categories | None,
    public: Sequence[Sheet] = (),
) -> Records:
    """The records of some sheets.

    `clients` gives the client of each row, where no column does. With `public` sheets, or with declared columns,
    nothing is taken from the rows of the others.
    """
    first = train[0]

    def find(role: str, name: str) -> str:
        if (found := first.find(name)) is None:
            raise UsageError(f"{role}={name}: {unknown(f'column of {first.name}', name, first.columns)}")
        return found

    label = find("label", roles.label)
    labels = [label, *(find("label", name) for name in roles.more_labels)]
    weight = roles.example_weight and find("example_weight", roles.example_weight)
    client = roles.client and find("client", roles.client)
    sensitive = roles.sensitive and find("sensitive", roles.sensitive)
    chosen = [find("features", name) for name in roles.features]
    for role, names in {"categorical": roles.categorical, "verbatim": roles.verbatim}.items():
        for name in names:
            find(role, name)
    for name in set(labels).intersection([client, *chosen]):
        raise UsageError(f"The label, {name!r}, cannot also be the client or a feature.")
    if roles.vocabulary is not None or (roles.ignore is not None and len(labels) == 1):
        raise UsageError("vocabulary is for arrays of token ids, and ignore for arrays or several label columns.")
    if not chosen:
        require_same_columns(train)
    roles.declared.require_among([name for name in first.columns if name != client])
    notes: list[str] = []
    split = None if test or roles.reader == 1 else _split_column(train, {*labels, client, sensitive, weight, *chosen})
    if split:
        train, test, clients = _divided(train, split, clients, notes)
    if client:
        has_clients = bool(test) and all(each.find(client) for each in test)
        owners = stack([*train, *(test if has_clients else ())], [client])
        clients = complete(owners, client, read_names(owners, client, roles, are_clients=True), "client", roles)
    features = chosen or [name for name in first.columns if name not in (*labels, client, split, weight)]
    needed = [label, *([sensitive] if sensitive else [])]
    sheet = stack([*train, *test], list(dict.fromkeys([*labels, *features, *needed])))
    training_rows = sum(map(len, train))
    weights = read_weights(stack(train, [weight]), weight, roles) if weight else None

    if roles.declared or public:
        known = Known(sheet, roles, stack(public) if public else None)
        target, scale = read_label_columns(sheet, labels, roles, notes, True) if labels[1:] else known.target(label)
        encoded = known.inputs(features, notes)
        if not encoded.columns:
            raise UsageError(f"No column to predict {label!r} from is declared. Add some to ranges or categories.")
        fields = {"sensitive": known.groups(sensitive)} if sensitive else {}
        attributes = {**encoded.columns, **_by_column(labels, target)}
        if roles.reader > 1 and test:  # Only to refuse: no client's rows may take away another's.
            chances = overlap.chances(attributes.values(), training_rows)
            overlap.without_test_rows(overlap.fingerprints(attributes.values()), training_rows, first.name, [], chances)
        records = Records(
            encoded, target, training_rows, clients, fields, attributes, notes, roles.reading, scale, True
        )
        return dataclasses.replace(records, weights=weights)

    typed = typed_columns(sheet, features, needed, roles, notes)
    target = read_label_columns(sheet, labels, roles, notes, False)[0] if labels[1:] else typed.target(label, notes)
    targets = _by_column(labels, target)
    sheets = np.repeat(np.arange(len(train) + len(test)), [len(each) for each in (*train, *test)])
    owner_codes = np.zeros(len(sheet), np.int64)
    if clients is not None:
        owner_codes[: len(clients)] = clients.codes
    inputs = typed.inputs(features, Order.of(owner_codes * (sheets[-1] + 1) + sheets, targets[label]), notes)
    if not inputs:
        raise UsageError(" ".join([f"{sheet.name} has no column to predict {label!r} from.", *notes]))
    fitted = {**inputs, **targets}
    fields = {}
    if sensitive:
        groups = complete(sheet, sensitive, typed.columns[sensitive], "sensitive attribute", roles)
        fields["sensitive"] = fitted[sensitive] = groups if isinstance(groups, Categories) else Categories.of(groups)
    records = Records(
        Columns(inputs, units=typed.units),
        target,
        training_rows,
        clients,
        fields,
        typed.columns,
        notes,
        roles.reading,
        undeclared=Undeclared.of(fitted),
        weights=weights,
    )
    if roles.reader == 1 or sheets[-1] == 0:
        return records
    prints = overlap.fingerprints(fitted.values())
    # A copy of a sheet would be a client of its own.
    is_one_workbook = not client and first.workbook and all(each.workbook == first.workbook for each in train)
    holders = owner_codes * (not is_one_workbook)
    rows = slice(training_rows)
    chances = overlap.chances(fitted.values(), training_rows)
    overlap.refuse_copied_sheets(prints[rows], chances, sheets[rows], holders[rows], [each.name for each in train])
    kept = overlap.without_test_rows(prints, training_rows, first.name, notes, chances)
    return records if len(kept) == len(sheet) else _with_rows(records, kept)


def _by_column(labels: Sequence[str], target: Column) -> dict[str, Column]:
    """A target as columns of one value a row."""
    values = target.codes if isinstance(target, Categories) else target
    if values.ndim == 1:
        return {labels[0]: target}
    columns = dict(zip(labels, np.ascontiguousarray(values.T), strict=True))
    return {name: Categories.of(own) if isinstance(target, Categories) else own for name, own in columns.items()}


def _split_column(sheets: Sequence[Sheet], taken: set[str | None]) -> str | None:
    """A column, such as "split", that says of every row whether it is for training or for testing."""
    for name in sheets[0].columns:
        if name in taken or not may_tell_uses(name) or not all(each.find(name) for each in sheets):
            continue
        cells = stack(sheets, [name]).columns[name]
        is_plain = not cells.type.num_fields and re.search("string|bool|int|double", str(cells.type))
        if is_plain and len(values := as_categories(cells).names) < 20 and uses_of_rows(name, values):
            return name
    return None


def _divided(
    sheets: Sequence[Sheet], split: str, clients: Categories | None, notes: list[str]
) -> tuple[list[Sheet], list[Sheet], Categories | None]:
    """The training rows and the test rows of each sheet, and their clients."""
    column = as_categories(stack(sheets, [split]).columns[split])
    uses = np.array(uses_of_rows(split, column.names))[column.codes]
    held_out = "test" if "test" in uses else "validation"
    notes.append(f"Column {split!r} says which rows are for training, and its {held_out} rows are the test set.")
    own = np.split(uses, np.cumsum(list(map(len, sheets)))[:-1])
    train, test = (
        [sheet.take(np.flatnonzero(each == use)) for sheet, each in zip(sheets, own, strict=True) if use in each]
        for use in ("train", held_out)
    )
    rows = np.concatenate([np.flatnonzero(uses == use) for use in ("train", held_out)])
    return train, test, None if clients is None else clients[rows]


def _with_rows(records: Records, rows: np.ndarray) -> Records:
    """Without some of its training rows."""

    def taken(columns: dict[str, Column]) -> dict[str, Column]:
        return {name: column[rows] for name, column in columns.items()}

    inputs = records.inputs
    clients = records.clients
    assert isinstance(inputs, Columns)
    return dataclasses.replace(
        records,
        inputs=dataclasses.replace(inputs, columns=taken(dict(inputs.columns))),
        target=records.target[rows],
        training_rows=int(np.sum(rows < records.training_rows)),
        clients=None if clients is None else clients[rows[rows < len(clients)]],
        fields={name: field[rows] for name, field in records.fields.items()},
        attributes=taken(dict(records.attributes)),
        weights=None if records.weights is None else records.weights[rows[rows < records.training_rows]],
    )
