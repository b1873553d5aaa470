"""Labels that are more than one class an example: one-hot, several at once, masks and tokens."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from fedjax_lib.datasets.records import MOST_CLASSES, Categories, Fit, Kind
from fedjax_lib.errors import UsageError

MOST_TOKENS = 10**6
_USUALLY_IGNORED = (-100, -1, 255)
_COLOURS = (3, 4)
_DARKEST_GREY = 60


@dataclasses.dataclass(frozen=True)
class Labels(Categories):
    """Classes whose `codes` may have further axes, and may hold the value `ignore` where there is no label.

    If it `is_multilabel`, the codes are a 0 or a 1 for each of the `names`. If it `is_next_token`, they are the ids of
    the inputs' own vocabulary.
    """

    ignore: int | None = None
    is_multilabel: bool = False
    is_next_token: bool = False

    @property
    def fitted(self) -> Fit:
        """What an encoding keeps of them, besides their names."""
        return {"ignore": self.ignore, "multilabel": self.is_multilabel, "next_token": self.is_next_token}


def read_labels(
    x: np.ndarray | None,
    y: np.ndarray,
    kind: Kind,
    notes: list[str],
    *,
    ignore: int | None = None,
    names: Sequence[str] | None = None,
    vocabulary: int | None = None,
) -> Categories | None:
    """The labels in an array of numbers; None if it holds amounts, or one plain label an example.

    Args:
        x: The inputs, if they are one array. A mask has their shape.
        y: The targets.
        kind: What the user says that they are.
        notes: Takes what was decided by a look at them.
        ignore: The value that marks no label.
        names: The name of each column of `y`, or of each class of a mask.
        vocabulary: The number of tokens, if it is known.
    """
    if kind == "regression" or y.dtype.kind not in "biuf":
        if ignore is not None or kind in ("multilabel", "next_token"):
            raise UsageError("ignore, and the kinds multilabel and next_token, need labels that are whole numbers.")
        return None
    if y.ndim == 1 and ignore is None and kind not in ("multilabel", "next_token") and not has_torchs_mark(y):
        return None
    y = y[..., 0] if y.ndim > 2 and y.shape[-1] == 1 else y
    if y.dtype.kind == "f" and np.any(y % 1):
        if kind == "auto" and ignore is None:
            return None
        raise UsageError(f"The labels must be whole numbers; one is {y[y % 1 != 0][0]}.")
    y = y.astype(np.uint8) if y.dtype == bool else y
    if kind == "next_token" or (kind == "auto" and _follows(x, y)):
        return _next_tokens(x, y, ignore, vocabulary, notes, is_fixed=kind != "auto" and vocabulary is not None)
    if x is not None and vocabulary:
        _require_shifted(x, y, ignore)
    values = np.unique(y)
    values = values[values != ignore]
    is_mask = x is not None and _covers(x, y) and (x.ndim > 2 or bool(vocabulary)) and not _is_picture(x, y, kind)
    is_binary = y.ndim > 1 and bool(np.isin(values, (0, 1)).all())
    if kind != "multilabel" and is_binary and not (is_mask and vocabulary) and np.all((y == 1).sum(axis=-1) == 1):
        notes += ['The labels are one-hot, and are read as classes. Set kind="multilabel" if several may hold.'] * (
            kind == "auto"
        )
        return Categories(y.argmax(axis=-1).astype(np.int32), _column_names(y, names))
    if kind == "multilabel" or (kind == "auto" and not is_mask and y.ndim == 2 and np.isin(values, (-1, 0, 1)).all()):
        return _several(y.reshape(len(y), -1), values, ignore, names, notes if kind == "auto" else [])
    if y.ndim == 2 and not is_mask and kind == "classification":
        raise UsageError(
            f'The labels have shape {y.shape} and are not one-hot. For several an example, set kind="multilabel". '
            "For one a token, set vocabulary."
        )
    if kind == "auto" and ignore is None and y.ndim > 1 and not (is_mask and _looks_like_a_mask(y, values)):
        return None
    if kind == "auto" and is_mask:
        notes.append(f'The labels are read as masks of shape {y.shape[1:]}. Set kind="regression" for amounts.')
    return _classes(y, values, ignore, names, notes)


def counterpart(inputs: Mapping[str, np.ndarray], y: np.ndarray) -> str | None:
    """Which of some inputs has a position for each of `y`. Tokens are told from their mask by their larger ids."""
    covered = [name for name, x in inputs.items() if _covers(x[:1], y[:1])]
    return max(covered, key=lambda name: inputs[name][:100].max(), default=None)


def has_torchs_mark(y: np.ndarray) -> bool:
    """Whether -100, which PyTorch's losses ignore, stands beside classes that are numbered from 0."""
    if y.dtype.kind not in "if" or y.min() != -100 or np.any(y % 1):
        return False
    others = np.unique(y)[1:]
    return len(others) > 1 and others[0] >= 0 and (y.ndim > 1 or others[-1] < 2 * len(others))


