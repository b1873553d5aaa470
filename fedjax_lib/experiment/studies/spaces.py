"""The settings that a search tries. This module must not import JAX."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.request import Tables, as_toml, flattened, parse_value

MOST_POINTS = 10_000
_SCALES = ("log", "linear", "whole")
_FORMS = "values such as 0.1,0.3 or a range such as log:0.001:1:10, linear:0:1:5 or whole:1:20"

Vary = Mapping[str, Any] | Sequence[str]
"""For each key, its values or a range; or texts KEY=VALUES."""


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, on a scale."""

    scale: str
    low: float
    high: float

    def at(self, share: float) -> int | float:
        """The number so far along, to four digits. A whole one is an int, which every numeric key takes."""
        if self.scale == "whole":
            return min(int(self.low + share * (self.high - self.low + 1)), int(self.high))
        is_log = self.scale == "log"
        value = self.low * (self.high / self.low) ** share if is_log else self.low + share * (self.high - self.low)
        value = min(max(float(f"{value:.4g}"), self.low), self.high)
        return int(value) if value.is_integer() and abs(value) < 2**31 else value


Axis = list[Any] | Range


def parse_axes(vary: Vary) -> dict[str, Axis]:
    if isinstance(vary, Mapping):
        pairs = list(flattened(vary).items())
    else:
        texts = [vary] if isinstance(vary, str) else vary
        pairs = [(key.strip(), values) for key, _, values in (str(text).partition("=") for text in texts)]
    keys = [key for key, _ in pairs]
    if "seed" in keys:
        raise UsageError("Seeds are repeats, not settings to choose among. Give their number, as in --seeds 5.")
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"{twice[0]} is varied twice. Give all its values at once.")
    return {key: _axis(key, values) for key, values in pairs}


def points(axes: Mapping[str, Axis], samples: int | None, seed: int) -> list[Tables]:
    """Every combination, or else so many at random. Those cover each axis evenly, as a Latin hypercube."""
    ranges = [key for key, axis in axes.items() if isinstance(axis, Range)]
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    if ranges and samples is None:
        raise UsageError(f"The range of {ranges[0]} needs a number of values, as in log:0.001:1:10, or --samples.")
    size = min(math.inf if ranges else math.prod(map(len, lists)), samples or math.inf)
    if size > MOST_POINTS:
        raise UsageError(f"That is {size:,} settings, and the most is {MOST_POINTS:,}. Draw fewer with --samples.")
    shape = list(map(len, lists))
    if not ranges and (total := math.prod(shape)) < 2**63:  # A larger grid has no index, and draws seldom meet in it.
        if size == total:
            return [dict(zip(axes, values, strict=True)) for values in itertools.product(*lists)]
        drawn = np.unravel_index(np.sort(np.random.default_rng(seed).choice(total, int(size), replace=False)), shape)
        return [{key: axis[i] for key, axis, i in zip(axes, lists, at, strict=True)} for at in zip(*drawn, strict=True)]

    def column(key: str, axis: Axis) -> list[Any]:
        rng = np.random.default_rng([seed, *key.encode()])  # So methods that share a key try the same values of it.
        shares = ((rng.permutation(int(size)) + rng.random(int(size))) / size).tolist()
        return [axis.at(share) if isinstance(axis, Range) else axis[int(share * len(axis))] for share in shares]

    return [dict(zip(axes, values, strict=True)) for values in zip(*map(column, axes, axes.values()), strict=True)]


def spread_around(axis: Axis, count: int, default: Any) -> list[Any]:
    """Up to so many values that cover an axis evenly together with `default`, which is tried in any case."""
    if isinstance(axis, list):
        others = [value for value in axis if value != default]
        count = min(count, len(others))
        return [others[int((index + 0.5) * len(others) / count)] for index in range(count)]
    is_inside = isinstance(default, int | float) and axis.low <= default <= axis.high
    parts = count + is_inside
    # The default stands for the part of the range that it lies in; on a border, for the lower one.
    taken = sum(axis.at(index / parts) < default for index in range(1, parts)) if is_inside else None
    values = (axis.at((index + 0.5) / parts) for index in range(parts) if index != taken)
    return [value for value in dict.fromkeys(values) if value != default]


def _axis(key: str, values: Any) -> Axis:
    if isinstance(values, range) and values[MOST_POINTS:]:
        raise UsageError(f"{key} has over {MOST_POINTS:,} values. Give a range such as whole:1:20, with --samples.")
    if isinstance(values, str):
        if values.partition(":")[0].strip() in _SCALES:
            return _range(key, values)
        parsed = parse_value(values.strip())
        values = (
            [parse_value(each.strip()) for each in parsed.split(",") if each] if isinstance(parsed, str) else parsed
        )
    values = as_toml(key, values)
    if not key or values == []:
        raise UsageError(f"Expected KEY=VALUES, with {_FORMS}; got none for {key!r}.")
    return values if isinstance(values, list) else [values]


def _range(key: str, text: str) -> Axis:
    scale, *parts = text.strip().split(":")
    try:
        low, high = map(float, parts[:2])
        count = [int(part) for part in parts[2:]]
    except ValueError:
        raise UsageError(f"{key} must have {_FORMS}; got {text!r}.") from None
    if (
        not -math.inf < low < high < math.inf
        or (scale == "log" and low <= 0)
        or (scale == "whole" and low % 1 + high % 1)
    ):
        wanted = {"log": "positive numbers", "linear": "numbers", "whole": "whole numbers"}[scale]
        raise UsageError(f"{key}={text}: the range must rise, between two {wanted}.")
    if count[1:] or not all(2 <= each <= MOST_POINTS for each in count):
        raise UsageError(
            f"{key}={text}: after its ends, a range takes one number of values, from 2 to {MOST_POINTS:,}."
        )
    span = Range(scale, low, high)
    return [span.at(index / (count[0] - 1)) for index in range(int(count[0]))] if count else span
