"""Which columns are ids, and which hold codes. Values decide, and a name settles what they leave open."""

import re
from typing import NamedTuple

import numpy as np

from fedjax_lib.datasets.records import Categories, Column
from fedjax_lib.datasets.spelling import bare_name, synonyms_among, words_of

FEW = 20
"""Fewer rows than this show no pattern, and up to this many values are categories."""
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "mrn", "ssn", "pid", "identifier", "rowid", "rownum", "idx"}
_ID_NAMES = {"index", "index level", "unnamed", "row", "patient", "subject", "participant", "serial"}
_NUMBERING_WORDS = {"no", "nr", "nbr", "num", "number", "key"}
_CODE_WORDS = {"code", "codes", "icd", "diag", "diagnosis", "dx", "zip", "postcode", "ticket", "sku", "cpt", "drg"}
_AMOUNTS = """age amount balance bytes cost count distance dose duration height income length population price quantity
    revenue salary sales size value volume wage weight"""
_AMOUNT_WORDS = frozenset(_AMOUNTS.split())
_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])([A-Za-z\d][A-Za-z\d./_-]*|[A-Z][A-Z\d./ _-]*)|\d+([-_/]\d+)+")
_MISTYPED_NUMBER = re.compile(r"[\d.,]*[OoIl][\d.,]*")
_MOST_LEVELS = 30


class Order(NamedTuple):
    """What the order of a table's rows can give away.

    Attributes:
        groups: For each row, its client and file. Numbering may start again in each.
        rows: The rows group by group, and within each as their file has them.
        is_by_label: Whether they are sorted by their label.
    """

    groups: np.ndarray
    rows: np.ndarray
    is_by_label: bool

    @classmethod
    def of(cls, groups: np.ndarray, target: Column | None, rows: np.ndarray | None = None) -> "Order":
        rows = np.argsort(groups, kind="stable") if rows is None else rows
        if target is None:
            return cls(groups, rows, False)
        values = target.codes if isinstance(target, Categories) else target > np.median(target)
        changes = np.count_nonzero(np.diff(values[rows])[np.diff(groups[rows]) == 0])
        by_chance = (len(values) - _count(groups)) * (1 - np.sum((np.bincount(values) / len(values)) ** 2))
        if_sorted = 2 * int(values.max()) * _count(groups) + 0.03 * len(values)
        return cls(groups, rows, bool(changes <= min(by_chance / 3, if_sorted)))


def is_named_as_an_id(name: str) -> bool:
    """As are visit_id, VisitId and MRN, but not an air quality index."""
    words = [word for word in words_of(name) if not word.isdecimal()]
    return name == "#" or " ".join(words) in _ID_NAMES or not _ID_WORDS.isdisjoint(words[:1] + words[-1:])


def names_are_ids(name: str, column: Categories, order: Order) -> bool:
    """Whether few of the names recur, in the table or within a client. Free text is like that too."""
    count = len(column.names)
    filled = int(np.count_nonzero(column.codes)) if column.names[0] == "" else len(column)
    if is_named_as_an_id(name):
        return count > FEW or 2 * count > filled
    if count <= FEW:
        return False
    if 2 * count > filled:
        return True
    # V001 to V100 at each hospital. A word, such as a country in each year's file, is no number.
    is_numbered = all(each[-1:].isdigit() for each in column.names[1:FEW])
    return is_numbered and _distinct_in_groups(column.codes, order.groups) and len(column) > FEW * _count(order.groups)


def numbers_are_ids(name: str, column: np.ndarray, order: Order) -> bool:
    """Whether they were handed out, and not measured: measurements repeat by chance, and follow no order."""
    if column[0] % 1 > 0 or np.any(column % 1 > 0):
        return False
    known = order.rows[~np.isnan(column[order.rows])]
    values = column[known]
    distinct = _distinct(values)
    words = words_of(name)
    is_numbering = len(distinct) > 2 and bool(words) and words[-1] in _NUMBERING_WORDS
    if is_numbering and len(distinct) == len(values):
        return True
    if distinct[0] >= 1e15:  # Too many digits for a float, so neighbours look equal.
        return True
    if len(distinct) < FEW // 2 or len(values) < FEW:
        return False
    groups = order.groups[known]
    is_amount = not _AMOUNT_WORDS.isdisjoint(words)
    if is_amount and not order.is_by_label:
        return False
    # Hours and years also count up within a client. It takes more to show that such a count is one of rows.
    is_long_count = distinct[0] in (0, 1) and len(values) >= 2 * FEW * _count(groups)
    may_restart = is_numbering or order.is_by_label or is_long_count or (distinct[0] > 1 and _is_first_id(distinct[0]))
    are_distinct = len(distinct) >= 0.9 * len(values)
    if (are_distinct and _never_meet(values, np.zeros_like(groups))) or (may_restart and _never_meet(values, groups)):
        return True
    steps = np.diff(values)[np.diff(groups) == 0]
    if len(steps) < FEW - 1:
        steps = np.diff(values)
    is_in_order = max(np.mean(steps > 0), np.mean(steps < 0)) >= 0.95 and (are_distinct or may_restart)
    # A table may be sorted by a measurement too, whose values thin out towards its ends.
    if is_in_order and ((order.is_by_label and not is_amount) or (len(distinct) >= 5 * FEW and _is_even(distinct))):
        return True
    if order.is_by_label and len(distinct) > FEW and _is_first_id(distinct[0]) and np.isin(steps, (0, 1)).all():
        return not is_amount  # It counts runs of rows, as a patient's number does over visits.
    return not is_amount and are_distinct and _are_drawn(distinct)


