"""Tables with a JSON object for each row: one on each line, or all in one list."""

import gzip
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyarrow as pa

from fedjax_lib.datasets.readers.cells import text_of
from fedjax_lib.datasets.readers.sheet import SMALLER, Sheet
from fedjax_lib.datasets.records import require_size
from fedjax_lib.datasets.source import plain_name
from fedjax_lib.errors import UsageError

_ROWS = re.compile(rb"\s*(\[\s*\{|\{.*\}[ \t\r]*\n\s*\{)")


def holds_rows(path: Path) -> bool:
    """Whether a .json file is such a table, and not a single object."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        return _ROWS.match(file.read(2**22).removeprefix(b"\xef\xbb\xbf")) is not None


def read_json_lines(name: str, text: str) -> Sheet:
    """An inner object's keys become columns such as "vitals.pulse". A key that a row lacks is an empty cell."""
    is_list = text.lstrip().startswith("[")
    unit = "item" if is_list else "line"
    plain = cache(plain_name)
    names: dict[str, str] = {}
    columns: dict[str, list[str]] = {}
    lists = set()
    numbers: list[int] = []
    for number, row in _items(name, text) if is_list else _lines(name, text):
        if not isinstance(row, tuple):
            raise UsageError(f'{name}, {unit} {number} is no object. Write each row as in {{"age": 30, "label": 1}}.')
        for key, value in _flattened(row):
            if (own := plain(key)) not in columns:
                require_size(name, 8 * len(numbers) * len(columns), SMALLER)
                names[own] = key
                columns[own] = []
            cells = columns[own]
            if isinstance(value, list):
                lists.add(own)
            if len(cells) <= len(numbers):
                cells += [""] * (len(numbers) - len(cells)) + [text_of(value)]
            elif cells[-1] != text_of(value):
                raise UsageError(f"{name}, {unit} {number} has the key {key!r} twice, with two values. Rename one.")
        numbers.append(number)
    require_size(name, 8 * len(numbers) * len(columns), SMALLER)

    def column(own: str) -> pa.Array:
        if own in lists:
            return pa.nulls(len(numbers), pa.list_(pa.null()))
        return pa.array(columns[own] + [""] * (len(numbers) - len(columns[own])), pa.string())

    arrays = [pa.chunked_array([column(own)]) for own in columns]
    return Sheet.of_columns(name, list(names.values()), arrays, lambda row: f"{name}, {unit} {numbers[row]}")


def _lines(name: str, text: str) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            yield number, _parsed(name, line, number)


def _items(name: str, text: str) -> Iterator[tuple[int, object]]:
    items = _parsed(name, text, 1)
    assert isinstance(items, list)
    return enumerate(items, 1)


_decode = json.JSONDecoder(object_pairs_hook=tuple).decode  # A dict would hide a repeated key.


def _parsed(name: str, text: str, first_line: int) -> object:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{name}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg}.") from None


def _flattened(pairs: tuple[tuple[str, object], ...], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in pairs:
        if isinstance(value, tuple):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
