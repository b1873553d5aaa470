"""From records to arrays. What is not declared is fitted on the rows that will be trained on."""

import collections
import dataclasses
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedjax_lib.datasets.records import Categories, Column, Fit, Records, require_size
from fedjax_lib.datasets.source import Examples, Pixels, Source
from fedjax_lib.errors import UsageError

MOST_CATEGORIES = 100
_MOST_WORDS = 10_000
_WORD = re.compile(r"\w+(?:'\w+)*|[!?]")
_USUAL_SCALE = 0.1, 5
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What was fitted, as plain values.

    Attributes:
        inputs: How "x" is made. Its "kind" is "columns", "words", "tokens", "characters", "pixels" or "array".
        target: The "classes" in the order of their labels, or the "mean" and "deviation" of numbers.
        fields: The names behind the values of each further field, such as "sensitive".
    """

    inputs: Fit
    target: Fit
    fields: dict[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}, indent=1, ensure_ascii=False) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Encoding":
        fitted = json.loads(text)
        if (version := fitted.pop("format")) > _FORMAT:
            raise UsageError(f"This encoding has format {version}; this version reads up to {_FORMAT}. Upgrade it.")
        return cls(**fitted)

    def transform(self, rows: Any, decimal: str | None = None) -> np.ndarray:
        """The inputs of new rows, made as the training rows' were.

        Args:
            rows: For a table, a file, a data frame, a dict of columns or a list of dicts; further
                columns are passed over. For text, a list of texts. Otherwise an array.
            decimal: The decimal mark, where a table's numbers leave it open. By default the one given for training.
        """
        fitted = self.inputs
        kind = self.inputs["kind"]
        if kind == "columns":
            from fedjax_lib.datasets.readers.new_rows import read_columns

            return _table(read_columns(rows, fitted, decimal), fitted["columns"])
        if kind == "pixels":
            from fedjax_lib.datasets.readers.image_inputs import new_images

            return new_images(rows, fitted)
        if kind == "array":
            return _scaled(np.asarray(rows), fitted) if "mean" in fitted else np.asarray(rows)
        texts = [rows] if isinstance(rows, str) else list(rows)
        if not all(isinstance(text, str) for text in texts):
            raise UsageError(f"rows must be a list of texts; got {rows!r:.60}.")
        if kind == "words":
            x = _word_ids(Words(texts, fitted["length"]).words, fitted["words"], fitted["length"])
            if x.max(initial=0) == 1:
                message = f"The model knows none of these words. Its vocabulary begins {fitted['words'][:5]}."
                warnings.warn(message, stacklevel=2)
            return x
        ids = {symbol: index for index, symbol in enumerate(fitted["symbols"])}
        if kind == "tokens":
            tokens = [[ids.get(word, fitted["unknown"]) for word in text.split()] for text in texts]
            return _padded(tokens, len(texts), max(map(len, tokens)))
        if strange := set().union(*texts) - ids.keys():
            raise UsageError(f"The training text had no {min(strange)!r}, so the model cannot read it. Leave it out.")
        return _padded(([ids[symbol] for symbol in text] for text in texts), len(texts), max(map(len, texts)))

    def columns(self) -> dict[str, range]:
        """For a table, the inputs that each of its columns became."""
        spans = {}
        start = 0
        for column in self.inputs.get("columns", ()):
            spans[column["name"]] = range(start, start := start + _width(column))
        return spans


class Inputs(NamedTuple):
    """Every row's inputs, and what was fitted to make them."""

    x: np.ndarray
    fitted: Fit
    notes: Sequence[str] = ()
    vocabulary: int | None = None
    preprocess: Pixels | None = None


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's inputs. Numbers are standardised, with the median where one is missing, and categories are one-hot.

    `fits` gives each column's encoding, where that is not to be fitted, and `units` those that its cells have.
    """

    columns: Mapping[str, Column]
    fits: Sequence[Fit] | None = None
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def fit(self, rows: np.ndarray, notes: list[str]) -> list[Fit]:
        fits = [_fit_column(name, column, rows, notes) for name, column in self.columns.items()]
        return [fit | {"unit": self.units[fit["name"]]} if fit["name"] in self.units else fit for fit in fits]

    def encode(self, rows: np.ndarray) -> Inputs:
        notes: list[str] = []
        fitted = self.fits or self.fit(rows, notes)
        return Inputs(_table(list(self.columns.values()), fitted), {"kind": "columns", "columns": fitted}, notes)


@dataclasses.dataclass(frozen=True)
class Words:
    """Texts as `length` ids of lower-case words: 0 is padding, and 1 a word that is not in the vocabulary.

    The vocabulary is that of the `public` texts, if there are any.
    """

    texts: Sequence[str]
    length: int
    public: Sequence[str] = ()

    @cached_property
    def words(self) -> list[list[str]]:
        return [_WORD.findall(text.lower()) for text in self.texts]

    def encode(self, rows: np.ndarray) -> Inputs:
        require_size(f"{len(self.texts):,} texts of {self.length} words", 4 * len(self.texts) * self.length, "")
        fitted_on = Words(self.public, self.length).words or [self.words[row] for row in rows.tolist()]
        counts = collections.Counter(word for words in fitted_on for word in words)
        # A word seen once counts as unknown, so that the model learns what to make of unknown words.
        known = sorted((word for word in counts if counts[word] > 1), key=lambda w: (-counts[w], w))[:_MOST_WORDS]
        x = _word_ids(self.words, known, self.length)
        cut = sum(len(words) > self.length for words in self.words)
        notes = [f"{cut:,} of {len(x):,} texts are cut to their first {self.length} words."] * (cut > 0)
        if self.public:  # A count of the clients' texts is private.
            notes = [f"Texts are cut to their first {self.length} words."]
        return Inputs(x, {"kind": "words", "length": self.length, "words": known}, notes, len(known) + 2)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Inputs that are numbers already. Images of bytes reach the model in [0, 1].

    With `scale`, flat inputs of a size far from 1 are standardised like a table's columns: by the `public` ones, if
    there are any. A declared `span` clips and scales inputs of any shape. All others are used as they are.
    """

    x: np.ndarray
    scale: bool = False
    public: np.ndarray | None = None
    span: Fit | None = None

    def encode(self, rows: np.ndarray) -> Inputs:
        if self.x.dtype == np.uint8 and self.x.ndim >= 3 and self.span is None:
            images = self.x[..., None] if self.x.ndim == 3 else self.x
            return Inputs(images, {"kind": "pixels", "shape": list(images.shape[1:])}, preprocess=Pixels())
        require_size(f"An array of shape {self.x.shape}", 4 * self.x.size, "Pass memory maps to datasets.from_flat.")
        with np.errstate(over="ignore"):
            x = self.x.astype(np.float32, copy=False)
        if x is not self.x and np.isinf(x).any():
            raise UsageError(f"An input is {np.abs(self.x).max():.3g}, too large for 32 bits. Scale the inputs down.")
        fitted = {"kind": "array", "shape": list(x.shape[1:])}
        if self.span is not None:
            fitted |= {name: self.span[name] for name in ("mean", "deviation", "range")}
            return Inputs(_scaled(x, fitted), fitted)
        if self.scale and is_out_of_scale(known := x[rows] if self.public is None else self.public):
            fitted |= _moments(known)
            return Inputs(_scaled(x, fitted), fitted, ["The inputs are far from unit size, so each is standardised."])
        return Inputs(x, fitted)


