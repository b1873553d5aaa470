"""What a user says about their data."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, get_args

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.declared import Declared
from fedjax_lib.datasets.records import Fit, Kind
from fedjax_lib.datasets.source import find_name
from fedjax_lib.errors import UsageError

Names = str | Sequence[str] | None
"""Several names, as a list or divided by commas."""


@dataclasses.dataclass
class Roles:
    """The options of `from_path`, checked."""

    OF_TABLES: ClassVar = ("label", "client", "features", "sensitive", "categorical", "kind", "decimal", "verbatim")
    OF_TABLE_FILES: ClassVar = (*OF_TABLES, "columns", "sheet")

    label: str = "label"
    client: str | None = None
    features: Sequence[str] = ()
    sensitive: str | None = None
    categorical: Sequence[str] = ()
    kind: Kind = "auto"
    decimal: str | None = None
    shape: Sequence[int] | None = None
    declared: Declared = dataclasses.field(default_factory=Declared)
    scale_arrays: bool = False
    verbatim: Sequence[str] = ()
    columns: Sequence[str] = ()
    sheet: str | None = None
    reader: int = 2

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, get_args(Kind))
        if self.reader not in (1, 2):
            raise UsageError(f"reader must be 1 or 2; got {self.reader!r}.")
        if self.decimal is not None:
            checks.choice("decimal", self.decimal, (".", ","))
        for length in self.shape or ():
            checks.count("shape", length)

    @property
    def reading(self) -> Fit:
        """What an encoding keeps of them, so that new rows are read alike. Without "reader", that is 1."""
        kept = {"decimal": self.decimal, "header": list(self.columns), "verbatim": list(self.verbatim)}
        return {name: value for name, value in kept.items() if value} | (
            {"reader": self.reader} if self.reader > 1 else {}
        )

    def is_verbatim(self, name: str) -> bool:
        """Whether a column's names are taken exactly as they are written."""
        return self.reader == 1 or find_name(name, self.verbatim) is not None

    def allow_only(self, data: str, *allowed: str) -> None:
        """Refuse an option that would have no effect on this kind of data."""
        allowed += ("declared", "scale_arrays", "verbatim", "reader")
        for field in dataclasses.fields(self):
            if field.name not in allowed and getattr(self, field.name) != field.default:
                raise UsageError(f"{field.name} does not apply to {data}. Leave it out.")


def listed(names: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",")) if isinstance(names, str) else tuple(map(str, names or ()))
