"""What the user asked for, read but not yet validated. This module must not import JAX."""

import dataclasses
import json
import tomllib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from fedjax_lib.errors import UsageError, unknown

Tables = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Request:
    """The tables of a file or recipe, and the KEY=VALUE arguments that override them."""

    base: Tables
    overrides: Tables
    name: str = "run"

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Request":
        """Read `[FILE.toml | RECIPE] [KEY=VALUE ...]`."""
        if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
            return cls(_read_source(arguments[0]), parse_overrides(arguments[1:]), Path(arguments[0]).stem)
        return cls({}, parse_overrides(arguments))

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)


def recipes() -> dict[str, str]:
    """The text of each ready experiment, by name."""
    files = (resources.files(__package__) / "recipes").iterdir()
    return dict(sorted((file.name[:-5], file.read_text("utf-8")) for file in files if file.name.endswith(".toml")))


def read_toml(path: Path) -> Tables:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not valid TOML: {error}.\nText needs quotes, as in name = "fedavg".') from None


def parse_overrides(arguments: Sequence[str]) -> Tables:
    tables: Tables = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"Expected KEY=VALUE, such as rounds=50; got {argument!r}. A file or recipe goes first.")
        section, dot, name = key.strip().partition(".")
        table = tables.setdefault(section, {}) if dot else tables
        if not isinstance(table, dict) or isinstance(table.get(name or section), dict):
            raise UsageError(f"{section} is given both as a value and as a section. Write {section}.name=... instead.")
        table[name or section] = _parse_value(text.strip())
    return tables


def _parse_value(text: str) -> Any:
    """A TOML value, a number or boolean as Python writes it, a list without brackets, or else plain text."""
    for candidate in (text, text.lower(), f"[{text}]" if "," in text else ""):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    try:
        return float(text)
    except ValueError:
        return text


def _read_source(source: str) -> Tables:
    path, known = Path(source), recipes()
    if source in known and not path.is_file():
        return tomllib.loads(known[source])
    if path.exists() or path.suffix or len(path.parts) > 1:
        return read_toml(path)
    raise unknown("recipe", source, known)
