"""Checks on arguments. A traced value cannot be read, so it passes."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.errors import UsageError, unknown


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_exactly(value: Rate, number: float) -> bool:
    """Whether `value` is known to equal `number`, so that the work it scales can be left out."""
    return not is_traced(value) and not callable(value) and float(value) == number


def number(
    name: str,
    value: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> None:
    """Require a finite number within the given bounds."""
    if is_traced(value):
        return
    is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iufV"
    if is_number and at_least <= float(value) <= at_most and above < float(value) < below:
        return
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
    raise UsageError(f"{name} must be a finite number{wanted and ', ' + wanted}; got {value!r}.")


def count(name: str, value: object, *, at_least: int = 1) -> None:
    """Require a whole number. Counts decide shapes, so they cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise UsageError(f"{name} must be a whole number, at least {at_least}; got {value!r}.")


def rate(name: str, value: Rate) -> None:
    """Require a learning rate: a schedule, or a number that is not negative."""
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        raise UsageError(f"{name} must be a number or a schedule here. This method takes no learning rate by client.")
    if not callable(value):
        number(name, value, at_least=0)


def choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of several names."""
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)
