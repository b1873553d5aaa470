"""What a user says about their data."""

import dataclasses
from collections.abc import Sequence
from typing import get_args

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.declared import Declared
from fedjax_lib.datasets.records import Kind
from fedjax_lib.errors import UsageError

Names = str | Sequence[str] | None
"""Several names, as a list or divided by commas."""


@dataclasses.dataclass
class Roles:
    """The options of `from_path`, checked."""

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

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, get_args(Kind))
        if self.decimal is not None:
            checks.choice("decimal", self.decimal, (".", ","))
        for length in self.shape or ():
            checks.count("shape", length)

    def allow_only(self, data: str, *allowed: str) -> None:
        """Refuse an option that would have no effect on this kind of data."""
        for field in dataclasses.fields(self):
            if field.name not in (*allowed, "declared", "scale_arrays") and getattr(self, field.name) != field.default:
                raise UsageError(f"{field.name} does not apply to {data}. Leave it out.")


def listed(names: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",")) if isinstance(names, str) else tuple(map(str, names or ()))
