"""Which runs are seeds of one setting, and what tells the settings apart."""

from collections.abc import Iterable, Sequence

from fedjax_lib.experiment.config.request import Tables
from fedjax_lib.experiment.report.labels import setting
from fedjax_lib.experiment.stored.runs import StoredRun

_MOST_IN_A_LABEL = 4


def grouped(runs: Iterable[StoredRun]) -> dict[str, list[StoredRun]]:
    """Group the runs that differ only in their seed, and label the groups by the keys in which they differ."""
    found: dict[str, list[StoredRun]] = {}
    for run in {run.path.resolve(): run for run in runs}.values():
        found.setdefault(repr(sorted(keys_of(run).items())), []).append(run)
    configs = [keys_of(members[0]) for members in found.values()]
    telling = _telling_keys(configs)
    groups: dict[str, list[StoredRun]] = {}
    for config, members in zip(configs, found.values(), strict=True):
        label = _label(config, telling, configs) if telling else members[0].label
        while label in groups:  # Values such as 1 and "1" read alike.
            label += "'"
        groups[label] = members
    return groups


def keys_of(run: StoredRun) -> Tables:
    """A run's config by dotted keys, without its seed, the seeds that follow it, or how often it is saved."""
    keys = flatten(run.config)
    seed = run.config.get("seed")
    return {
        key: value
        for key, value in keys.items()
        if not (key.rpartition(".")[2] == "seed" and value == seed) and not key.startswith("checkpoint.")
    }


def flatten(tables: Tables, prefix: str = "") -> Tables:
    """The values by their dotted keys, down to the entries of a setting that is a table."""
    keys: Tables = {}
    for key, value in tables.items():
        keys |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return keys


def _telling_keys(configs: Sequence[Tables]) -> list[str]:
    """A key that comes and goes with its section's factory tells nothing that the factory's name does not."""

    def varies(key: str) -> bool:
        factories = {_factory(config, key) for config in configs if key in config}
        peers = (config for config in configs if key.endswith(".name") or _factory(config, key) in factories)
        return len({repr(config.get(key)) for config in peers}) > 1

    keys = dict.fromkeys(key for config in configs for key in config)
    telling = sorted(filter(varies, keys), key=lambda key: key != "algorithm.name")
    return telling if len(telling) <= _MOST_IN_A_LABEL else _enough(telling, configs)


def _enough(telling: Sequence[str], configs: Sequence[Tables]) -> list[str]:
    """The method, the data, and only such other keys as tell more configs apart. Factories' names are tried first."""

    def kinds(keys: Sequence[str]) -> int:
        return len({repr([config.get(key) for key in keys]) for config in configs})

    kept = [key for key in telling if key in ("algorithm.name", "data.name")]
    for key in sorted(telling, key=lambda key: not key.endswith(".name")):
        if kinds([*kept, key]) > kinds(kept):
            kept.append(key)
    return kept


def _factory(config: Tables, key: str) -> str | None:
    return config.get(f"{key.rpartition('.')[0]}.name")


def _label(config: Tables, telling: Sequence[str], configs: Sequence[Tables]) -> str:
    def short(key: str) -> str:
        return key.removesuffix(".name").rpartition(".")[2]

    def part(key: str) -> str:
        if key == "algorithm.name":
            return config[key]
        return f"{short(key) if [*map(short, telling)].count(short(key)) == 1 else key}={setting(config.get(key))}"

    def applies(key: str) -> bool:
        return key in config or any(key in other and _factory(other, key) == _factory(config, key) for other in configs)

    return ", ".join(map(part, filter(applies, telling)))
