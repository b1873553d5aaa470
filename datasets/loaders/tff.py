"""The sets of TensorFlow Federated: which of their splits and fields make a task."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.loaders import language
from fedjax_lib.datasets.readers.arrays import Part, read_parts
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.tff_files import TOO_MANY, Fields, Split, bytes_of, splits_of
from fedjax_lib.datasets.records import require_size
from fedjax_lib.datasets.source import Source, find_name
from fedjax_lib.errors import UsageError, unknown

_SUFFIXES = (".h5", ".hdf5", ".sqlite", ".sqlite3", ".db")
_USE = re.compile(
    r"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<validation>held[_ -]?out|val(?:id(?:ation)?)?|eval|dev))"
    r"(?i:_?set)?(?![a-z])"
)
_USUAL_SUBSETS = ("all", "split_by_clients")
_INPUTS = ("pixels", "image", "snippets", "tokens", "x")
_LABELS = ("label", "y", "smiling")
_CHARACTERS_A_SEQUENCE = 80

Uses = dict[str, list[Split]]
"""By "train", "test" or "validation"."""


def read_tff(
    path: Path,
    test: Path | None,
    public: Path | None,
    roles: Roles,
    subset: str | None = None,
    most_clients: int | None = None,
) -> Source:
    roles.allow_only("TensorFlow Federated's files", "label", "features", "kind", "shape")
    train, held_out, notes = _choose_splits(path, test, subset)
    known = [] if public is None else _all_of(_subset(public, _files(public), subset)[0])
    if both := {split.path.resolve() for split in known} & {split.path.resolve() for split in (*train, *held_out)}:
        raise UsageError(f"public has {min(both)}, which is among the clients' data. Give data that anyone may see.")
    sizes = {split: {name: n for name, n in split.sizes().items() if n} for split in (*train, *held_out, *known)}
    if not sizes[train[0]]:
        raise UsageError(f"{train[0]} has no examples.")
    example = train[0].first(min(sizes[train[0]]))
    inputs, label = _choose_fields(train[0], example, roles)
    fields = [inputs] if label is None else [inputs, label]
    if most_clients is not None:
        sizes |= _of_first_clients(sizes, train, held_out, most_clients)
    count = sum(sum(own.values()) for own in sizes.values())
    require_size(
        f"{path}, with {count:,} examples,", count * bytes_of({name: example[name] for name in fields}), TOO_MANY
    )

    def parts(splits: Sequence[Split]) -> list[Part]:
        return [
            _part(f"{split}, client {client!r}", client, own, inputs, label)
            for split in splits
            for client, own in split.read(fields, sorted(sizes[split])).items()
        ]

    if label is None:
        roles.allow_only("texts without a label", "features")
        make = language.next_character_source if inputs == "snippets" else language.next_word_source
        return dataclasses.replace(make(parts(train), parts(held_out), parts(known), roles), notes=tuple(notes))
    testing = parts(held_out)
    if "coarse_label" in example:  # CIFAR-100's test clients are others, numbered from 0 again.
        testing = [part._replace(clients=None) for part in testing]
    if (
        roles.kind == "auto"
        and not roles.declared
        and inputs in ("pixels", "image")
        and example[label].dtype.kind != "f"
    ):
        roles = dataclasses.replace(roles, kind="classification")
    records = read_parts(parts(train), testing, roles, public=parts(known))
    return encode(dataclasses.replace(records, notes=[*notes, *records.notes]))


def _choose_splits(path: Path, test: Path | None, subset: str | None) -> tuple[list[Split], list[Split], list[str]]:
    """Those to train on, those to test on, and notes."""
    given = [] if test is None else _files(test)
    apart = {file.resolve() for file in given} if test is not None and test.resolve() != path.resolve() else set()
    own = [file for file in _files(path) if file.resolve() not in apart]
    uses, notes = _subset(path, own if test else [*own, *_siblings(path)], subset)
    if not uses["train"] or (path.is_file() and all(split.path != path for split in uses["train"])):
        raise UsageError(f"{path} holds no training split, by its names. Give the training file, or their folder.")
    held_out = uses["test"] or uses["validation"]
    if test is not None:
        others = _subset(test, given, subset)[0]
        held_out = others["test"] or others["validation"] or (others["train"] if apart else [])
        if not held_out:
            raise UsageError(f"test is {test}, which holds only the training split. Give another file.")
    notes += [f"{split} is the test set." for split in held_out[:1] if test is None]
    notes += [f"{split} is not used." for split in _all_of(uses) if split not in (*uses["train"], *held_out)]
    return uses["train"], held_out, notes


def _files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    files = (file for file in root.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
    if not (visible := sorted(file for file in files if not file.name.startswith("."))):
        raise UsageError(f"{root} holds no .h5 or .sqlite files. Unpack any archive first.")
    return visible


def _siblings(path: Path) -> list[Path]:
    """The files of the other splits that are published beside a training file."""
    subset, use = _parse(path.stem)
    if path.is_dir() or use != "train":
        return []
    others = (file for file in path.parent.iterdir() if file.suffix == path.suffix and file.is_file())
    return sorted(file for file in others if _parse(file.stem) in ((subset, "test"), (subset, "validation")))


def _subset(root: Path, files: Sequence[Path], wanted: str | None) -> tuple[Uses, list[str]]:
    """One of the sets that the files hold, and notes."""
    sets = collections.defaultdict[str, Uses](lambda: collections.defaultdict(list))
    for file in files:
        stem, file_use = _parse(file.relative_to(root if root.is_dir() else root.parent).with_suffix("").as_posix())
        for split in splits_of(file):
            name, use = _parse("" if split.name == "N/A" else split.name)
            sets[f"{stem}/{name}".strip("/")][use or file_use or "train"].append(split)
    if not sets:
        raise UsageError(f"{root} has no examples to train on.")
    if wanted is None and len(sets) == 1:
        return next(iter(sets.values())), []
    names = [name for name in sets if {name, name.rpartition("/")[2]} & set([wanted] if wanted else _USUAL_SUBSETS)]
    if wanted and not names:
        raise unknown("subset", wanted, sets)
    if len(names) != 1 or (wanted is None and len({name.rpartition("/")[0] for name in sets}) > 1):
        raise UsageError(
            f"{root} holds several sets: {', '.join(list(sets)[:9])}. Choose one with data.name=tff and data.subset."
        )
    return sets[names[0]], [f"Of the subsets {', '.join(sets)}, {names[0]} is read."] * (wanted is None)


def _parse(name: str) -> tuple[str, str | None]:
    """A name without its words for splits, and the use that the last of them names."""
    uses = [match.lastgroup for match in _USE.finditer(name)]
    return re.sub(r"[_ .-]*/[_ ./-]*", "/", _USE.sub("", name)).strip("_ ./-").lower(), uses[-1] if uses else None


def _all_of(uses: Uses) -> list[Split]:
    return [split for splits in uses.values() for split in splits]


def _choose_fields(split: Split, example: Fields, roles: Roles) -> tuple[str, str | None]:
    """The input and the label. Without a label, a text's next character or word is predicted."""

    def find(names: Sequence[str]) -> str | None:
        return next(filter(None, (find_name(name, example) for name in names)), None)

    if len(roles.features) > 1:
        raise UsageError(f"features must name one field of {split}; got {', '.join(roles.features)}.")
    for name in (*roles.features, *{roles.label} - {"label"}):
        if not find([name]):
            raise unknown("field", name, example)
    label = find(_LABELS if roles.label == "label" else [roles.label])
    others = [name for name in example if name != label]
    inputs = find(roles.features or _INPUTS) or (others[0] if len(others) == 1 else None)
    if inputs is None or inputs == label or (label is None and example[inputs].dtype.kind not in "OS"):
        raise UsageError(f"{split} has the fields {', '.join(sorted(example))}. Name one as features and one as label.")
    if label == "tags":
        raise UsageError(f"'tags' of {split} holds several labels an example, which are not read from these files.")
    return inputs, label