def are_codes(name: str, column: Categories, filled: np.ndarray, odd: np.ndarray) -> bool:
    """Whether the `odd` cells among a column's numbers are values in their own right, such as V57, and not slips."""
    if is_named_as_an_id(name) or not _CODE_WORDS.isdisjoint(words_of(name)):
        return True
    names = [column.names[code] for code in np.unique(column.codes[filled])]
    if synonyms_among(names):
        return True
    share = odd.sum() / filled.sum()
    levels = len(set(map(bare_name, names))) if len(names) <= 2 * _MOST_LEVELS else len(names)
    fewest = 4 if {"0", "1"} <= set(names) else 3  # A word beside 0 and 1 is more likely a slip.
    if fewest <= levels <= min(_MOST_LEVELS, filled.sum() / 3) and odd.sum() > 2 and share >= 0.02:
        return True
    others = [column.names[code] for code in column.codes[odd][:1000]]
    codes = [each for each in others if _CODE.fullmatch(each) and not _MISTYPED_NUMBER.fullmatch(each)]
    begin_with_letters = all(each[0].isalpha() for each in codes)
    return len(codes) > 1 and 2 * len(codes) > len(others) and (begin_with_letters or share >= 0.05)


def _never_meet(values: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the values of each group lie so close that independent draws would repeat far more often."""
    rows = np.lexsort((values, groups))
    gaps = np.diff(values[rows])[np.diff(groups[rows]) == 0]
    repeats = np.count_nonzero(gaps == 0)
    if len(gaps) < FEW - 1 or 10 * repeats > len(gaps):
        return False
    # Draws repeat half as often as they are neighbours, and once in twice their mean gap.
    neighbours = np.count_nonzero(gaps == gaps[gaps > 0].min())
    if neighbours >= FEW - 1 + 12 * repeats:
        return True
    return bool(not repeats and (neighbours >= 0.6 * len(gaps) or len(gaps) / (2 * gaps.mean()) >= 6))


def _is_first_id(value: float) -> bool:
    """Whether a numbering may start there. An age or a year does not."""
    return value in (0, 1, 1000, 1001) or value > 3000


def _are_drawn(distinct: np.ndarray) -> bool:
    """Whether they have one length of six digits or more, and fill that length or some narrow blocks evenly."""
    if distinct[0] < 1e5 or distinct[-1] >= 10 * distinct[0] or np.mean(distinct % 10 == 0) > 0.5:
        return False
    gaps = np.diff(distinct)
    without_jumps = np.append(0, np.cumsum(np.minimum(gaps, 20 * np.median(gaps))))
    spread = without_jumps[-1] / distinct[0]
    return (spread < 0.3 or spread > 5 or len(distinct) >= 20 * FEW) and _is_even(without_jumps)


def _is_even(distinct: np.ndarray) -> bool:
    """Whether sorted values are spread evenly, by the test of Kolmogorov and Smirnov."""
    shares = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
    return bool(np.abs(shares - np.linspace(0, 1, len(distinct))).max() < 2 / len(distinct) ** 0.5)


def _distinct_in_groups(codes: np.ndarray, groups: np.ndarray) -> bool:
    return _count(groups.astype(np.int64) * (int(codes.max()) + 1) + codes) >= 0.95 * len(codes)


def _count(values: np.ndarray) -> int:
    return len(_distinct(values))


def _distinct(values: np.ndarray) -> np.ndarray:
    """NumPy's own hashes whole numbers, which is slower for many."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])]
