"""Hugging Face's data sets, read through their own methods and without importing that library."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fedjax_lib.datasets.readers.arrays import Part, read_parts
from fedjax_lib.datasets.readers.images import read_images
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.readers.table import read_table
from fedjax_lib.datasets.records import Categories, Records
from fedjax_lib.errors import unknown


def read_splits(splits: Mapping[str, Any], roles: Roles, public: Any) -> Records:
    known = splits["train"].features
    for name in filter(None, (roles.label, roles.client, *roles.features)):
        if name not in known:
            raise unknown("column", name, known)
    classes = getattr(known[roles.label], "names", None)

    def is_labelled(split: str) -> bool:  # A competition's test set has the label -1.
        return split in splits and not (classes and np.all(_column(splits[split], roles.label) < 0))

    used = ["train", *[split for split in ("test", "validation") if is_labelled(split)][:1]]
    notes = [f"The split {split!r} is not used." for split in splits if split not in used]
    inputs = list(roles.features) or [name for name in known if name not in (roles.label, roles.client)]
    images = [name for name in inputs if type(known[name]).__name__ == "Image"]
    if len(images) == 1 or (len(inputs) == 1 and _is_whole_input(splits["train"], inputs[0])):
        roles.allow_only("one column of inputs", "label", "client", "features", "kind", "shape")
        chosen = (images or inputs)[0]
        notes += [f"Column {name!r} is left out beside the images." for name in inputs if name != chosen]
        records = _read_one_input({name: splits[name] for name in used}, public, chosen, bool(images), roles, classes)
    else:
        roles.allow_only("tables", "label", "client", "features", "sensitive", "categorical", "kind", "decimal")
        records = _read_columns({name: splits[name] for name in used}, public, roles, classes)
    return dataclasses.replace(records, notes=[*notes, *records.notes])


def _read_one_input(
    splits: Mapping[str, Any], public: Any, name: str, is_image: bool, roles: Roles, classes: Any
) -> Records:
    def inputs(split: str, dataset: Any) -> Any:
        column = dataset.select_columns([name]).with_format(None)
        if is_image:
            return read_images(len(column), lambda row: (f"Image {row} of {split!r}", column[row][name]), roles.shape)
        return column[:][name]

    parts = [
        Part(
            f"The split {split!r}", inputs(split, each), *(n and _column(each, n) for n in (roles.label, roles.client))
        )
        for split, each in splits.items()
    ]
    known = [] if public is None else [Part("The public set", inputs("public", public), _column(public, roles.label))]
    own = Roles(roles.label, kind=roles.kind, shape=None if is_image else roles.shape, declared=roles.declared)
    return read_parts(parts[:1], parts[1:], own, classes, known)


def _read_columns(splits: Mapping[str, Any], public: Any, roles: Roles, classes: Any) -> Records:
    """Columns of class labels are categories, though they are stored as numbers."""
    labelled = [name for name, feature in splits["train"].features.items() if hasattr(feature, "names")]
    categorical = [*roles.categorical, *(name for name in labelled if name not in (roles.label, roles.client))]
    sheets = [Sheet.of(f"The split {name!r}", split.with_format("arrow")[:]) for name, split in splits.items()]
    roles = dataclasses.replace(roles, categorical=categorical, kind="classification" if classes else roles.kind)
    known = [] if public is None else [Sheet.of("The public set", public.with_format("arrow")[:])]
    records = read_table(sheets[:1], sheets[1:], roles, None, known)
    if not classes or not isinstance(target := records.target, Categories):
        return records
    names = dict(zip(map(str, range(len(classes))), classes, strict=True))
    if strays := set(target.names) - set(names):
        raise unknown("label", min(strays), names)
    return dataclasses.replace(records, target=target.grouped(names.__getitem__, order=classes))


def _column(dataset: Any, name: str) -> np.ndarray:
    return np.array(dataset.select_columns([name]).with_format(None)[:][name])


def _is_whole_input(dataset: Any, name: str) -> bool:
    kind = dataset.features.arrow_schema.field(name).type
    return not (pa.types.is_primitive(kind) or pa.types.is_dictionary(kind))
