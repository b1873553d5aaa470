"""What a reproduction declares, and how its rows are played."""

import dataclasses
import hashlib
import json
import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from scores import MEASURED, Score

import fedjax_lib as fj

Grid = Mapping[str, Sequence[object]]
Measure = Callable[[fj.Progress], Mapping[str, float]]

TRIALS_WITHOUT_A_GRID = 12


@dataclasses.dataclass(frozen=True)
class Reproduction:
    """One table of results. Settings are written as for `fedjax-lib run`.

    Attributes:
        claim: What the paper says that the table should show.
        rows: What is compared: each a recipe, settings, or both. A dict gives them labels.
        scores: The columns. A name stands for that score at the end of a run.
        shared: The recipe and the settings of all rows. A row's own take their place.
        seeds: How many seeds each row is run on, from its `seed` up.
        grid: The values that every row tries on validation data.
        own_grids: By label, further values that one row tries.
        tuned_by: The score that chooses among them, for all rows or by label. By default the accuracy.
        is_tuned: Whether the rows already hold the values that were chosen, so that no search is needed.
        measure: Gives further scores of a run's state.
        measured_at: The round of that state, which must be an evaluated one. By default the last.
        devices: How many devices share the clients; None for all. It changes rounding.
    """

    claim: str
    rows: Sequence[str] | Mapping[str, str]
    scores: Sequence[str | Score] = ("global_accuracy",)
    shared: str = ""
    seeds: int = 3
    grid: Grid = dataclasses.field(default_factory=dict)
    own_grids: Mapping[str, Grid] = dataclasses.field(default_factory=dict)
    tuned_by: str | Mapping[str, str] | None = None
    is_tuned: bool = True
    measure: Measure | None = None
    measured_at: int | None = None
    devices: int | None = 1

    @property
    def labels(self) -> list[str]:
        return list(self.rows)

    def config(self, label: str) -> tuple[list[str], dict[str, str]]:
        """A row's recipe, if it has one, and its settings."""
        own = self.rows[label] if isinstance(self.rows, Mapping) else label
        words = [f"execution.devices={self.devices}", *shlex.split(self.shared), *shlex.split(own)]
        recipes = [word for word in words if "=" not in word]
        return recipes[-1:], dict(word.split("=", 1) for word in words if "=" in word)

    def grid_of(self, label: str) -> Grid:
        return {**self.grid, **self.own_grids.get(label, {})}

    def play(self, label: str, folder: Path, changes: Mapping[str, str], tune: bool) -> fj.Study:
        """Play what is left of one row. It is a comparison of its own, because the rows' recipes differ."""
        recipe, settings = self.config(label)
        grid = self.grid_of(label) if tune else {}
        settings = {key: value for key, value in settings.items() if key not in grid}
        settings = {"output.report": "false", **settings, **changes}
        method = {"algorithm.name": settings.pop("algorithm.name")} if "algorithm.name" in settings else {}
        config = [*recipe, *(f"{key}={value}" for key, value in settings.items())]
        options = {"seeds": self.seeds}
        if tune:
            trials = math.prod(map(len, grid.values())) if grid else TRIALS_WITHOUT_A_GRID
            score = self.tuned_by[label] if isinstance(self.tuned_by, Mapping) else self.tuned_by
            options |= {"tune": trials, "vary": grid, "score": score}

        # A row whose settings have changed gets a new folder, and so never shows the results of the old ones.
        digest = hashlib.sha256(json.dumps([method, config, options]).encode()).hexdigest()[:8]
        out = folder / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', label)[:60]}-{digest}"
        callbacks = [Measuring(self.measure, self.measured_at, out)] if self.measure else []
        if (out / "study.json").exists():
            return fj.resume(out, callbacks=callbacks)
        return fj.compare({label: method}, *config, out=out, callbacks=callbacks, **options)


class Measuring(fj.Callback):
    """Stores a reproduction's further scores in each run's folder. They read test data, so trials get none."""

    def __init__(self, measure: Measure, round_: int | None, study: Path) -> None:
        self.measure = measure
        self.round = round_
        self.trials = study.resolve() / "tuning"

    def on_evaluation(self, progress: fj.Progress) -> None:
        is_trial = self.trials in progress.path.resolve().parents
        if not is_trial and progress.round == (self.round or fj.load(progress.path).config["rounds"]):
            scores = {name: float(value) for name, value in self.measure(progress).items()}
            (progress.path / MEASURED).write_text(json.dumps(scores))


def crossed(cases: Mapping[str, str], rows: Mapping[str, str]) -> dict[str, str]:
    """Every row in every case."""
    return {f"{case}: {label}": f"{shared} {own}" for case, shared in cases.items() for label, own in rows.items()}


def varied(key: str, *values: object) -> dict[str, str]:
    """A row for each value of one key."""
    return {f"{key.rpartition('.')[2]}={value}": f"{key}={value}" for value in values}


def rates(*values: float) -> Grid:
    return {"algorithm.learning_rate": values}
