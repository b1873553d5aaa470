"""A sheet's columns as they are declared, or as a public table has them. Each cell is read by itself.

A count of cells is private too, so what is clipped or unknown is a warning, which no run folder keeps.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_lib.datasets.declared import among, spelled_as
from fedjax_lib.datasets.encoding import Columns, fit_column, fit_target
from fedjax_lib.datasets.readers.cells import as_categories, interpret, refuse
from fedjax_lib.datasets.readers.columns import complete, read_target, typed_columns, useful_inputs
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.records import Categories, Column, Fit
from fedjax_lib.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Known:
    """The clients' `sheet`, with what is known of it: the declarations of `roles`, and else the `public` table."""

    sheet: Sheet
    roles: Roles
    public: Sheet | None = None

    def inputs(self, features: Sequence[str], are_chosen: bool, categorical: set[str], notes: list[str]) -> Columns:
        """Those of the `features` that are known. If the user chose them, all must be."""
        declared = {name: fit for name in features if (fit := self.roles.declared.find(name))}
        others = [name for name in features if name not in declared and self._is_public(name)]
        known = declared | self._fitted_on_public(others, are_chosen, categorical, notes)
        if unknown := [name for name in features if name not in declared and name not in others]:
            if are_chosen:
                raise UsageError(f"features has {unknown[0]!r}, which is not declared. Add it to ranges or categories.")
            notes.append(f"These columns are left out, as they are not declared: {', '.join(unknown)}.")
        fits = [known[name] for name in features if name in known]
        numbers = self._numbers([fit["name"] for fit in fits if "categories" not in fit])
        columns = {
            fit["name"]: self._categories(fit) if "categories" in fit else _checked_range(numbers[fit["name"]], fit)
            for fit in fits
        }
        return Columns(columns, fits)

    def target(self, label: str) -> tuple[Column, Fit | None]:
        """The labels; or the amounts, and their scale."""
        fit = self.roles.declared.target(label, self.roles.kind)
        if fit is None and self._is_public(label):
            public = self._public_columns([label])
            column = typed_columns(public, [], [label], [], set(), self.roles.decimal, [])[label]
            fit = fit_target(read_target(public, label, column, self.roles.kind, []))
        if fit is None:
            raise UsageError(
                f"The label {label!r} is not declared. List its classes in categories, or its range in ranges."
            )
        if "categories" in fit:
            return self._listed(label, fit["categories"], "label"), None
        return complete(self.sheet, label, self._numbers([label])[label], "label"), fit

    def groups(self, sensitive: str) -> Categories:
        fit = self.roles.declared.find(sensitive) or {}
        if "categories" not in fit and self._is_public(sensitive):
            fit = self._fitted_on_public([sensitive], True, {sensitive}, [])[sensitive]
        if "categories" not in fit:
            raise UsageError(f"sensitive is {sensitive!r}, whose groups are not declared. List them in categories.")
        return self._listed(sensitive, fit["categories"], "sensitive attribute")

    def _is_public(self, name: str) -> bool:
        return self.public is not None and self.public.find(name) is not None

    def _public_columns(self, names: Sequence[str]) -> Sheet:
        assert self.public is not None
        return self.public.only(names)

    def _fitted_on_public(
        self, names: Sequence[str], are_chosen: bool, categorical: set[str], notes: list[str]
    ) -> dict[str, Fit]:
        if not names:
            return {}
        public = self._public_columns(names)
        chosen = names if are_chosen else []
        remarks = list[str]()
        columns = typed_columns(public, names, [], chosen, categorical, self.roles.decimal, remarks)
        inputs = useful_inputs(names, columns, chosen, categorical, remarks)
        notes += [f"In the public table: {remark}" for remark in remarks]
        return {name: fit_column(name, column, np.arange(len(public)), []) for name, column in inputs.items()}

    def _numbers(self, names: Sequence[str]) -> dict[str, Any]:
        return interpret(self.sheet, names, self.roles.decimal, [], numbers=True, cell_by_cell=True)

    def _categories(self, fit: Fit) -> Categories:
        column = spelled_as(as_categories(self.sheet.columns[fit["name"]]), fit["categories"])
        if unknown := sorted({*column.names} - {"", *fit["categories"]}):
            more = f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            _warn(f"Column {fit['name']!r} has {unknown[0]!r:.60}{more}, not among its categories: encoded as zeros.")
        return column

    def _listed(self, name: str, names: Sequence[str], role: str) -> Categories:
        column = among(complete(self.sheet, name, as_categories(self.sheet.columns[name]), role), names)
        if (column.codes < 0).any():
            refuse(self.sheet, name, column.codes < 0, f"is no known {role}. List them all in categories")
        return column


def _checked_range(column: np.ndarray, fit: Fit) -> np.ndarray:
    low, high = fit.get("range", (-np.inf, np.inf))
    if outside := np.count_nonzero((column < low) | (column > high)):
        _warn(f"Column {fit['name']!r}: {outside:,} of {len(column):,} values are clipped to {low:g} to {high:g}.")
    return column


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
