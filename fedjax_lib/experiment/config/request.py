"""What the user asked for, read but not yet validated. This module must not import JAX."""

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from fedjax_lib.errors import UsageError, unknown
from fedjax_lib.experiment.config.plugins import reference_to

Tables = dict[str, Any]
_WORK = {"cohort.epochs", "cohort.steps"}
_MOST_BYTES = 2**21
_DEEPEST = 16
_DEEP_KEY = re.compile(r"(?:\.[^.,=#\n]++){100}")


@dataclasses.dataclass(frozen=True)
class Request:
    """The tables of a file or recipe, and the KEY=VALUE arguments that override them.

    One that a user makes `is_new`. A stored config is not: it is run as it stands, so no default is chosen for it
    from the data, and its encoding is not refused.
    """

    base: Tables
    overrides: Tables
    name: str = "run"
    is_new: bool = False

    @classmethod
    def parse(cls, arguments: Sequence[object]) -> "Request":
        """Read `[FILE.toml | RECIPE] [KEY=VALUE ...]`, where dicts may stand for settings."""
        first = arguments[0] if arguments else None
        if isinstance(first, os.PathLike) or (isinstance(first, str) and ("=" not in first or os.path.isfile(first))):  # noqa: PTH113
            return cls(_read_source(os.fspath(first)), parse_overrides(arguments[1:]), Path(first).stem, is_new=True)
        return cls({}, parse_overrides(arguments), is_new=True)

    @property
    def is_recipe(self) -> bool:
        """Whether its tables are ours, and not the user's own."""
        return bool(self.base) and self.base == tomllib.loads(recipes().get(self.name, ""))

    @property
    def settings(self) -> Tables:
        """All that it gives, by dotted keys."""
        return flattened(self.base) | flattened(self.overrides)

    def overridden(self, settings: Tables) -> "Request":
        """With more overrides, nested or dotted. `cohort.steps` displaces `cohort.epochs`, and the reverse."""
        before = flattened(self.overrides)
        after = flattened(settings)
        if _WORK & after.keys():
            before = {key: value for key, value in before.items() if key not in _WORK}
        return dataclasses.replace(self, overrides=nested(before | after))

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)


def recipes() -> dict[str, str]:
    """The text of each ready experiment, by name."""
    files = (resources.files("fedjax_lib.experiment") / "recipes").iterdir()
    return dict(sorted((file.name[:-5], file.read_text("utf-8")) for file in files if file.name.endswith(".toml")))


def read_toml(path: Path) -> Tables:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"{path} is over {_MOST_BYTES >> 20} MB, too large for a config. Is it the right file?")
        return _loads(str(path), content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not valid TOML: {error}.\nText needs quotes, as in name = "fedavg".') from None


def _loads(name: str, text: str) -> Tables:
    """`tomllib.loads`, which by itself overflows the stack on deep brackets, and takes minutes over a deep key."""
    if _DEEP_KEY.search(text):
        raise _too_deep(name)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python converts no more than 4,300 digits.
        raise UsageError(f"{name} has a number of thousands of digits.") from None
    _require_plain(name, tables)
    return tables


def _require_plain(name: str, value: object, depth: int = 0) -> None:
    """Refuse what nests too deeply to be copied and stored, or is too long a number to be printed."""
    if depth > _DEEPEST:
        raise _too_deep(name)
    if isinstance(value, int) and value.bit_length() > 64:
        raise UsageError(f"{name} has a whole number of over 64 bits. Write a large real number as in 1e30.")
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            _require_plain(name, inner, depth + 1)


def _too_deep(name: str) -> UsageError:
    return UsageError(f"{name} is nested too deeply. A config has at most {_DEEPEST} levels.")


def parse_overrides(arguments: Sequence[object]) -> Tables:
    """The tables of some KEY=VALUE texts and dicts."""
    settings: Tables = {}
    for argument in arguments:
        if isinstance(argument, Mapping):
            settings |= {key: as_toml(key, value) for key, value in flattened(argument).items()}
            continue
        key, equals, text = str(argument).partition("=")
        if not isinstance(argument, str) or not equals or not key.strip():
            raise UsageError(
                f"Expected KEY=VALUE, such as rounds=50; got {argument!r:.80}. A file or recipe goes first."
            )
        settings[key.strip()] = parse_value(text.strip())
    return nested(settings)


def flattened(tables: Mapping[str, Any]) -> Tables:
    """The values by their dotted keys."""
    settings: Tables = {}
    for key, value in tables.items():
        is_section = isinstance(value, Mapping) and "." not in key
        settings |= {f"{key}.{inner}": each for inner, each in value.items()} if is_section else {key: value}
    return settings


def nested(settings: Tables) -> Tables:
    """The inverse of `flattened`."""
    tables: Tables = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot and section in settings:
            raise UsageError(f"{section} is given both as a value and as a section. Write {section}.name=... instead.")
        (tables.setdefault(section, {}) if dot else tables)[name or section] = value
    return tables


def as_toml(key: str, value: Any) -> Any:
    """A Python value as a config holds it. A function or class is held by its name."""
    _require_plain(key, value)
    if isinstance(value, range) and value[_MOST_BYTES:]:
        raise UsageError(f"{key} is too long for a config; got {value}.")
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_toml(key, each) for each in value]
    if isinstance(value, Mapping):
        return {name: as_toml(key, each) for name, each in value.items()}
    if isinstance(value, bool | int | float | str):
        return value
    return "none" if value is None else os.fspath(value) if isinstance(value, os.PathLike) else reference_to(key, value)


def parse_value(text: str) -> Any:
    """A TOML value, a number or boolean as Python writes it, a list without brackets, or else plain text."""
    for candidate in (text, text.lower(), f"[{text}]" if "," in text else ""):
        try:
            return _loads(f"The value {text!r:.40}", f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    try:
        return float(text)
    except ValueError:
        return text


def _read_source(source: str) -> Tables:
    path = Path(source)
    known = recipes()
    if source in known and not path.is_file():
        return tomllib.loads(known[source])
    if path.exists() or path.suffix or len(path.parts) > 1:
        return read_toml(path)
    raise unknown("recipe", source, known)
