"""Which columns hold dates or times, in the forms that people and programs write."""

import re

import numpy as np

from fedjax_lib.datasets.records import Categories, Column
from fedjax_lib.datasets.spelling import MARKERS, words_of

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_MONTH = r"(0?[1-9]|1[0-2])"
_YEAR = r"(1[89]|2[01])\d\d"
_ANY_YEAR = rf"({_YEAR}|'?\d\d)"
_MONTH_NAME = (
    r"(jan|ene|gen|f[eé][bv]|m[aä]r|mrz|a[pbv]r|ma[yig]|mei|jun|jui|giu|jul|lug|aug|ago|ao[uû]|se[pt]|o[ckut]t|nov|d[eéi][cz])"
    r"(uary?|ruary?|ch|z|il|e|i|y|ust|t|tember|ober|ember|v|r|s|n|l|vier|rier|let|tembre|obre|embre|ero|rero|zo|o|io|sto"
    r"|tiembre|ubre|iembre)?\.?"
)
_ORDINAL = rf"{_DAY}(st|nd|rd|th|\.)?"
_DATES = (
    rf"{_YEAR}[-/.] ?{_MONTH}[-/.] ?{_DAY}\.?",
    rf"{_DAY}[-/]{_DAY}[-/]{_ANY_YEAR}",
    rf"{_DAY}\. ?{_DAY}\. ?{_YEAR}|\d\d[-/.](0[1-9]|1[0-2])[-/.]\d\d",
    rf"{_ORDINAL}([-/ ]| of | de )?{_MONTH_NAME}((,? |[-/]| de )?{_ANY_YEAR})?",
    rf"{_MONTH_NAME}[-/ ]{_ORDINAL}((,? |[-/,]){_ANY_YEAR})?",
    rf"{_MONTH_NAME}[-/ ]?{_ANY_YEAR}|{_YEAR}[-/ ]{_MONTH_NAME}([-/ ]{_DAY})?",
    rf"{_YEAR}[-/]{_MONTH}|{_MONTH}[-/]{_YEAR}|{_YEAR}[- ]?(q[1-4]|w\d\d)|q[1-4][-/ ]{_YEAR}",
    rf"{_YEAR}[年년] ?{_MONTH}[月월]( ?{_DAY}[日일])?",
    rf"{_YEAR}[01]\d[0-3]\d(?=[t _]\d)",
)
_TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)?"
_ZONE = rf"( ?(z|[a-z]{{3,4}})?([-+]\d\d(:?\d\d)?)?)( {_YEAR})?"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_DATE = re.compile(
    rf"({_WEEKDAY})?({'|'.join(_DATES)})((,? +|[t_:]| at )({_TIME}|\d{{6}}){_ZONE})?|{_TIME}", re.IGNORECASE
)
_DATE_WORDS = {"date", "datetime", "timestamp", "datum", "fecha", "dob", "birthday", "birthdate", "dt", "ts", "epoch"}
_EVENTS = "day time at on when admitted admission discharged discharge born created updated seen visit"
_EVENT_WORDS = frozenset(_EVENTS.split())
_SAMPLED = 200


def is_date(text: str) -> bool:
    return len(text) < 64 and _DATE.fullmatch(text) is not None


def holds_dates(name: str, column: Column) -> bool:
    """Whether most values are dates or times: as text, as 20240131, or as the days or seconds that programs count."""
    if isinstance(column, Categories):
        codes = column.codes[:: max(1, len(column) // _SAMPLED)]
        counts = dict(zip(*(each.tolist() for each in np.unique(codes, return_counts=True)), strict=True))
        texts = {column.names[code]: count for code, count in counts.items()}
        texts = {text: count for text, count in texts.items() if text.lower() not in MARKERS}
        # Where the sampled rows are all empty, the few values decide.
        texts = texts or dict.fromkeys(column.names[1:_SAMPLED], 1)
        return 2 * sum(count for text, count in texts.items() if is_date(text)) > sum(texts.values())
    low = np.fmin.reduce(column)
    high = np.fmax.reduce(column)
    if not high > 10_000:
        return False
    values = column[~np.isnan(column)]
    words = set(words_of(name))
    is_named = bool(words & _DATE_WORDS) and "to" not in words  # Sales to date are no date.
    if _are_digits_of_dates(values) and (is_named or len(np.unique(values)) > 4):
        return True
    # A spreadsheet counts days from 1900, and other programs seconds, or parts of them, from 1970.
    if (is_named and 5_000 < low <= high < 60_000) or (words & _EVENT_WORDS and 32_000 < low <= high < 55_000):
        return True
    are_seconds = any(3e8 * unit < low <= high < 2.6e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    return are_seconds and bool(is_named or words & _EVENT_WORDS)


def _are_digits_of_dates(values: np.ndarray) -> bool:
    """As in 20240131, perhaps with the time of day after them."""
    if np.any(values % 1):
        return False
    days = values // 10**6 if values.min() > 10**13 else values
    month = days // 100 % 100
    day = days % 100
    return bool(np.all((days > 19e6) & (days < 21e6) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)))
