"""A sheet's columns as they are declared, or as a public table has them. Each cell is read by itself.

A count of cells is private too, so what is clipped or unknown is a warning, which no run folder keeps.
"""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from fedjax_lib.datasets.inputs import Columns, fit_target
from fedjax_lib.datasets.readers.cells import as_categories, refuse_ditto_marks
from fedjax_lib.datasets.readers.columns import complete, typed_columns
from fedjax_lib.datasets.readers.ids import Order
from fedjax_lib.datasets.readers.numerals import Numbers, read_numbers, require_units
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.readers.sheet import Sheet
from fedjax_lib.datasets.records import Categories, Column, Fit
from fedjax_lib.datasets.spelling import among, spelled_as
from fedjax_lib.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Known:
    """The clients' `sheet`, with what is known of it: the declarations of `roles`, and else the `public` table."""

    sheet: Sheet
    roles: Roles
    public: Sheet | None = None

    def inputs(self, features: Sequence[str], notes: list[str]) -> Columns:
        """Those of the `features` that are known. If the user chose them, all must be."""
        declared = {name: fit for name in features if (fit := self.roles.declared.find(name))}
        others = [name for name in features if name not in declared and self._is_public(name)]
        known = declared | self._fitted_on_public(others, self.roles, notes)
        if unknown := [name for name in features if name not in declared and not self._is_public(name)]:
            if self.roles.features:
                raise UsageError(f"features has {unknown[0]!r}, which is not declared. Add it to ranges or categories.")
            notes.append(f"These columns are left out, as they are not declared: {', '.join(unknown)}.")
        fits = [known[name] for name in features if name in known]
        numbers = self._numbers([fit["name"] for fit in fits if "categories" not in fit])
        units = {fit["name"]: fit["unit"] for fit in fits if "unit" in fit}
        require_units(self.sheet, numbers, numbers.units | units)
        columns = {
            fit["name"]: self._categories(fit)
            if "categories" in fit
            else _checked_range(numbers.columns[fit["name"]], fit)
            for fit in fits
        }
        return Columns(columns, fits)

    def target(self, label: str) -> tuple[Column, Fit | None]:
        """The labels; or the amounts, and their scale."""
        fit = self.roles.declared.target(label, self.roles.kind)
        if fit is None and self._is_public(label):
            public = self._public_columns([label])
            roles = dataclasses.replace(self.roles, categorical=())
            fit = fit_target(typed_columns(public, [], [label], roles, []).target(label, []))
        if fit is None:
            raise UsageError(
                f"The label {label!r} is not declared. List its classes in categories, or its range in ranges."
            )
        if "categories" in fit:
            return self._listed(label, fit["categories"], "label"), None
        return complete(self.sheet, label, self._numbers([label]).columns[label], "label", self.roles), fit

    def groups(self, sensitive: str) -> Categories:
        fit = self.roles.declared.find(sensitive) or {}
        if "categories" not in fit and self._is_public(sensitive):
            roles = dataclasses.replace(self.roles, categorical=[sensitive])
            fit = self._fitted_on_public([sensitive], roles, [])[sensitive]
        if "categories" not in fit:
            raise UsageError(f"sensitive is {sensitive!r}, whose groups are not declared. List them in categories.")
        return self._listed(sensitive, fit["categories"], "sensitive attribute")

    def _is_public(self, name: str) -> bool:
        return self.public is not None and self.public.find(name) is not None

    def _public_columns(self, names: Sequence[str]) -> Sheet:
        assert self.public is not None
        return self.public.only(names)

    def _fitted_on_public(self, names: Sequence[str], roles: Roles, notes: list[str]) -> dict[str, Fit]:
        if not names:
            return {}
        public = self._public_columns(names)
        remarks: list[str] = []
        typed = typed_columns(public, names, [], roles, remarks)
        inputs = typed.inputs(names, Order.of(np.zeros(len(public), int), None), remarks)
        notes += [f"In the public table: {remark}" for remark in remarks]
        return {fit["name"]: fit for fit in Columns(inputs, units=typed.units).fit(np.arange(len(public)), [])}

    def _numbers(self, names: Sequence[str]) -> Numbers:
        return read_numbers(self.sheet, names, self.roles, [], required=True, cell_by_cell=True)

    def _categories(self, fit: Fit) -> Categories:
        column = as_categories(self.sheet.columns[fit["name"]])
        refuse_ditto_marks(self.sheet, fit["name"], column, self.roles)
        column = spelled_as(column, fit["categories"])
        if unknown := sorted({*column.names} - {"", *fit["categories"]}):
            more = f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            _warn(f"Column {fit['name']!r} has {unknown[0]!r:.60}{more}, not among its categories: encoded as zeros.")
        return column

    def _listed(self, name: str, names: Sequence[str], role: str) -> Categories:
        column = among(complete(self.sheet, name, as_categories(self.sheet.columns[name]), role, self.roles), names)
        if (column.codes < 0).any():
            self.sheet.refuse(name, column.codes < 0, f"is no known {role}. List them all in categories")
        return column


def _checked_range(column: np.ndarray, fit: Fit) -> np.ndarray:
    low, high = fit.get("range", (-np.inf, np.inf))
    if outside := np.count_nonzero((column < low) | (column > high)):
        _warn(f"Column {fit['name']!r}: {outside:,} of {len(column):,} values are clipped to {low:g} to {high:g}.")
    return column


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
