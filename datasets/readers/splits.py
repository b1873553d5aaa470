"""What the names of files, folders and sheets say of their use: training, validation or testing."""

import collections
import functools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from fedjax_lib.datasets.spelling import ANSWERS, WORD, bare_name, words_of
from fedjax_lib.errors import UsageError

Parts = tuple[str, ...]
"""The folders of a file and then its name; or the title of a sheet."""

_WORDS = {
    "train": "train training trn learn learning",
    "test": "test tests testing tst holdout heldout unseen",
    "validation": "val valid validate validation validating dev eval evaluation",
}
_USES = {word: use for use, words in _WORDS.items() for word in words.split()}
_SHORT = {"tr": "Train", "te": "Test", "va": "Validation", "val": "Validation"}
_FILLERS = ("data", "dataset", "set", "sets", "split", "samples", "images", "cohort", "rows", "file", "files")
_POOLED = {"global", "final", "central", "server", "pooled", "shared", "common", "external", "independent", "all"}
_SPLIT_WORD = re.compile(rf"({'|'.join(_USES)})({'|'.join(_FILLERS)})?")
_HELD_OUT = re.compile(r"(?i)(hold|held)[-_ ]out")
_GLUED = re.compile(r"(?i)(train(?:ing)?|test(?:ing)?)(\w+)|(\w+?)(train(?:ing)?|test(?:ing)?)")
_PLACE = re.compile(r"(Val|Dev)[ -](d[eiu']|[A-Z][a-z])")  # Val d'Aran is no validation set.
_COLUMN_WORDS = {"split", "set", "subset", "dataset", "partition", "usage", "fold", "train", "sample", "phase"}
_FLAG_WORDS = {"is", "flag"}
_LEADERBOARD = re.compile(r"(?i)^(public|private)")
_JOINTS = " _-.+()[]"


class Share(NamedTuple):
    """What a file is for: "train", "test", or None if it is not read. `parts` lack the words that told."""

    use: str | None
    parts: Parts


def use_of(name: str) -> str | None:
    """The use, if a name says nothing else: "Test set" does, and "east_test" does not."""
    marked = _Marked.of((name,))
    return next(iter(marked.uses)) if len(marked.uses) == 1 and not marked.key else None


def uses_of_rows(column: str, values: Sequence[str]) -> list[str] | None:
    """The use of the rows with each value, if a column such as "split" or "is_test" says nothing else."""
    words = words_of(column)
    flagged = use_of("_".join(word for word in words if word not in _FLAG_WORDS))
    answers = [ANSWERS.get(bare_name(value)) for value in values]
    uses: list[str | None] = []
    if flagged in ("train", "test") and None not in answers and not _FLAG_WORDS.isdisjoint(words):
        uses = ["train" if answer == (flagged == "train") else "test" for answer in answers]
    elif not _COLUMN_WORDS.isdisjoint(words):
        uses = [use_of(_LEADERBOARD.sub("", value)) for value in values]
    return list(filter(None, uses)) if None not in uses and "train" in uses and len(set(uses)) > 1 else None


def may_tell_uses(column: str) -> bool:
    return not (_COLUMN_WORDS | _FLAG_WORDS).isdisjoint(words_of(column))


def divide(paths: Sequence[Parts], names: Sequence[str], *, has_test: bool = False) -> list[Share]:
    """The share of each path. Validation data is the test set where there is no other, and is else not read.

    `names` are for messages. With `has_test`, the test set is elsewhere.
    """
    distinct = dict(zip(paths, names, strict=True))
    marked = dict(zip(distinct, map(_Marked.of, _unglued(_spelt_out(list(distinct)))), strict=True))
    # A word that all have, as in blood_test_east, tells nothing.
    shared = functools.reduce(operator.and_, (each.uses for each in marked.values()))
    uses = {parts: _one_use(each.uses - shared, distinct[parts]) for parts, each in marked.items()}
    if all(use in ("test", "validation") for use in uses.values()):
        raise UsageError(
            f"{names[0]} and the others are named as test or validation data, so none is left to train on."
        )
    training = {marked[parts].key for parts, use in uses.items() if use in (None, "train")}
    said = {marked[parts].key: parts for parts, use in uses.items() if use == "train"}
    unsaid = [parts for parts, use in uses.items() if use is None]
    has_train_folder = any(len(parts) > 1 and use_of(parts[0]) == "train" for parts in said.values())
    for parts in unsaid if not has_train_folder else ():
        if twin := said.get(marked[parts].key) or said.get(()):
            raise UsageError(
                f"{distinct[twin]} is named as training data, and {distinct[parts]} beside it as neither training nor "
                "test data. Move it away if it holds the same rows, or else rename one of them."
            )
    for parts, use in uses.items():
        is_clear = marked[parts].is_plain or marked[parts].key in training or not unsaid or "train" in shared
        if use in ("test", "validation") and not is_clear and not has_train_folder:
            if not any(map(_PLACE.match, parts)):
                raise UsageError(
                    f"{distinct[parts]} may be a client or {use} data, and no training file has the rest of its "
                    f"name. Give it as test=FILE, or rename it without the word for {use} data."
                )
            uses[parts] = None
    held_out = None if has_test else "test" if "test" in uses.values() else "validation"
    tests = {marked[parts].key for parts, use in uses.items() if use in ("test", "validation")}
    shares = {}
    for parts, use in uses.items():
        if use in (None, "train"):
            is_mark = not unsaid or "train" in shared or has_train_folder or marked[parts].key in tests
            is_read = use == "train" or not has_train_folder or parts not in unsaid
            shares[parts] = Share("train" if is_read else None, marked[parts].without("train") if is_mark else parts)
        else:
            shares[parts] = Share("test" if use == held_out else None, marked[parts].without(use))
    return [shares[parts] for parts in paths]