def _of_first_clients(
    sizes: Mapping[Split, dict[str, int]], train: Sequence[Split], test: Sequence[Split], count: int
) -> dict[Split, dict[str, int]]:
    """The first clients by name. The test split keeps the same ones, or its own first if it has none of those."""

    def first(splits: Sequence[Split]) -> set[str]:
        return set(sorted({client for split in splits for client in sizes[split]})[:count])

    training = first(train)
    testing = training if any(not training.isdisjoint(sizes[split]) for split in test) else first(test)
    return {
        split: {client: size for client, size in sizes[split].items() if client in kept}
        for splits, kept in ((train, training), (test, testing))
        for split in splits
    }


def _part(name: str, client: str, fields: Fields, inputs: str, label: str | None) -> Part:
    x = _decoded(name, inputs, fields[inputs])
    if label is not None:
        is_grey = isinstance(x, np.ndarray) and x.ndim == 3 and inputs in ("pixels", "image")
        return Part(name, np.expand_dims(x, -1) if is_grey else x, _decoded(name, label, fields[label]), client)
    if not isinstance(x, list):
        raise UsageError(f"{name}: {inputs!r} holds numbers, and for other clients text.")
    if inputs != "snippets":
        return language.word_sequences(name, x, client)
    pieces = language.cut("".join(f"{snippet}\n" for snippet in x), _CHARACTERS_A_SEQUENCE)
    return Part(name, pieces, pieces, client)


def _decoded(name: str, field: str, values: np.ndarray) -> np.ndarray | list[str]:
    if values.dtype.kind not in "OS":
        return values
    try:
        return [text.decode() for text in values.reshape(len(values)).tolist()]
    except (AttributeError, ValueError):
        raise UsageError(f"{name}: {field!r} must hold numbers of one shape, or one UTF-8 text an example.") from None
