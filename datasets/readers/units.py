"""Amounts that are written with a unit, such as 72 kg, or with an accountant's minus."""

import re
from collections.abc import Collection
from typing import NamedTuple

from fedjax_lib.datasets.source import plain_name

SYMBOLS = "$€£¥%"
THOUSANDS_SPACES = " \xa0\u202f\u2009'\u2019"
SCALES = frozenset({"%", "‰", "k", "m", "bn"})
"""Beside one of these, a bare number may be on either scale."""

_GAP = "[ \xa0\u202f\u2009]*"
_MONEY = f"[{SYMBOLS}₹₩₽₺]|[A-Z]{{1,2}}\\$|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\\.?"
_LETTERS = "A-Za-zµμ°ºÅΩ℃℉"
_INCH = '"'
AMOUNT = (
    rf"^(\(?)([-+]?)({_MONEY})?{_GAP}([-+]?[.,]?\d(?:[\d.,{THOUSANDS_SPACES}]*\d)?\.?(?:[eE][-+]?\d+)?)(-?)({_GAP})"
    rf"((?:[{SYMBOLS}‰₹₩₽₺{_INCH}]|[{_LETTERS}/][{_LETTERS}/²³^·.%\d]*(?: [{_LETTERS}]{{1,3}})?)?)(\)?)$"
)
"""A pattern that Python and Arrow read alike."""
_AMOUNT = re.compile(AMOUNT, re.ASCII)
_ALIASES = {
    "kg": "kgs kilo kilos kilogram kilograms",
    "g": "gr gram grams",
    "lb": "lbs pound pounds",
    "μg": "ug mcg",
    "m": "meter meters metre metres",
    "in": f"inch inches {_INCH}",
    "ft": "foot feet",
    "mi": "mile miles",
    "l": "liter liters litre litres",
    "s": "sec secs second seconds",
    "min": "mins minute minutes",
    "h": "hr hrs hour hours",
    "d": "day days",
    "wk": "wks week weeks",
    "mo": "mos month months",
    "y": "yr yrs yo y/o year years",
    "°c": "oc degc celsius",
    "°f": "of degf fahrenheit",
    "%": "pct percent",
    "$": "usd us$",
    "€": "eur euro euros",
    "£": "gbp",
}
_USUAL = {alias: unit for unit, aliases in _ALIASES.items() for alias in (unit, *aliases.split())}
_OTHERS = """mg ng oz cm mm μm nm km m2 cm2 ft2 sqft sqm m3 ml dl cl μl fl pg cc ms μs ns bpm rpm mmhg kpa hpa pa bar
    psi hz khz mhz ghz kb mb gb tb kbps mbps kw kwh mw mwh wh mah ma mv kv hp bhp kcal cal kj iu mmol μmol umol nmol
    mol meq ppm ppb db mph kph kmpl k bn ° ‰ ¥ ₹ ₩ ₽ ₺ chf jpy cny inr cad aud rs"""
_KNOWN = frozenset({*_ALIASES, *_OTHERS.split()})


class Amount(NamedTuple):
    """A number's text, its unit in the usual spelling, and whether that is surely a unit and not part of a code."""

    number: str
    unit: str
    is_known: bool = True
    is_apart: bool = False


def read_amount(text: str) -> Amount | None:
    if (match := _AMOUNT.match(text)) is None:
        return None
    opening, sign, before, number, minus, gap, after, closing = match.groups("")
    if bool(opening) != bool(closing) or (before and after):
        return None
    written = before or after
    unit = usual_unit(written)
    # 3G and 12D are codes.
    is_code = len(written) == 1 and not gap and written.isupper() and written not in "KL"
    is_known = (
        bool(before) or not unit or ((unit in _KNOWN or unit.partition("/")[0] in (*_KNOWN, "u", "")) and not is_code)
    )
    return Amount(("-" if opening or minus else "") + sign + number, unit, is_known, bool(gap))


def usual_unit(written: str) -> str:
    plain = plain_name(written).replace(" ", "").rstrip(".")
    return _USUAL.get(plain, plain if plain in _KNOWN else plain.removesuffix("s"))


def units_among(amounts: Collection[Amount]) -> set[str]:
    """Which of a column's endings are units. One that is not known must be the only one, and be a word."""
    known = {amount.unit for amount in amounts if amount.is_known}
    others = {amount.unit for amount in amounts if not amount.is_known} - known
    if len(others) == 1 and known <= {""}:
        is_word = any(amount.is_apart for amount in amounts) or (len(min(others)) > 2 and len(amounts) > 10)
        return known | others if is_word else known
    return known if len(known - {""}) > len(others) else known & {""}


def is_named_in(unit: str, name: str) -> bool:
    """As kg is in "Weight (kg)" and in weight_kg."""
    return unit in map(usual_unit, re.split(r"[\s_()\[\],]+", name))