@dataclasses.dataclass(frozen=True)
class Characters:
    """The symbols of a text that is predicted character by character. Id 0 is padding."""

    symbols: str

    @classmethod
    def fit(cls, texts: Iterable[str]) -> "Characters":
        """Symbols are the classes too, so those of the test set count."""
        return cls("".join(sorted(set().union(*texts))))

    def encode(self, texts: Sequence[str], length: int) -> np.ndarray:
        require_size(f"{len(texts):,} texts of {length} characters", 4 * len(texts) * length, "")
        points = np.array(texts, f"U{length}").view(np.uint32).reshape(len(texts), length)
        return np.searchsorted([0, *map(ord, self.symbols)], points).astype(np.int32)

    def source(self, train: Examples, test: Examples | None, *clients: Any) -> Source:
        """`clients` are the training examples' clients, the test examples', and their names."""
        names = ("", *self.symbols)
        train_clients, test_clients, client_names = clients
        encoding = Encoding({"kind": "characters", "symbols": names}, {"classes": names})
        return Source(
            train, test, len(names), train_clients, test_clients, None, len(names), names, client_names, {}, encoding
        )


def encode(records: Records, rows: np.ndarray | None = None) -> Source:
    """The source of `records`, fitted on `rows`: by default all of its training rows."""
    count = records.training_rows
    target = records.target
    clients = records.clients
    if count == 0:
        raise UsageError("The data has no training examples.")
    rows = np.arange(count) if rows is None else rows
    inputs = records.inputs.encode(rows)
    if isinstance(target, Categories):
        y = target.codes
        classes = target.names
        about_target: Fit = {"classes": target.names}
    else:
        scale = records.scale or _moments(target[rows])
        classes = None
        about_target = {name: scale[name] for name in ("mean", "deviation")}
        y = ((target - np.array(about_target["mean"])) / about_target["deviation"]).astype(np.float32)
    about_inputs = inputs.fitted | records.reading
    examples = {"x": inputs.x, "y": y, **{name: field.codes for name, field in records.fields.items()}}
    return Source(
        train={name: column[:count] for name, column in examples.items()},
        test={name: column[count:] for name, column in examples.items()} if len(y) > count else None,
        classes=None if classes is None else len(classes),
        train_clients=None if clients is None else clients.codes[:count],
        test_clients=None if clients is None or len(clients) == count else clients.codes[count:],
        preprocess=inputs.preprocess,
        vocabulary=inputs.vocabulary,
        class_names=classes,
        client_names=None if clients is None else clients.names,
        attributes={name: getattr(column, "codes", column) for name, column in records.attributes.items()},
        encoding=Encoding(about_inputs, about_target, {name: field.names for name, field in records.fields.items()}),
        refit=None if records.is_declared else lambda rows: encode(records, rows),
        notes=(*records.notes, *inputs.notes),
        is_declared=records.is_declared,
        undeclared=records.undeclared,
    )


