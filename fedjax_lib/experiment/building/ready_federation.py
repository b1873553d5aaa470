"""A federation that a user's function returns, as a source whose natural clients it has."""

import dataclasses
from typing import Literal

import numpy as np

from fedjax_lib.core.data import FederatedData
from fedjax_lib.datasets import Source
from fedjax_lib.datasets.inputs import is_out_of_scale
from fedjax_lib.datasets.labels import Labels, counterpart, read_labels
from fedjax_lib.datasets.records import Categories, Kind, are_few
from fedjax_lib.datasets.undeclared import Undeclared

_COUNTED_CLASSES = Undeclared(
    categories=["label"], takes_public=False, reader="datasets.from_arrays, in place of the ready federation,"
)


def source_of(data: FederatedData, kind: Kind | Literal["plain"], ignore: int | None) -> Source:
    """Its labels are told as `datasets.from_arrays` tells them. Its inputs and amounts are left as they are."""
    source = _plain(data)
    if kind == "plain" or not all("y" in split.examples for split in data.splits().values()):
        return source
    y = np.concatenate([split.examples["y"] for split in data.splits().values()])
    inputs = {name: column for name, column in source.train.items() if name.partition("/")[0] == "x"}
    x = None
    if (field := counterpart(inputs, y)) is not None:
        x = np.concatenate([split.examples[field] for split in data.splits().values()])
    notes = list[str]()
    if (labels := read_labels(x, y if y[0].size > 1 else y.ravel(), kind, notes, ignore=ignore)) is not None:
        source = _labelled(source, labels)
    elif kind == "regression" or (kind == "auto" and source.classes is not None and _are_counts(x, y)):
        notes += ["The targets are read as amounts. Set task.kind=classification for classes."] * (kind == "auto")
        source = dataclasses.replace(source, classes=None, undeclared=data.about.undeclared)
    elif kind == "classification" and source.classes is None:
        source = _labelled(source, Categories.of(y.ravel()))
    if source.classes is None and y.dtype.kind in "iuf" and is_out_of_scale(y):
        notes.append("The targets are far from unit size, which slows training. datasets.from_arrays would scale them.")
    return dataclasses.replace(source, notes=tuple(note.replace(' kind="', ' task.kind="') for note in notes))


def _plain(data: FederatedData) -> Source:
    train = data.train
    labels = [split.examples["y"] for split in data.splits().values() if "y" in split.examples]
    classes = 1 + max(int(y.max()) for y in labels) if labels and labels[0].dtype.kind in "iub" else None
    examples, owners = (None, None) if data.test is None else (data.test.examples, data.test.owners)
    is_counted = classes is not None and classes != len(data.about.classes or ())
    source = Source(train.examples, examples, classes, train.owners, owners, data.preprocess)
    undeclared = _COUNTED_CLASSES if is_counted else data.about.undeclared
    return dataclasses.replace(source, client_names=data.about.clients, undeclared=undeclared)


def _are_counts(x: np.ndarray | None, y: np.ndarray) -> bool:
    """Several whole numbers an example that are no tags of its tokens; or many, and not numbered from 0 as classes."""
    if y[0].size > 1:
        return x is None or x.shape != y.shape or y.ndim > 2
    return not are_few(y) and len(np.unique(y)) < 0.8 * (1 + y.max())


def _labelled(source: Source, labels: Categories) -> Source:
    source = _with_targets(source, labels.codes)
    source = dataclasses.replace(
        source, classes=len(labels.names), class_names=labels.names, undeclared=_COUNTED_CLASSES
    )
    if not isinstance(labels, Labels):
        return source
    vocabulary = len(labels.names) if labels.is_next_token else None
    # Next tokens without padding must not get the usual 0 for it.
    ignore = -1 if labels.is_next_token and labels.ignore is None else labels.ignore
    return dataclasses.replace(source, ignore=ignore, is_multilabel=labels.is_multilabel, vocabulary=vocabulary)


def _with_targets(source: Source, y: np.ndarray) -> Source:
    """`y` has the training rows and then the test rows."""
    test = None if source.test is None else {**source.test, "y": y[source.size :]}
    return dataclasses.replace(source, train={**source.train, "y": y[: source.size]}, test=test)
