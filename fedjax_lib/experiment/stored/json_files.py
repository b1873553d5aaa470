"""Reading a folder's JSON, which may have been cut off or edited. This module must not import JAX."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedjax_lib.errors import UsageError

Row = dict[str, Any]
_MOST_BYTES = 2**28
_LONGEST_LINE = 2**24
_DEEPEST = 32
_MOST_ENTRIES = 100
_NEVER_ARRAYS = re.compile("train_loss|replies|rejected|dropouts|stragglers|steps|applied|diverged|bytes_.*")


def damaged(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} is damaged: {cause}. Was it edited?")


def read_json(path: Path) -> Row:
    """The contents of a file that we wrote, or an empty dict if there is none."""
    if not path.is_file():
        return {}
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise damaged(path, f"it has {size:,} bytes, and at most {_MOST_BYTES:,} are read")
    too_deep = damaged(path, f"it is nested more than {_DEEPEST} levels deep")
    try:
        contents = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise damaged(path, str(error)) from None
    if not isinstance(contents, dict):
        raise damaged(path, "it holds no JSON object")
    if _is_too_deep(contents):
        raise too_deep
    return contents


def read_lines(path: Path, up_to: int | None = None) -> list[Row]:
    """The rows of a JSON Lines file, one a round, in their order.

    Blank lines are passed over, and so is a last line that was cut off. Any other line that is no row is refused,
    unless it follows every row that is wanted: those of the rounds `up_to` a checkpoint.
    """
    rows: dict[int, Row] = {}
    odd_line = None
    if not path.is_file() or up_to == 0:
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if not line.strip():
                continue
            if odd_line is not None:
                raise damaged(path, f"line {odd_line} is not a round's figures. Restore the line, or delete it")
            if (row := _parse_row(line)) is None:
                if up_to is not None and max(rows, default=0) >= up_to:
                    break
                odd_line = number
            elif (up_to is None or row["round"] <= up_to) and rows.setdefault(row["round"], row) != row:
                raise damaged(path, f"line {number} has other figures for round {row['round']} than a line before it")
    return [rows[round_] for round_ in sorted(rows)]


def is_figure(value: object) -> bool:
    """Whether it is a number that a float holds, or null, which stands for one that is not finite."""
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)


def scalars(row: Row) -> Row:
    """`row` with the entries of each array by themselves, as in "recall_3". An array of very many is left out."""
    entries = Row()
    for name, value in row.items():
        if isinstance(value, list):
            own = dict(itertools.islice(_entries(name, value), _MOST_ENTRIES + 1))
            entries |= own if len(own) <= _MOST_ENTRIES else {}
    return entries | {name: value for name, value in row.items() if not isinstance(value, list)}


def _entries(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _entries(f"{name}_{index}", inner)
    else:
        yield name, value


def _is_metric(name: str, value: object) -> bool:
    if isinstance(value, list):
        return not _NEVER_ARRAYS.fullmatch(name) and _is_array(value)
    return isinstance(value, str) or is_figure(value)


def _is_array(value: object, depth: int = 0) -> bool:
    if isinstance(value, list):
        return depth < _DEEPEST and all(_is_array(inner, depth + 1) for inner in value)
    return is_figure(value)


def _parse_row(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    has_round = isinstance(row, dict) and type(row.get("round")) is int and row["round"] >= 1
    return row if has_round and all(itertools.starmap(_is_metric, row.items())) else None


def _is_too_deep(contents: Row) -> bool:
    level: list[Any] = [contents]
    for _ in range(_DEEPEST):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if isinstance(inner, dict | list)]
    return bool(level)
