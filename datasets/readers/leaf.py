"""The JSON files of the LEAF benchmark: {"users": [...], "user_data": {user: {"x": [...], "y": [...]}}}."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_lib.datasets.encoding import Characters
from fedjax_lib.datasets.readers.arrays import Part, declared_target
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.records import Categories, require_size
from fedjax_lib.datasets.source import Source
from fedjax_lib.datasets.undeclared import Undeclared
from fedjax_lib.errors import UsageError

_MOST_BYTES_A_FILE = 10**9


def read_leaf(path: Path) -> list[Part]:
    """A part for each user. Of an input that is a list of strings, as Sent140's, the last is its text."""
    require_size(str(path), path.stat().st_size, "Divide its users among several files.", _MOST_BYTES_A_FILE)
    content = json.loads(path.read_bytes())
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict) or not users:
        raise UsageError(f'{path} is not in LEAF\'s format: it needs "user_data", with "x" and "y" for each user.')
    listed = content.get("users") or []
    if absent := [user for user in (listed if isinstance(listed, list) else [listed]) if str(user) not in users]:
        raise UsageError(f'{path} lists the user {absent[0]!r:.60}, who is not in its "user_data".')
    parts = []
    for user, own in users.items():
        if not isinstance(own, dict) or not all(isinstance(own.get(field), list) for field in "xy"):
            raise UsageError(f'{path}: the user {user!r} needs the lists "x" and "y".')
        x = _inputs(own["x"])
        if len(x) and isinstance(x[0], str) and x[0].endswith((".jpg", ".png")):
            raise UsageError(f"{path} holds the names of images. Arrange those as folders of client/class/image.")
        parts.append(Part(f"{path}, user {user!r}", x, own["y"], user))
    return parts


def is_next_character(parts: Sequence[Part]) -> bool:
    """Whether the inputs are strings of one length and the targets single characters, as in LEAF's Shakespeare."""
    targets_fit = all(isinstance(y, str) and len(y) == 1 for part in parts for y in part.y)
    return targets_fit and len({len(x) if isinstance(x, str) else None for part in parts for x in part.x} | {None}) == 2


def next_character_source(train: Sequence[Part], test: Sequence[Part], public: Sequence[Part], roles: Roles) -> Source:
    """Every position is trained on and scored, not the last alone."""
    parts, count = [*train, *test], sum(len(part.y) for part in train)
    if uneven := [part.name for part in parts if len(part.x) != len(part.y)]:
        raise UsageError(f"{uneven[0]}: inputs and targets must be equally many.")
    texts = [f"{x}{y}" for part in parts for x, y in zip(part.x, part.y, strict=True)]
    clients = Categories.of(np.repeat([part.clients for part in parts], [len(part.y) for part in parts]))
    known = _known_symbols(public, roles)
    alphabet = Characters.fit(known or texts)
    if known and (strange := set().union(*texts) - set(alphabet.symbols)):
        raise UsageError(f"The text has {min(strange)!r}, which is no known symbol. List them all in categories.label.")
    tokens = alphabet.encode(texts, len(texts[0]))
    first, second = ({"x": rows[:, :-1], "y": rows[:, 1:]} for rows in (tokens[:count], tokens[count:]))
    held = (second, clients.codes[count:]) if len(texts) > count else (None, None)
    source = alphabet.source(first, held[0], clients.codes[:count], held[1], clients.names)
    undeclared = None if known else Undeclared(categories=["label"])
    return dataclasses.replace(source, is_declared=bool(known), undeclared=undeclared)


def _known_symbols(public: Sequence[Part], roles: Roles) -> list[str]:
    """Texts whose characters are the alphabet. A declared category loses its spaces, so a space is always known."""
    declared = (declared_target(roles) or {}).get("categories", [])
    texts = [f"{x}{y}" for part in public for x, y in zip(part.x, part.y, strict=False)]
    return [*declared, *[" "] * bool(declared), *texts]


def _inputs(rows: list[Any]) -> Any:
    """An array if the rows are numbers, quoted or not; and else texts. Rows that are neither are refused later."""
    if not all(isinstance(row, str) for row in rows):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return np.array(rows, np.float32)
    return [row[-1] if isinstance(row, list) and {*map(type, row)} == {str} else row for row in rows]
