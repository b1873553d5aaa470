"""The runs that a sweep or a comparison consists of, as its study.json holds them. This module must not import JAX."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.format import FORMAT, require_readable
from fedjax_lib.experiment.config.request import Request, Tables
from fedjax_lib.experiment.stored.json_files import read_json
from fedjax_lib.experiment.stored.runs import StoredRun

STUDY_FILE = "study.json"
_MOST_STORED_RUNS = 100_000


@dataclasses.dataclass(frozen=True)
class Variant:
    """One setting, which is run on every seed.

    Attributes:
        label: Its name in tables and figures.
        settings: What it changes, by dotted keys.
        trials: The further settings among which tuning chooses, if any.
        refinements: Those among which a second search chooses, on top of what the first chose.
        rungs: The rounds at which its trials are judged.
        data_sha256: The hash of its data on the first seed, when it was planned.
    """

    label: str
    settings: Tables
    trials: list[Tables] = dataclasses.field(default_factory=list)
    refinements: list[Tables] = dataclasses.field(default_factory=list)
    rungs: list[int] = dataclasses.field(default_factory=list)
    data_sha256: str = ""


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    """A study. Whatever was drawn is written out, so that it resumes alike in any version.

    Attributes:
        kind: A "sweep" chooses among its groups on validation data, and a "comparison" shows all on test data.
        title: For its report.
        request: What all groups share.
        groups: Its settings.
        seeds: The seeds of each.
        score: What groups are ranked by. By default the main score.
        target: The level of it to which rounds and bytes are counted. By default the report chooses.
        notes: What a reader of its results should know.
        tuning: What all trials change, so as to be scored on validation data.
        tunes_each_seed: Whether each seed chooses among trials by itself, as in some stored comparisons.
        tuning_seeds: The seeds of each trial; without any, the seed that chooses.
        rungs: For a sweep that halves, the rounds at which its groups are judged. Without any, all train to the end.
        digests: By name, those of the user's own code and graph when the study was planned.
        is_private: Whether some group has differential privacy, so that only its owner may read those of the data.
    """

    kind: Literal["sweep", "comparison"]
    title: str
    request: Request
    groups: list[Variant]
    seeds: list[int]
    score: str | None = None
    target: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    tuning: Tables = dataclasses.field(default_factory=dict)
    tunes_each_seed: bool = False
    tuning_seeds: list[int] = dataclasses.field(default_factory=list)
    rungs: list[int] = dataclasses.field(default_factory=list)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    is_private: bool = False

    @classmethod
    def read(cls, folder: Path) -> "StudyPlan":
        import pydantic  # Not before it is needed, so that the command line starts quickly.

        stored = read_json(file := folder / STUDY_FILE)
        require_readable(folder, stored.get("format"))
        try:
            plan = pydantic.TypeAdapter(cls).validate_python(stored)
        except pydantic.ValidationError:
            raise UsageError(f"{file} is missing or damaged. Was it edited?") from None
        if not 0 < (runs := len(plan.groups) * len(plan.seeds)) <= _MOST_STORED_RUNS:
            raise UsageError(f"{file} has {runs:,} runs, and not from 1 to {_MOST_STORED_RUNS:,}. Was it edited?")
        return plan

    def stored(self) -> Tables:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    def run_path(self, folder: Path, group: int, seed: int) -> Path:
        return folder / "runs" / f"{self._name(group)}-seed{seed}"

    def runs(self, folder: Path) -> list[list[StoredRun]]:
        """For each group, a run for each seed, begun or not."""
        return [
            [StoredRun(self.run_path(folder, index, seed)) for seed in self.seeds] for index in range(len(self.groups))
        ]

    @property
    def choosing_seeds(self) -> list[int]:
        """The seeds that have searches to their name."""
        return self.seeds if self.tunes_each_seed else self.seeds[:1]

    def searches(self, folder: Path, group: int, seed: int) -> dict[Path, list[Tables]]:
        """The sweeps that choose for a run, in turn, with their trials. The last one's best is the choice."""
        name = f"{self._name(group)}-seed{seed if self.tunes_each_seed else self.seeds[0]}"
        own = self.groups[group]
        searches = {folder / "tuning" / name: own.trials} if own.trials else {}
        return searches | ({folder / "tuning" / f"{name}-refined": [{}, *own.refinements]} if own.refinements else {})

    def search(self, group: int, seed: int, trials: list[Tables]) -> "StudyPlan":
        """The sweep of some trials of a group."""
        own = self.groups[group]
        request = self.request.overridden(own.settings | self.tuning | {"output.report": False})
        groups = [Variant(label_of(trial) if trial else "the defaults", trial) for trial in trials]
        seeds = self.tuning_seeds or [seed]
        return StudyPlan("sweep", f"Tuning {own.label}", request, groups, seeds, self.score, rungs=own.rungs)

    def _name(self, group: int) -> str:
        words = re.sub(r"[^A-Za-z0-9_]+", "-", self.groups[group].label)[:40].strip("-")
        return f"{group:03}" + (f"-{words}" if self.kind == "comparison" and words else "")


def label_of(settings: Tables) -> str:
    """Settings as they would be typed, but with the method's keys unprefixed."""

    def typed(value: object) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(typed, value))}]"
        return str(value).lower() if isinstance(value, bool) else str(value)

    pairs = (f"{key}={typed(value)}" for key, value in settings.items())
    return " ".join(pair.removeprefix("algorithm.").removeprefix("name=") for pair in pairs) or "as given"
