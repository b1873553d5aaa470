"""The settings and the code that a run was trained with, so that an edit is noticed. This must not import JAX."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.fingerprints import fingerprints
from fedjax_lib.experiment.config.plugins import is_reference
from fedjax_lib.experiment.config.request import Tables, flattened, read_toml
from fedjax_lib.experiment.stored.folder import RunFolder
from fedjax_lib.experiment.stored.json_files import damaged, read_json

CHANGEABLE = ("rounds", "checkpoint", "evaluation", "execution", "stopping", "output")
"""The keys and sections that may change when a run resumes, but for `evaluation.split`."""
# These files may move, because their contents are checked: the data by each checkpoint, and the edges here.
_PLACES = ("data.path", "data.paths", "data.test", "data.public")
_EDGES = "algorithm.edges"


def record_origin(folder: RunFolder, tables: Tables) -> None:
    folder.write_json(folder.origin, {"settings": _settings(tables), "code": _code(tables), "edges": _edges(tables)})


def require_unedited(folder: RunFolder, used: Tables | None = None) -> None:
    """Refuse a run whose config.toml has changed, or the code and files that it names in the sections `used`."""
    if not (origin := read_json(folder.origin)):
        return
    if not all(isinstance(origin.get(part), dict) for part in ("settings", "code")):
        raise damaged(folder.origin, "it lacks the run's settings or code")
    tables = read_toml(folder.config)
    used = tables if used is None else used
    before = origin["settings"]
    now = _settings(tables)
    anew = f"For a run with the change: fedjax-lib run {folder.config}"
    for key in before | now:
        if json.loads(before.get(key, "null")) != json.loads(now.get(key, "null")):  # So that 1 equals 1.0.
            raise UsageError(
                f"{folder.config} was edited: {key} is {now.get(key, 'unset')}, and the run was trained with it "
                f"{before.get(key, 'unset')}. Put that back.\n{anew}"
            )
    changed = [name for name, digest in _code(used).items() if origin["code"].get(name, digest) != digest]
    if _edges(used) not in (None, origin.get("edges")):
        changed.append(flattened(used)[_EDGES])
    if changed:
        raise UsageError(
            f"{changed[-1]} has changed since the run in {folder.path} was trained with it. Restore it or, if the "
            f"edit changes no result, delete {folder.origin}.\n{anew}"
        )


def digests_of(tables: Tables) -> dict[str, str]:
    """By name, those of the user's own code and of the graph's file that a config names."""
    edges = _edges(tables)
    return _code(tables) | ({flattened(tables)[_EDGES]: edges} if edges else {})


def _settings(tables: Tables) -> dict[str, str]:
    def is_fixed(key: str, value: object) -> bool:
        if key in _PLACES or (key == _EDGES and isinstance(value, str)):
            return False
        return key == "evaluation.split" or key.partition(".")[0] not in CHANGEABLE

    settings = flattened(tables).items()
    return {key: json.dumps(value, sort_keys=True, default=str) for key, value in settings if is_fixed(key, value)}


def _code(tables: Tables) -> dict[str, str]:
    return {name: digest for reference in _references(tables) for name, digest in fingerprints(reference).items()}


def _references(tables: Tables) -> Iterator[str]:
    settings = flattened(tables)
    architectures = settings.get("algorithm.architectures")
    names = [value for key, value in settings.items() if key.endswith(".name")]
    if isinstance(architectures, list):
        names += [each.get("name") for each in architectures if isinstance(each, dict)]
    return filter(is_reference, names)


def _edges(tables: Tables) -> str | None:
    """A digest of the file that holds the run's graph, if there is one."""
    if isinstance(path := flattened(tables).get(_EDGES), str) and Path(path).is_file():
        return hashlib.sha256(b"\n".join(Path(path).read_bytes().splitlines())).hexdigest()
    return None
