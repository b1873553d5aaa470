"""Early stopping, and the best state that it chooses."""

import math
from collections.abc import Collection, Iterable

from fedjax_lib.errors import unknown
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.stored.json_files import Row, scalars
from fedjax_lib.experiment.stored.scores import defined, higher_is_better, main_score_among


class EarlyStopping:
    """Follows a run's evaluations. It keeps nothing that their rows do not give again after a resume."""

    def __init__(self, experiment: Experiment) -> None:
        self._keys = experiment.config.stopping
        self._main = experiment.config.metrics.main
        self._personalised = experiment.personalises
        # A method's earlier stages only prepare its last.
        self._from_round = sum(stage.rounds or 0 for stage in experiment.algorithm.stages[:-1])
        self._best = -math.inf
        self._since_best = 0
        self._merits: dict[int, float] = {}

    def says_stop(self, row: Row) -> bool:
        """Take in the next evaluation, and say whether to stop at it."""
        keys = self._keys
        if (keys.patience is None and keys.target is None) or row["round"] <= self._from_round:
            return False
        sign, merit = self._merit(row)
        gained = merit > self._best + keys.min_gain
        self._best, self._since_best = (merit, 0) if gained else (self._best, self._since_best + 1)
        reached = keys.target is not None and merit >= sign * keys.target
        return reached or self._since_best >= (keys.patience or math.inf)

    def rank(self, rows: Iterable[Row]) -> None:
        """Enter some evaluations for the choice of a model. Only patience chooses, as it watches validation data."""
        for row in rows if self._keys.patience is not None else ():
            if row["round"] > self._from_round and not math.isnan(merit := self._merit(row)[1]):
                self._merits[row["round"]] = merit

    def best_round(self, among: Collection[int] | None = None) -> int | None:
        """The round of the best evaluation, and the earliest of equals. None if no model is chosen."""
        rounds = self._merits if among is None else sorted(self._merits.keys() & among)
        return max(rounds, key=self._merits.__getitem__, default=None)

    def _merit(self, row: Row) -> tuple[int, float]:
        """The sign with which more of the watched score is better, and the score with that sign."""
        row = scalars(row)
        if (name := self._keys.score or main_score_among(defined(row), self._personalised, self._main)) not in row:
            raise unknown("stopping.score", name, row)
        sign = 1 if higher_is_better(name) else -1
        return sign, math.nan if row[name] is None else sign * row[name]
