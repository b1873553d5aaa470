"""Records from arrays, in memory or in .npz files."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_lib.datasets.encoding import Arrays, Words
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.records import Categories, Records, as_target, require_size
from fedjax_lib.datasets.source import find_name
from fedjax_lib.errors import UsageError

_MOST_WORDS_A_TEXT = 256


class Part(NamedTuple):
    """Some examples: where they are from, their inputs, their targets, and their clients if known."""

    name: str
    x: Any
    y: Any
    clients: Any = None


def read_parts(train: Sequence[Part], test: Sequence[Part], roles: Roles, classes: Any = None) -> Records:
    """The records of some parts. Inputs that are strings are read as text. `classes` names labels that are indices."""
    parts = [_checked(part, roles.shape) for part in (*train, *test) if len(part.y) or len(part.x)]
    count, notes = sum(len(part.y) for part in train), list[str]()
    if count == 0:
        raise UsageError(f"{train[0].name} has no training examples.")
    for part in parts:
        if (own := _row_types(part)) != (usual := _row_types(parts[0])):
            raise UsageError(f"{part.name} has examples of {own}, and {parts[0].name} of {usual}. They must match.")
    x, y = (np.concatenate(columns) for columns in ([part.x for part in parts], [part.y for part in parts]))
    if classes is not None and not 0 <= y.min() <= y.max() < len(classes):
        raise UsageError(f"{parts[0].name} has the label {y.min() if y.min() < 0 else y.max()}, which is no class.")
    if classes is not None:
        target: Any = Categories(y.astype(np.int32), tuple(classes))
    else:
        target = as_target("The target", y if y.dtype.kind in "iuf" else Categories.of(y), roles.kind, notes)
    owned = parts if all(part.clients is not None for part in parts) else [part for part in train if len(part.y)]
    known = [np.broadcast_to(part.clients, len(part.y)) for part in owned if part.clients is not None]
    clients = Categories.of(np.concatenate(known)) if len(known) == len(owned) else None
    if x.dtype.kind not in "OT":
        return Records(Arrays(x), target, count, clients, notes=notes)
    usual_length = np.quantile([len(text.split()) for text in x[:count]], 0.99)
    return Records(
        Words(x.tolist(), int(min(usual_length + 4, _MOST_WORDS_A_TEXT))), target, count, clients, notes=notes
    )


def read_npz(path: Path, roles: Roles) -> tuple[list[Part], list[Part], list[str]]:
    """A file's training parts, test parts and notes. Its arrays are called "x", "x_train", "train_x" or the like."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    require_size(str(path), size, "Pass memory maps to datasets.from_flat.")
    with np.load(path, allow_pickle=False) as arrays:

        def find(split: str, *names: str) -> np.ndarray | None:
            forms = ["{}_train", "train_{}", "{}"] if split == "train" else ["{}_test", "test_{}"]
            keys = (find_name(form.format(name), arrays.files) for name in names for form in forms)
            if (key := next(filter(None, keys), None)) is None:
                return None
            read.add(key)
            try:
                return arrays[key]
            except ValueError:
                raise UsageError(
                    f"{path}: the array {key!r} is damaged or holds Python objects, which are never unpickled. "
                    "Save it as numbers or strings."
                ) from None

        read, parts = set[str](), dict[str, list[Part]]()
        for split in ("train", "test"):
            x = find(split, *(roles.features or ("x", "images", "inputs", "features", "data")))
            y = find(
                split, *(("label", "y", "labels", "target", "targets") if roles.label == "label" else [roles.label])
            )
            clients = find(split, *([roles.client] if roles.client else ("client", "clients")))
            if (x is None) != (y is None) or (split == "train" and (x is None or (roles.client and clients is None))):
                raise UsageError(
                    f"{path} has the arrays {', '.join(arrays.files)}. Call the inputs x and the targets y, with "
                    "_train and _test if there are both; or give their names as features, label and client."
                )
            parts[split] = [] if x is None else [Part(f"{path} ({split})", x, y, clients)]
        unread = [key for key in arrays.files if key not in read]
    return parts["train"], parts["test"], [f"{path}: the arrays {', '.join(unread)} are not used."] * bool(unread)


def _checked(part: Part, shape: Sequence[int] | None) -> Part:
    try:
        is_text = len(part.x) > 0 and isinstance(part.x[0], str)
        x, y = np.asarray(part.x, object if is_text else None), np.asarray(part.y)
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