def _table(columns: Sequence[Column], fitted: Sequence[Fit]) -> np.ndarray:
    shape = len(columns[0]), sum(map(_width, fitted))
    require_size(f"A table of {shape[0]:,} rows and {shape[1]:,} inputs", 4 * math.prod(shape), "Name fewer features.")
    x = np.zeros(shape, np.float32)
    start = 0
    for column, fit in zip(columns, fitted, strict=True):
        if isinstance(column, Categories):
            places = {name: place for place, name in enumerate(fit["categories"])}
            hot = np.array([places.get(name, -1) for name in column.names])[column.codes]
            x[np.flatnonzero(hot >= 0), start + hot[hot >= 0]] = 1
        else:
            filled = np.where(np.isnan(column), fit["fill"], column)
            x[:, start] = (np.clip(filled, *fit.get("range", (-np.inf, np.inf))) - fit["mean"]) / fit["deviation"]
        start += _width(fit)
    return x


def is_out_of_scale(x: np.ndarray) -> bool:
    """Of flat inputs, by the largest column, which bounds the step size for all."""
    if x.ndim != 2 or x.dtype.kind not in "iuf":
        return False
    largest = np.sqrt(np.einsum("ij,ij->j", x, x, dtype=float, casting="unsafe").max() / len(x))
    return not _USUAL_SCALE[0] <= largest <= _USUAL_SCALE[1]


def _scaled(x: np.ndarray, fitted: Fit) -> np.ndarray:
    shape = tuple(fitted["shape"])
    if x.shape[-len(shape) :] != shape or x.dtype.kind not in "biuf":
        raise UsageError(f"rows must have {math.prod(shape)} numbers each; got {x.dtype} of shape {x.shape}.")
    x = x.clip(*fitted["range"]) if "range" in fitted else x
    return (x.astype(np.float32, copy=False) - np.float32(fitted["mean"])) / np.float32(fitted["deviation"])


def _word_ids(texts: Sequence[list[str]], known: Sequence[str], length: int) -> np.ndarray:
    ids = {word: index + 2 for index, word in enumerate(known)}
    return _padded(([ids.get(word, 1) for word in words] for words in texts), len(texts), length)


def fit_target(target: Column) -> Fit:
    return {"categories": list(target.names)} if isinstance(target, Categories) else _moments(target)


def _fit_column(name: str, column: Column, rows: np.ndarray, notes: list[str]) -> Fit:
    if isinstance(column, Categories):
        counts = np.bincount(column.codes[rows], minlength=len(column.names))
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_CATEGORIES, np.count_nonzero(counts))])
        if others := int(np.sum(~np.isin(column.codes, kept))):
            notes.append(
                f"Column {name!r}: in {others:,} of {len(column):,} rows the value is not among the {len(kept)} "
                "commonest of the training rows, and is encoded as zeros."
            )
        return {"name": name, "categories": [column.names[code] for code in kept]}
    known = column[rows][~np.isnan(column[rows])]
    fill = float(np.median(known)) if len(known) else 0.0
    if missing := int(np.isnan(column).sum()):
        notes.append(f"Column {name!r}: {missing:,} missing values are filled with the training median, {fill:g}.")
    return {"name": name, "fill": fill, **_moments(np.where(np.isnan(column[rows]), fill, column[rows]))}


def _moments(values: np.ndarray) -> Fit:
    constant = np.ptp(values, axis=0) == 0
    deviation = np.where(constant, 1, values.std(axis=0, dtype=float))
    return {"mean": values.mean(axis=0, dtype=float).tolist(), "deviation": deviation.tolist()}


def _width(fitted: Fit) -> int:
    return len(fitted["categories"]) if "categories" in fitted else 1


def _padded(sequences: Iterable[list[int]], count: int, length: int) -> np.ndarray:
    array = np.zeros((count, length), np.int32)
    for row, sequence in zip(array, sequences, strict=True):
        row[: len(sequence)] = sequence[:length]
    return array