def key_of(parts: Parts) -> Parts:
    """What a client's training files and test files share of their names."""
    return _Marked.of(parts).key


def without_use(parts: Parts, use: str) -> Parts:
    return _Marked.of(parts).without(use)


class _Marked(NamedTuple):
    """A path, with how often it names each use, and its other words. It `is_plain` if a part names only a use."""

    parts: Parts
    uses: collections.Counter[str]
    key: Parts
    is_plain: bool

    @classmethod
    def of(cls, parts: Parts) -> "_Marked":
        parts = tuple(_HELD_OUT.sub("holdout", part) for part in parts)
        uses = collections.Counter[str]()
        key = []
        is_plain = False
        for part in parts:
            words = [word.lower() for word in WORD.findall(part)]
            own = [use for word in words if (use := _use(word))]
            others = [word for word in words if not _use(word) and word not in _FILLERS]
            uses.update(own)
            key += ["".join(others)] if others else []
            is_plain |= bool(own) and all(word.isdecimal() or word in _POOLED for word in others)
        return cls(parts, uses, tuple(key), is_plain)

    def without(self, use: str) -> Parts:
        kept = []
        for part in self.parts:
            if found := [word for word in WORD.finditer(part) if _use(word[0].lower()) == use]:
                before = part[: found[-1].start()]
                rest = (before + part[found[-1].end() :].lstrip(_JOINTS if before[-1:] in _JOINTS else "")).strip(
                    _JOINTS
                )
                kept += [rest] if key_of((rest,)) else []
            else:
                kept.append(part)
        return tuple(kept)


def _use(word: str) -> str | None:
    return _USES[match[1]] if (match := _SPLIT_WORD.fullmatch(word)) else None


def _one_use(uses: collections.Counter[str], name: str) -> str | None:
    if "train" in uses and "test" in uses:
        raise UsageError(f"{name} is named as both training and test data. Rename it, or move it away.")
    return next((use for use in _WORDS if use in uses), None)


def _spelt_out(paths: list[Parts]) -> list[Parts]:
    """Two letters may be any code, so tr and te tell a use only where both occur and every path has such a word."""
    marks = [{word.lower() for part in parts for word in WORD.findall(part)} & _SHORT.keys() for parts in paths]
    if not all(marks) or not {"tr", "te"} <= set().union(*marks):
        return paths

    def spelt(word: re.Match[str]) -> str:
        return _SHORT.get(word[0].lower(), word[0])

    return [tuple(WORD.sub(spelt, part) for part in parts) for parts in paths]


def _unglued(paths: list[Parts]) -> list[Parts]:
    """easttest becomes east_test if there is an east or an easttrain. Nothing makes la_test of latest."""

    def apart(part: str) -> tuple[str, str]:
        match = None if _use(part.lower()) else _GLUED.fullmatch(part)
        return (match[2] or match[3], match[1] or match[4]) if match and part.isalnum() else (part, "")

    users = collections.defaultdict(set)
    for part in {part for parts in paths for part in parts}:
        users[apart(part)[0].lower()].add(part)

    def unglued(part: str) -> str:
        rest, word = apart(part)
        return f"{rest}_{word}" if word and len(users[rest.lower()]) > 1 else part

    return [tuple(map(unglued, parts)) for parts in paths]
