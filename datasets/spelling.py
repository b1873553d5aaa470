"""When two spellings are one name, and when a name only marks that there is none."""

import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from functools import lru_cache

import numpy as np

from fedjax_lib.datasets.records import Categories
from fedjax_lib.datasets.source import plain_name

Spelling = Callable[[str], str]
"""From a name to what all its spellings share."""

MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "#na", "nan", "nat", "null", "(null)", "<na>", "\\n", "?", "??", "???", "."}
    | {"-", "--", "---", "\u2013", "\u2014", "#value!", "#ref!", "#name?", "#num!", "#null!", "#div/0!"}
)
"""What people and programs write in place of a missing value, in lower case."""
WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+|\d+")
ANSWERS = dict.fromkeys(["yes", "y", "true", "t", "1", "positive", "pos", "present"], True)
ANSWERS |= dict.fromkeys(["no", "n", "false", "f", "0", "negative", "neg", "absent"], False)

_SYNONYMS = (
    {"yes": "yes", "y": "yes", "true": "yes", "1": "yes", "no": "no", "n": "no", "false": "no", "0": "no"},
    {"true": "yes", "t": "yes", "false": "no", "f": "no"},
    {"male": "male", "m": "male", "female": "female", "f": "female"},
)
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_LETTER = r"[^\W\d_]"
_JOINT = r"[ _.'\u2019-]+"
# A joint between digits tells names apart, as in 1-2 and 12. So does a sign at the end, as in A-.
_JOINTS = re.compile(rf"(?<={_LETTER}){_JOINT}(?=[^\W_])|(?<=\d){_JOINT}(?={_LETTER})|(?<!\d) | (?!\d)")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,24})(\.\d{0,25}(e[-+]?\d\d?)?|e[-+]\d\d?)?", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d\d?")
_CODE = re.compile(r"[A-Z]{2}|0\d+")
_TENTH_PART = re.compile(r"(\d+)\.[1-9]0")  # After ward 1.9, ward 1.10 is not ward 1.1.
_GENOTYPE = re.compile(r"(?i)([a-z])/?\1")
_MOST_LETTERS_MISTYPED = 8
_MOST_SPELLINGS = 50


def unified(column: Categories, *, are_clients: bool = False) -> Categories:
    """`column` with each name in its commonest spelling. Markers of a missing value become the empty name."""
    if _case_matters(column.names):
        return column
    spelling = spelling_among(column.names, are_clients=are_clients)
    shared = dict(zip(column.names, map(spelling, column.names), strict=True))
    usual = {"": ""}
    for code in np.argsort(-np.bincount(column.codes, minlength=len(column.names)), kind="stable").tolist():
        name = column.names[code]
        usual.setdefault(shared[name], shared[name] if name.isdecimal() and shared[name].isdecimal() else _tidied(name))
    names = {usual[spelt] for spelt in shared.values()}
    # Yes comes after no, however the two are spelt.
    answers = {name: ANSWERS.get(bare_name(name)) for name in names - {""}} if len(names) < 4 else {}
    is_yes_or_no = len(answers) == 2 and set(answers.values()) == {False, True}
    order = sorted(names, key=lambda name: (name != "", answers.get(name))) if is_yes_or_no else None
    return column.grouped(lambda name: usual[shared[name]], order)


def spelled_as(column: Categories, names: Sequence[str], spelling: Spelling | None = None) -> Categories:
    """`column` with its values spelled as in `names`. No other value of the column has a say."""
    spelling = spelling or spelling_among(names)
    exact = set(names)
    alike = {"": ""} | {spelling(name): name for name in reversed(names)}
    return column.grouped(lambda name: name if name in exact else alike.get(spelling(name), name))


def among(column: Categories, names: Sequence[str]) -> Categories:
    """`column` with exactly these names. Any other value has the code -1."""
    column = spelled_as(column, names)
    places = {name: place for place, name in enumerate(names)}
    return Categories(np.array([places.get(name, -1) for name in column.names], np.int32)[column.codes], tuple(names))


def spelling_among(names: Collection[str], *, are_clients: bool = False) -> Spelling:
    """The spelling of a column with these names, which tell whether Y is yes and whether NA is a place."""
    proper = [name for name in names if name.lower() not in MARKERS]
    synonyms = synonyms_among(proper)
    markers = MARKERS | {"none"} if synonyms else MARKERS
    if any(name.startswith("+") for name in proper):
        markers -= {"-", "--", "---"}
    codes = [_CODE.fullmatch(name) for name in proper]
    na_is_a_code = not synonyms and (any(codes) if are_clients else len(codes) > 1 and all(codes))

    # 07 is 7 only where there is a 7, and never for a client.
    numbers = set() if are_clients else {bare_name(name) for name in proper if name[0].isdecimal()}

    def spelling(name: str) -> str:
        if name.lower() in markers and not (name == "NA" and na_is_a_code):
            return ""
        if are_clients and (part := _TENTH_PART.fullmatch(name)) and f"{part[1]}.9" in names:
            return name
        bare = bare_name(name)
        if bare.isdecimal() and (unpadded := bare.lstrip("0") or "0") in numbers:
            bare = unpadded
        return synonyms.get(bare, bare)

    return spelling


def synonyms_among(names: Collection[str]) -> dict[str, str]:
    """What each word means, if the names are all words for two opposites, such as Y, yes and no."""
    if len(names) > _MOST_SPELLINGS:
        return {}
    words = set(map(bare_name, names)) - {"none"}
    return next((each for each in _SYNONYMS if words <= each.keys() and len({each[word] for word in words}) == 2), {})


@lru_cache(2**16)
def bare_name(name: str) -> str:
    """A name without its letter case, spaces, quotes and full stop. A number is written in its shortest form."""
    if name.isascii() and name.isalnum():
        return name.lower()
    plain = plain_name(_INVISIBLE.sub("", name)).replace("\u2212", "-")
    plain = plain.strip(_QUOTES).rstrip(". ") or plain
    if _THOUSANDS.fullmatch(plain):
        plain = plain.replace(",", "")
    elif _DECIMAL_COMMA.fullmatch(plain):
        plain = plain.replace(",", ".")
    if _NUMBER.fullmatch(plain):
        digits = f"{Decimal(plain):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return _JOINTS.sub("", plain)


def words_of(name: str) -> list[str]:
    """The words of a name such as VisitID2 or visit_id, in lower case."""
    return [word.lower() for word in WORD.findall(name)]


def names_of_bytes(values: Sequence[bytes]) -> list[str]:
    """Their text, or hexadecimal digits for those that are no printable text."""
    texts = (value.decode(errors="surrogateescape") for value in values)
    return [text if text.isprintable() else f"0x{value.hex()}" for text, value in zip(texts, values, strict=True)]


def _tidied(name: str) -> str:
    if name.isalnum():
        return name
    if re.fullmatch(r"-?(0|[1-9]\d*)[.,]00?", name):
        return bare_name(name)
    return " ".join(_INVISIBLE.sub("", name).split())


def _case_matters(names: Collection[str]) -> bool:
    """It does in an alphabet that has both cases, and in genotypes such as AA, Aa and aa."""
    letters = {name for name in names if len(name) == 1}
    if sum(letter.isupper() and letter.lower() in letters for letter in letters) > _MOST_LETTERS_MISTYPED:
        return True
    proper = [name for name in names if name.lower() not in MARKERS]
    return all(map(_GENOTYPE.fullmatch, proper)) and any(name[0] != name[-1] for name in proper)
