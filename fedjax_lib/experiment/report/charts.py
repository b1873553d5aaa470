"""The kinds of chart, as plain data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    """Values are shown in multiples of `unit`. A figure is pasted without its title, so its axis names the `split`."""

    label: str
    unit: float = 1.0
    split: str | None = None
    may_be_logarithmic: bool = False


ROUNDS = Axis("round")


@dataclasses.dataclass(frozen=True, eq=False)
class Line:
    """A mean between its lowest and highest values. `style` picks the colour and the dashes."""

    label: str
    style: int
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    diverged: bool = False
    stepped: bool = False


@dataclasses.dataclass(frozen=True)
class Curves:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    legend: bool
    target: float = math.nan


class Trial(NamedTuple):
    value: object
    mean: float
    deviation: float
    diverged: bool
    best: bool


@dataclasses.dataclass(frozen=True)
class Trials:
    """The final score of every setting of a sweep, against one of its keys."""

    title: str
    key: str
    y: Axis
    trials: Sequence[Trial]
    higher_is_better: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    """How many training examples of each label (a column) each client (a row) has."""

    title: str
    counts: np.ndarray
    clients: Sequence[str]
    labels: Sequence[str]


Chart = Curves | Trials | Partition
