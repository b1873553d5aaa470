"""What is publicly known of a data set's values, from which an encoding is made that no client's rows can move."""

import dataclasses
import fnmatch
import math
import numbers
import re
from collections.abc import Collection, Mapping

import numpy as np

from fedjax_lib.datasets.records import MOST_CLASSES, Fit, Kind
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.errors import UsageError, unknown


@dataclasses.dataclass(frozen=True)
class Declared:
    """The encoding of each declared column, by its plain name. A name with `*` stands for all that it matches."""

    fits: Mapping[str, Fit] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, ranges: Mapping[str, object] | None, categories: Mapping[str, object] | None) -> "Declared":
        fits: dict[str, Fit] = {}
        for argument, given, read in (("ranges", ranges, _range), ("categories", categories, _categories)):
            if not isinstance(given, Mapping | None):
                raise UsageError(f"{argument} must be a dict with an entry a column; got {given!r:.60}.")
            for name, values in (given or {}).items():
                if plain_name(str(name)) in fits:
                    raise UsageError(
                        f"{argument} declares {name!r} a second time. Give it a range or categories, once."
                    )
                fits[plain_name(str(name))] = {"name": str(name), **read(f"{argument}.{name}", values)}
        return cls(fits)

    def __bool__(self) -> bool:
        return bool(self.fits)

    def find(self, name: str) -> Fit | None:
        """A column's own entry, or else the first pattern's that matches it."""
        plain = plain_name(name)
        patterns = (fit for pattern, fit in self.fits.items() if _matches(plain, pattern))
        fit = self.fits.get(plain) or next(patterns, None)
        return fit and {**fit, "name": name}

    def target(self, name: str, kind: Kind) -> Fit | None:
        """The label's own entry. No pattern counts, since a range in place of classes makes another task."""
        if (fit := self.fits.get(plain_name(name))) is None:
            return None
        if kind != "auto" and (kind == "regression") == ("categories" in fit):
            raise UsageError(f"kind is {kind!r}. Declare classes of {name!r} in categories, and amounts in ranges.")
        if len(fit.get("categories", "..")) < 2:
            raise UsageError(f"categories.{name} must list at least two classes; got {fit['categories']}.")
        return {**fit, "name": name}

    def require_among(self, names: Collection[str]) -> None:
        """Refuse an entry that no column has."""
        plain = set(map(plain_name, names))
        for key, fit in self.fits.items():
            if key not in plain and not any(_matches(name, key) for name in plain):
                argument = "categories" if "categories" in fit else "ranges"
                raise UsageError(f"{argument}.{fit['name']}: {unknown('column', fit['name'], names)}")


def _matches(name: str, pattern: str) -> bool:
    """Only the star is special, as names such as "dose [mg]" are common."""
    return "*" in pattern and fnmatch.fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def _range(argument: str, ends: object) -> Fit:
    """Values that are spread evenly over the range get mean 0 and deviation 1."""
    pair = list(ends) if np.iterable(ends) else []
    are_numbers = all(isinstance(end, numbers.Real) and not isinstance(end, bool) for end in pair)
    if len(pair) != 2 or not are_numbers or not -1e300 < pair[0] < pair[1] < 1e300:
        raise UsageError(f"{argument} must be two numbers, the lowest and then the highest; got {ends!r:.60}.")
    low, high = map(float, pair)
    middle = (low + high) / 2
    return {"fill": middle, "mean": middle, "deviation": (high - low) / math.sqrt(12), "range": [low, high]}


def _categories(argument: str, values: object) -> Fit:
    listed = values.split(",") if isinstance(values, str) else list(values) if np.iterable(values) else [values]
    if not 0 < len(listed) <= MOST_CLASSES:
        raise UsageError(f"{argument} must list from 1 to {MOST_CLASSES:,} values; got {len(listed):,}.")
    names = [str(value).lower() if isinstance(value, bool | np.bool_) else str(value).strip() for value in listed]
    if len(set(names)) < len(names) or {"...", str(...)} & set(names):
        raise UsageError(f"{argument} must list every value, once; got {values!r:.60}.")
    return {"categories": names}
