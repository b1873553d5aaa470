"""Rows that are there twice, so that a model would be scored on what it was trained on.

Rows of a few discrete values are often equal by chance. How often shows among the training rows themselves, and in
how common each of a row's values is.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from fedjax_lib.datasets.records import Categories, Column
from fedjax_lib.errors import UsageError

_FEWEST_ROWS = 10
_OFTEN = 3
_NEGLIGIBLE = 1e-6
_ODD = np.uint64(0x9E3779B97F4A7C15)


def fingerprints(columns: Iterable[Column]) -> np.ndarray:
    """For each row of a table, 64 bits that differ where the rows do."""
    prints = np.zeros(1, np.uint64)
    for column in columns:
        bits = column.codes.astype(np.uint64) if isinstance(column, Categories) else (column + 0.0).view(np.uint64)
        prints = (prints ^ bits) * _ODD
        prints ^= prints >> np.uint64(32)
    return prints


def fingerprints_of_arrays(x: np.ndarray) -> np.ndarray:
    """Likewise for the rows of an array, or for texts."""
    rows = (text.encode(errors="replace") for text in x) if x.dtype == object else np.ascontiguousarray(x)
    return np.frombuffer(b"".join(hashlib.sha1(row).digest()[:8] for row in rows), np.uint64)


def chances(columns: Iterable[Column], training_rows: int) -> np.ndarray:
    """For each training row, the chance that another has all its values, were the columns independent."""
    chance = np.ones(training_rows)
    for column in columns:
        values = (column.codes if isinstance(column, Categories) else column)[:training_rows]
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        chance *= (counts[places] - 1) / max(training_rows - 1, 1)
        if chance.max() * training_rows < _NEGLIGIBLE:
            break
    return chance


def without_test_rows(
    prints: np.ndarray, training_rows: int, name: str, notes: list[str], chances: np.ndarray | None = None
) -> np.ndarray:
    """The rows to keep: all but the training rows that are copies of test rows. Many such are a mistake to report."""
    train, test = np.split(prints, [training_rows])
    chances = np.zeros(training_rows) if chances is None else chances
    _, places, counts = np.unique(train, return_inverse=True, return_counts=True)
    # A row that is bound to recur, or that often does, is no evidence, however much of the test set it makes up.
    is_rare = (chances * training_rows < 1) & (counts[places] < _OFTEN)
    shared = np.count_nonzero(np.isin(test, train[is_rare]))
    by_chance = len(test) * max(np.mean(is_rare & (counts[places] > 1)), chances[is_rare].sum())
    by_chance = max(by_chance, np.count_nonzero(~np.isin(test, train[~is_rare])) * _repeated(train[is_rare]))
    if len(test) < _FEWEST_ROWS or shared <= 2 * by_chance + 3 * by_chance**0.5:
        return np.arange(len(prints))
    copies = is_rare & np.isin(train, test)
    if 2 * shared >= len(test) or 2 * copies.sum() >= len(train):
        raise UsageError(
            f"{shared:,} of the {len(test):,} test rows are also training rows, in {name} or beside it. "
            "Take them out of the training data, and keep no file that holds both."
        )
    notes.append(f"{copies.sum():,} training rows are left out, as they are also test rows.")
    return np.flatnonzero(np.append(~copies, np.ones(len(test), bool)))


def refuse_copied_sheets(
    prints: np.ndarray, chances: np.ndarray, sheets: np.ndarray, owners: np.ndarray, names: Sequence[str]
) -> None:
    """Refuse a training sheet that repeats its owner's rows, or that pools all the others' rows.

    A share of each client's rows is held out, and their copies would be trained on.
    """
    if len(names) < 2 or _repeated(prints ^ sheets.astype(np.uint64) * _ODD) > 0.1:
        return
    sizes = np.bincount(sheets)
    _, firsts, inverse = np.unique(prints ^ owners.astype(np.uint64) * _ODD, return_index=True, return_inverse=True)
    origins = sheets[firsts][inverse]
    copied = np.bincount(sheets, origins != sheets)
    fix = "Keep each row in one place, or choose a workbook's sheet with sheet=NAME."
    by_chance = np.bincount(sheets, -np.expm1(-chances * len(prints)))
    for sheet in np.flatnonzero((2 * copied > sizes) & (copied > 1.5 * by_chance) & (sizes >= _FEWEST_ROWS)).tolist():
        raise UsageError(f"{names[sheet]} repeats the rows of {names[int(origins[sheets == sheet].min())]}. {fix}")
    is_largest = sheets == sizes.argmax()
    others = prints[~is_largest]
    if len(names) > 2 and _repeated(others) <= 0.1 and np.isin(others, prints[is_largest]).mean() > 0.9:
        raise UsageError(f"{names[int(sizes.argmax())]} repeats the rows of the other sheets and files. {fix}")


def _repeated(prints: np.ndarray) -> float:
    """The share of rows that equal another."""
    counts = np.unique(prints, return_counts=True)[1]
    return float(counts[counts > 1].sum() / max(len(prints), 1))
