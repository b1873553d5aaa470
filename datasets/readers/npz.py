"""The arrays of .npz files. Nothing is unpickled, and no size is believed before it is checked."""

import math
import zipfile
from pathlib import Path

import numpy as np

from fedjax_lib.datasets.readers.array_inputs import TOKEN_ARRAYS
from fedjax_lib.datasets.readers.arrays import Part
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.source import find_name
from fedjax_lib.errors import UsageError

_LABELS = ("label", "y", "labels", "target", "targets", "masks", "mask")
_MOST_SHRINKAGE = 1032  # The best that deflate can do.


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_npz(path: Path, roles: Roles) -> tuple[list[Part], list[Part], list[str]]:
    """A file's training parts, test parts and notes. Its arrays are called "x", "x_train", "train_x" or the like."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

        def find(split: str, *names: str) -> np.ndarray | None:
            forms = ["{}_train", "train_{}", "{}"] if split == "train" else ["{}_test", "test_{}"]
            spellings = (form.format(name) for name in names for form in forms)
            keys = (each if each in members else find_name(each, members) for each in spellings)
            if (key := next(filter(None, keys), None)) is None:
                return None
            read.add(key)
            return _array(path, archive, members[key])

        read = set[str]()
        parts = dict[str, list[Part]]()
        for split in ("train", "test"):
            x: np.ndarray | dict[str, np.ndarray] | None
            if len(roles.features) > 1:
                found = {name: array for name in roles.features if (array := find(split, name)) is not None}
                x = found if len(found) == len(roles.features) else None
            else:
                x = find(split, *(roles.features or ("x", "images", "inputs", "features", "data", *TOKEN_ARRAYS)))
            are_tokens = not isinstance(x, dict) and any(name in key for key in read for name in TOKEN_ARRAYS)
            y = find(split, *(_LABELS if roles.label == "label" else [roles.label]))
            clients = find(split, *([roles.client] if roles.client else ("client", "clients")))
            if (x is None) != (y is None) or (split == "train" and (x is None or (roles.client and clients is None))):
                raise UsageError(
                    f"{path} has the arrays {', '.join(members)}. Call the inputs x and the targets y, with "
                    "_train and _test if there are both; or give their names as features, label and client."
                )
            weights = find(split, roles.example_weight) if roles.example_weight and split == "train" else None
            parts[split] = [] if x is None else [Part(f"{path} ({split})", x, y, clients, weights, are_tokens)]
    unread = [key for key in members if key not in read]
    return parts["train"], parts["test"], [f"{path}: the arrays {', '.join(unread)} are not used."] * bool(unread)


def _array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """NumPy makes room for the shape in the header before it reads a byte."""
    name = f"{path}: the array {member.filename.removesuffix('.npy')!r}"
    with archive.open(member) as file:
        is_short = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise UsageError(f"{name} holds Python objects, which are never unpickled. Save it as numbers or strings.")
        if dtype.itemsize == 0 or 0 in shape[1:]:
            raise UsageError(f"{name} has the shape {shape} of {dtype}, so its examples hold nothing.")
        held = min(member.file_size - file.tell(), _MOST_SHRINKAGE * path.stat().st_size)
        if math.prod(shape) * dtype.itemsize > held:
            raise UsageError(f"{name} claims the shape {shape}, which is more than the file holds. Save it again.")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
