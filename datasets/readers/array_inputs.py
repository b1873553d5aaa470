"""Arrays that are token ids, and inputs that are several arrays by name."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.datasets.inputs import Arrays, NamedArrays, Tokens
from fedjax_lib.datasets.labels import MOST_TOKENS, require_ids
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.spelling import words_of
from fedjax_lib.errors import UsageError

TOKEN_ARRAYS = ("input_ids", "token_ids", "tokens")
_ID_WORDS = {"id", "ids", "token", "tokens"}


def as_one_array(name: str, arrays: Mapping[str, ArrayLike]) -> np.ndarray:
    """Several arrays as one with named fields, so that their rows are joined, compared and left out together."""
    columns = {key: np.asarray(values) for key, values in arrays.items()}
    lengths = {key: len(column) if column.ndim else None for key, column in columns.items()}
    rows, *others = set(lengths.values()) or [None]
    if rows is None or others or not all(isinstance(key, str) and key for key in columns):
        raise UsageError(f"{name}: the inputs must be arrays by name, with one row an example; got lengths {lengths}.")
    for key, column in columns.items():
        if column.dtype.kind not in "biuf" or not np.isfinite(column).all():
            raise UsageError(f"{name}: the input {key!r} must hold finite numbers. Encode it, or fill it in.")
    joined = np.empty(rows, [(key, column.dtype, column.shape[1:]) for key, column in sorted(columns.items())])
    for key, column in columns.items():
        joined[key] = column
    return joined


def tokens_of(x: np.ndarray, vocabulary: int | None, what: str = "The inputs") -> Tokens:
    if x.ndim > 2 or x.dtype.kind not in "iuf":
        raise UsageError(f"{what} must be token ids of shape (examples, length); got {x.dtype} of shape {x.shape}.")
    vocabulary = vocabulary or 1 + int(x.max())
    require_ids(what, x, vocabulary)
    return Tokens(x, vocabulary)


def named_inputs(x: np.ndarray, roles: Roles, may_fit: bool, rows_are_ids: bool) -> NamedArrays:
    """Whole numbers are amounts unless they are named as ids, or with a vocabulary or `rows_are_ids` come in rows."""
    columns = {name: np.ascontiguousarray(x[name]) for name in x.dtype.names or ()}
    whole = [name for name, column in columns.items() if column.dtype.kind in "iu" and column.ndim <= 2]
    ids = [name for name in whole if not _ID_WORDS.isdisjoint(words_of(name))]
    if rows_are_ids or roles.vocabulary is not None:
        ids += [name for name in whole if columns[name][0].size > 1]
    if roles.vocabulary is not None:
        ids = ids or whole
    elif ids and not may_fit:
        raise UsageError(f"The input {ids[0]!r} holds ids. Declare how many there are, as vocabulary.")
    else:
        ids = [name for name in ids if 0 <= columns[name].min() <= columns[name].max() < MOST_TOKENS]
    arrays: dict[str, Arrays | Tokens] = {}
    for name, column in columns.items():
        if name in ids:
            arrays[name] = tokens_of(column, roles.vocabulary, f"The input {name!r}")
        else:
            arrays[name] = Arrays(column, roles.scale_arrays and may_fit)
    return NamedArrays(arrays)
