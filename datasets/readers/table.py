"""From sheets to records: which column is what."""

import dataclasses
from collections.abc import Sequence

from fedjax_lib.datasets.encoding import Columns
from fedjax_lib.datasets.readers import declared_columns
from fedjax_lib.datasets.readers.cells import as_categories
from fedjax_lib.datasets.readers.columns import complete, read_target, typed_columns, useful_inputs
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet, stack
from fedjax_lib.datasets.records import Categories, Records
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
    training_rows = sum(map(len, train))
    sheet = stack(train)
    notes = list[str]()

    def find(role: str, name: str) -> str:
        if (found := sheet.find(name)) is None:
            raise UsageError(f"{role}={name}: {unknown(f'column of {sheet.name}', name, sheet.columns)}")
        return found

    label = find("label", roles.label)
    categorical = {find("categorical", name) for name in roles.categorical}
    client = roles.client and find("client", roles.client)
    sensitive = roles.sensitive and find("sensitive", roles.sensitive)
    chosen = [find("features", name) for name in roles.features]
    if label in (client, *chosen):
        raise UsageError(f"The label, {label!r}, cannot also be the client or a feature.")
    if client:
        has_clients = bool(test) and all(each.find(client) for each in test)
        owners = stack([each.only([client]) for each in (*train, *(test if has_clients else ()))])
        clients = complete(owners, client, as_categories(owners.columns[client]), "client")
    features = chosen or [name for name in sheet.columns if name not in (label, client)]
    needed = [label, *([sensitive] if sensitive else [])]
    roles.declared.require_among([name for name in sheet.columns if name != client])
    sheet = stack([each.only(list(dict.fromkeys([label, *features, *needed]))) for each in (*train, *test)])

    if roles.declared or public:
        known = declared_columns.Known(sheet, roles, stack(public) if public else None)
        target, scale = known.target(label)
        encoded = known.inputs(features, bool(chosen), categorical, notes)
        if not encoded.columns:
            raise UsageError(f"No column to predict {label!r} from is declared. Add some to ranges or categories.")
        fields = {"sensitive": known.groups(sensitive)} if sensitive else {}
        attributes = {**encoded.columns, label: target}
        records = Records(encoded, target, training_rows, clients, fields, attributes, notes, roles.decimal, scale)
        return dataclasses.replace(records, is_declared=True)

    columns = typed_columns(sheet, features, needed, chosen, categorical, roles.decimal, notes)
    target = read_target(sheet, label, columns[label], roles.kind, notes)
    inputs = useful_inputs(features, columns, chosen, categorical, notes)
    if not inputs:
        raise UsageError(" ".join([f"{sheet.name} has no column to predict {label!r} from.", *notes]))
    fields = {}
    fitted = {**inputs, label: target}
    if sensitive:
        groups = complete(sheet, sensitive, columns[sensitive], "sensitive attribute")
        fields["sensitive"] = fitted[sensitive] = groups if isinstance(groups, Categories) else Categories.of(groups)
    records = Records(Columns(inputs), target, training_rows, clients, fields, columns, notes, roles.decimal)
    return dataclasses.replace(records, undeclared=Undeclared.of(fitted))
