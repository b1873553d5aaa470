"""Records from arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_lib.datasets.declared import among
from fedjax_lib.datasets.encoding import Arrays, Words, fit_target, is_out_of_scale
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.records import Categories, Column, Fit, Kind, Records, as_target
from fedjax_lib.datasets.undeclared import Undeclared
from fedjax_lib.errors import UsageError

_MOST_WORDS_A_TEXT = 256
_INPUTS = "x"


class Part(NamedTuple):
    """Some examples: where they are from, their inputs, their targets, and their clients if known."""

    name: str
    x: Any
    y: Any
    clients: Any = None


def read_parts(
    train: Sequence[Part], test: Sequence[Part], roles: Roles, classes: Any = None, public: Sequence[Part] = ()
) -> Records:
    """The records of some parts. Inputs that are strings are read as text.

    `classes` names labels that are indices. The `public` parts give the classes, the target's scale and the vocabulary.
    """
    if single := [part.name for part in (*train, *test, *public) if not (np.iterable(part.x) and np.iterable(part.y))]:
        raise UsageError(f"{single[0]}: the inputs and the targets must have one row an example.")
    parts, known = (
        [_checked(part, roles.shape) for part in some if len(part.y) or len(part.x)]
        for some in ((*train, *test), public)
    )
    count = sum(len(part.y) for part in train)
    notes = list[str]()
    if count == 0:
        raise UsageError(f"{train[0].name} has no training examples.")
    for part in (*parts, *known):
        if (own := _row_types(part)) != (usual := _row_types(parts[0])):
            raise UsageError(f"{part.name} has examples of {own}, and {parts[0].name} of {usual}. They must match.")
    x, y = (np.concatenate(columns) for columns in ([part.x for part in parts], [part.y for part in parts]))
    owned = parts if all(part.clients is not None for part in parts) else [part for part in train if len(part.y)]
    owners = [np.broadcast_to(part.clients, len(part.y)) for part in owned if part.clients is not None]
    clients = Categories.of(np.concatenate(owners)) if len(owners) == len(owned) else None

    fit = declared_target(roles)
    undeclared = None
    if classes is not None:
        target: Column = _indexed(parts[0].name, y, classes)
    elif fit is not None or known:
        fit = fit or fit_target(_target(np.concatenate([part.y for part in known]), roles.kind, []))
        target = _as_known(y, fit)
    else:
        target = _target(y, roles.kind, notes)
        undeclared = Undeclared.of({roles.label: target})
    public_x = np.concatenate([part.x for part in known]) if known else None
    # Where only the label is declared, the rows must not be read for a scale either.
    inputs: Arrays | Words = Arrays(x, roles.scale_arrays and (bool(known) or not roles.declared), public_x)
    if (span := roles.declared.find(_INPUTS)) is not None:
        if "range" not in span or x.dtype.kind not in "iuf":
            raise UsageError(f"Only inputs that are numbers can be declared, and only in ranges.{_INPUTS}.")
        inputs = Arrays(x, span=span)
    elif roles.scale_arrays and not known and is_out_of_scale(x):
        lacking = undeclared or Undeclared()
        undeclared = lacking._replace(ranges=[_INPUTS, *lacking.ranges])
    if x.dtype.kind in "OT":
        texts = [text for part in known for text in part.x]
        usual_length = np.quantile([len(text.split()) for text in texts or x[:count]], 0.99)
        inputs = Words(x.tolist(), int(min(usual_length + 4, _MOST_WORDS_A_TEXT)), texts)
        undeclared = undeclared if known else Undeclared(words=True)
    is_declared = undeclared is None and bool(fit or known)
    return Records(
        inputs, target, count, clients, notes=notes, scale=fit, is_declared=is_declared, undeclared=undeclared
    )


def declared_target(roles: Roles) -> Fit | None:
    """Arrays have no named columns, so the label and the inputs as a whole are all that can be declared."""
    roles.declared.require_among([roles.label, _INPUTS])
    return roles.declared.target(roles.label, roles.kind)


def _indexed(name: str, y: np.ndarray, classes: Sequence[str]) -> Categories:
    if not 0 <= y.min() <= y.max() < len(classes):
        raise UsageError(f"{name} has the label {y.min() if y.min() < 0 else y.max()}, which is no class.")
    return Categories(y.astype(np.int32), tuple(classes))


def _target(y: np.ndarray, kind: Kind, notes: list[str]) -> Column:
    return as_target("The target", y if y.dtype.kind in "iuf" else Categories.of(y), kind, notes)


def _as_known(y: np.ndarray, fit: Fit) -> Column:
    if "categories" not in fit:
        return _target(y, "regression", [])
    if y.ndim != 1:
        raise UsageError(f"The target must hold one label an example; it has shape {y.shape}.")
    labels = among(Categories.of(y), fit["categories"])
    if (labels.codes < 0).any():
        raise UsageError(
            f"The label {y[labels.codes.argmin()].item()!r} is no known class. List them all in categories."
        )
    return labels


def _checked(part: Part, shape: Sequence[int] | None) -> Part:
    try:
        is_text = len(part.x) > 0 and isinstance(part.x[0], str)
        x = np.asarray(part.x, object if is_text else None)
        y = np.asarray(part.y)
    except ValueError:
        raise UsageError(f"{part.name}: the examples differ in shape. Pad or resize them to one.") from None
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.dtype == object and all(isinstance(label, str) for label in y):
        y = y.astype(str)
    lengths = {len(array) for array in (x, y, part.clients) if np.ndim(array)}
    if len(lengths) > 1:
        raise UsageError(f"{part.name}: inputs, targets and clients must be equally many; got {sorted(lengths)}.")
    for what, array, kinds in (("input", x, "O" if is_text else "biuf"), ("target", y, "biufUS")):
        if array.dtype.kind not in kinds or (
            array.dtype == object and not all(isinstance(each, str) for each in array)
        ):
            raise UsageError(
                f"{part.name}: every {what} must be numbers, or every one text; some are missing or neither."
            )
        if array.dtype.kind == "f" and not (finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
            raise UsageError(f"{part.name}: the {what} at index {np.argmin(finite)} is not finite. Fill or remove it.")
    if shape is not None and math.prod(shape) != x[0].size:
        raise UsageError(f"shape is {tuple(shape)}, but an example of {part.name} has {x[0].size} values.")
    x = x if is_text else x.reshape(len(x), *(shape or x.shape[1:] or (1,)))
    return part._replace(x=x, y=y)


def _row_types(part: Part) -> str:
    x = "text" if part.x.dtype == object else f"{'bytes' if part.x.dtype == np.uint8 else 'numbers'} {part.x.shape[1:]}"
    return f"{x} with {'numbers' if part.y.dtype.kind in 'iuf' else 'names'} {part.y.shape[1:] or ''}".strip()