def _covers(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether `y` has the positions of `x`, whose channels may be last, first or absent."""
    channels_first = (len(x), *x.shape[2:]) if x.ndim > 3 else None
    return y.ndim > 1 and y.shape in (x.shape, x.shape[:-1], channels_first)


def _is_picture(x: np.ndarray, y: np.ndarray, kind: Kind) -> bool:
    """The target of an autoencoder, or one in colour, is no mask, however few its levels."""
    is_coloured = y.shape == x.shape and y.ndim == 4 and y.shape[-1] in _COLOURS
    return kind == "auto" and (is_coloured or (x.size == y.size and np.array_equal(x.ravel(), y.ravel())))


def _column_names(y: np.ndarray, names: Sequence[str] | None) -> tuple[str, ...]:
    if names is not None and len(names) != y.shape[-1]:
        raise UsageError(f"The labels have {y.shape[-1]} columns, and {len(names)} are named in categories.")
    return tuple(names or map(str, range(y.shape[-1])))


def _several(
    y: np.ndarray, values: np.ndarray, ignore: int | None, names: Sequence[str] | None, notes: list[str]
) -> Labels:
    if len(others := values[~np.isin(values, (0, 1))]):
        raise UsageError(
            f"Each of several labels must be 0 or 1, and one is {others[0]:g}. If that marks an unknown label, set "
            f'ignore={others[0]:g}. If the targets are amounts, set kind="regression".'
        )
    notes.append(f"Each example has any number of {y.shape[1]} labels.")
    return Labels(y.astype(np.int32), _column_names(y, names), ignore, is_multilabel=True)


def _looks_like_a_mask(y: np.ndarray, values: np.ndarray) -> bool:
    """Classes are few, or else numbered without gaps and short of the grey levels of a picture."""
    others = values[~np.isin(values, _USUALLY_IGNORED)]
    return len(values) <= 32 or (y.dtype.kind != "f" and others[-1] < min(2 * len(others), 200))


def _classes(
    y: np.ndarray, values: np.ndarray, ignore: int | None, names: Sequence[str] | None, notes: list[str]
) -> Labels:
    """One class for each entry of `y`. An ignored one keeps its value, so that a task is given the same number."""
    if names is not None:
        values = _declared_values(values, names)
    elif ignore is None and (ignore := _void(values)) is not None:
        notes.append(f"The label {ignore} marks what has no label, and counts in no loss and no score.")
        values = values[values != ignore]
    if not 2 <= len(values) <= MOST_CLASSES:
        raise UsageError(f"The labels have {len(values):,} distinct values, and need from 2 to {MOST_CLASSES:,}.")
    if ignore is not None and 0 <= ignore < len(values):  # Numbered from 0, a class would take its place.
        values = np.insert(values, ignore, ignore)
    order = np.argsort(values)
    codes = order[np.searchsorted(values[order], y).clip(max=len(values) - 1)].astype(np.int32)
    if ignore is not None:
        codes[y == ignore] = ignore
    return Labels(codes, tuple(str(int(value)) for value in values), ignore)


def _declared_values(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    if not all(name.removeprefix("-").isdecimal() for name in names):
        raise UsageError(f"The labels are whole numbers, so list those in categories; got {names!r:.60}.")
    declared = np.array(list(map(int, names)))
    if len(strays := np.setdiff1d(values, declared)):
        raise UsageError(f"The label {strays[0]:g} is no known class. List it in categories, or name it as ignore.")
    return declared


def _void(values: np.ndarray) -> int | None:
    """The usual mark of no label, beside classes that are numbered from 0. A mask of 0, 128 and 255 has three."""
    others = values[~np.isin(values, _USUALLY_IGNORED)]
    if len(others) < 2 or others[0] < 0:
        return None
    is_grey = others[-1] >= min(max(2 * len(others), _DARKEST_GREY), 254)
    marks = [mark for mark in _USUALLY_IGNORED if mark in values and not (mark == 255 and is_grey)]
    if len(marks) > 1:
        raise UsageError(f"The labels have both {marks[0]} and {marks[1]}, which usually mark none. Use one of them.")
    return next(iter(marks), None)


def _follows(x: np.ndarray | None, y: np.ndarray) -> bool:
    """Whether each target is the next input, or padding."""
    if x is None or x.dtype.kind not in "iu" or x.shape != y.shape or y.ndim != 2 or y.max() < 2:
        return False
    is_token = y[:, :-1] > 0
    return bool(is_token.any() and np.all((y[:, :-1] == x[:, 1:])[is_token]))


def _next_tokens(
    x: np.ndarray | None, y: np.ndarray, ignore: int | None, vocabulary: int | None, notes: list[str], is_fixed: bool
) -> Labels:
    """If the task `is_fixed` by the user, as differential privacy needs, the rows cannot decide its padding."""
    if x is None or x.dtype.kind not in "iu" or x.shape != y.shape or y.ndim != 2:
        raise UsageError(f"Next tokens need ids of shape (examples, length) as inputs and targets; got {y.shape}.")
    _require_shifted(x, y, ignore)
    vocabulary = vocabulary or 1 + int(max(x.max(), y.max()))
    if ignore is None and (ignore := _padding(y)) is not None and is_fixed:
        raise UsageError(f"The targets seem to be padded with {ignore}. Set ignore={ignore}, or if not, ignore=-1.")
    require_ids("The targets", y[y != ignore], vocabulary)
    if not is_fixed:
        padded = "" if ignore is None else f", padded with {ignore}"
        notes.append(f'The targets are read as next tokens{padded}. Set kind="regression" for amounts.')
    return Labels(y.astype(np.int32), tuple(map(str, range(vocabulary))), ignore, is_next_token=True)


def _require_shifted(x: np.ndarray, y: np.ndarray, ignore: int | None) -> None:
    is_token = (y != ignore) & (y >= 0)
    if x.shape == y.shape and np.array_equal(x[is_token], y[is_token]):
        raise UsageError("The targets are the inputs. Give each input's next token: x = ids[:, :-1], y = ids[:, 1:].")


def _padding(y: np.ndarray) -> int | None:
    """A negative target, or a 0 that only ever closes sequences or only opens them."""
    if y.min() < 0:
        return int(y.min())
    is_zero = y == 0
    closes = is_zero[:, :-1].any() and np.all(is_zero[:, :-1] <= is_zero[:, 1:])  # A lone last 0 may be a full stop.
    opens = is_zero.any() and np.all(is_zero[:, :-1] >= is_zero[:, 1:])
    return 0 if closes or opens else None


def require_ids(what: str, ids: np.ndarray, vocabulary: int) -> None:
    """An id past the end of an embedding would not fail on the device."""
    if vocabulary > MOST_TOKENS:
        raise UsageError(f"A vocabulary may have {MOST_TOKENS:,} tokens; got {vocabulary:,}. Number the ids from 0.")
    if (wrong := ids[(ids < 0) | (ids >= vocabulary) | (ids % 1 != 0)]).size:
        raise UsageError(
            f"{what} must be token ids from 0 to {vocabulary - 1}; one is {wrong[0]}. Set vocabulary, or for a "
            "target that is not to count, ignore."
        )
