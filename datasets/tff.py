"""The HDF5 and SQLite files in which TensorFlow Federated publishes its sets."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.readers.roles import Roles, listed
from fedjax_lib.datasets.records import Kind
from fedjax_lib.datasets.source import Source
from fedjax_lib.errors import UsageError


def from_tff(
    path: str | os.PathLike[str],
    label: str = "label",
    *,
    subset: str | None = None,
    most_clients: int | None = None,
    test: str | os.PathLike[str] | None = None,
    features: str | None = None,
    kind: Kind = "auto",
    shape: Sequence[int] | None = None,
) -> Source:
    """Part of a set of TensorFlow Federated, with its own clients and test split. `from_path` reads a whole one.

    Args:
        path: A .sqlite or .h5 file, or a folder of them.
        label: The field to predict. Texts that have none are predicted character by character or word by word.
        subset: Which set, where the files hold several: "digits_only" of EMNIST, or "split_by_examples" of CelebA.
        most_clients: Reads only the first so many clients, by name.
        test: The test file, if it is not beside the training file under a like name.
        features: The field to predict from.
        kind: Whether the label is a class or an amount.
        shape: The shape into which each input is folded.
    """
    from fedjax_lib.datasets.loaders.tff import read_tff

    if most_clients is not None:
        checks.count("most_clients", most_clients)
    root = Path(path).expanduser()
    held_out = None if test is None else Path(test).expanduser()
    for name, given in {"path": root, "test": held_out}.items():
        if given is not None and not given.exists():
            raise UsageError(f"{name} is {given}, which does not exist.")
    roles = Roles(label, features=listed(features), kind=kind, shape=shape, scale_arrays=True, reader=1)
    return read_tff(root, held_out, None, roles, subset, most_clients)
