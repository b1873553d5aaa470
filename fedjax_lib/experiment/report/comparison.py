"""Groups of runs, and the terms on which they are compared."""

import dataclasses
import decimal
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from fedjax_lib.errors import UsageError, unknown
from fedjax_lib.experiment.report.trace import Status, Trace
from fedjax_lib.experiment.stored.caveats import has_epsilon, has_secret_cohorts, why_not_private
from fedjax_lib.experiment.stored.runs import StoredRun, main_score
from fedjax_lib.experiment.stored.scores import higher_is_better

MOST_DRAWN = 8
_LEADERS_OF_A_SEARCH = 3  # A search tries hopeless settings on purpose, and they must not set the target.
_FLOAT32_SLACK = 1e-6  # 324 right of 360 is 0.89999998, and reaches 0.9.


def mean_and_deviation(values: Iterable[float]) -> tuple[float, float]:
    """Over the values that exist. One value has no deviation."""
    known = [float(value) for value in values if math.isfinite(value)]
    return statistics.fmean(known) if known else math.nan, statistics.stdev(known) if known[1:] else math.nan


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """One setting, with a run for each seed."""

    label: str
    traces: Sequence[Trace]

    def that(self, *statuses: Status) -> list[Trace]:
        return [trace for trace in self.traces if trace.status in statuses]

    @property
    def is_private(self) -> bool:
        """For a group with an epsilon: whether it holds for every seed."""
        return not any(why_not_private(trace.run) for trace in self.traces)

    def final(self, name: str, split: str | None = None) -> tuple[float, float]:
        """The mean and deviation over the seeds that finished."""
        return mean_and_deviation(trace.final(name, split) for trace in self.that("finished"))


class Comparison:
    """Groups that are judged by one score on one split. Only the `revealed` group shows test scores off that split."""

    def __init__(
        self,
        groups: Mapping[str, Sequence[StoredRun]],
        split: str,
        score: str | None,
        target: float | None,
        revealed: str | None = None,
    ) -> None:
        if not groups or not all(groups.values()):
            raise UsageError("A report needs at least one group, and at least one run in every group.")
        if split not in (splits := ("test", "validation", "train")):
            raise unknown("split", split, splits)
        if revealed is not None and revealed not in groups:
            raise unknown("group", revealed, groups)
        if target is not None and not math.isfinite(target):
            raise UsageError(f"The target must be a finite number; got {target}.")
        self.split = split
        self.score = score or main_score([run for runs in groups.values() for run in runs])
        self.sign = 1 if higher_is_better(self.score) else -1
        self.groups = [
            SeedGroup(label, [Trace(run, split, self.score, split == "test" or label == revealed) for run in runs])
            for label, runs in groups.items()
        ]
        self.traces = [trace for group in self.groups for trace in group.traces]
        self._target = target
        self._revealed = revealed
        known = {name for trace in self.traces for name in (*trace.names, *trace.finals.get(split, ()))}
        if score is not None and score not in known and any(trace.status == "finished" for trace in self.traces):
            raise unknown(f"score on {split} data", score, known)

    @cached_property
    def ranking(self) -> list[SeedGroup]:
        """The best first. A mean that leaves out a diverged seed flatters its group, so those groups come later."""

        def place(group: SeedGroup) -> tuple[bool, bool, bool, float]:
            mean = group.final(self.score)[0]
            return group.label != self._revealed, math.isnan(mean), bool(group.that("diverged")), -self.sign * mean

        return sorted(self.groups, key=place)

    @cached_property
    def target(self) -> float:
        """As given; or else the most, in two digits, that every seed of the leading groups reaches. NaN if unknown."""
        if self._target is not None:
            return self._target
        leaders = self.ranking[: _LEADERS_OF_A_SEARCH if self.split == "validation" else MOST_DRAWN]
        traces = [trace for group in leaders for trace in group.that("finished")]
        curves = [trace.series(self.score).values for trace in traces or self.traces]
        if not (peaks := [np.max(self.sign * values) for values in curves if len(values)]):
            return math.nan
        two_digits = decimal.Context(prec=2, rounding=decimal.ROUND_FLOOR)
        return self.sign * float(two_digits.create_decimal(f"{min(peaks):.7g}")) + 0.0

    def round_of_target(self, trace: Trace) -> float:
        """The first evaluated round at the target or beyond; NaN if there is none."""
        rounds, values = trace.series(self.score)
        reached = rounds[self.sign * (values - self.target) >= -_FLOAT32_SLACK * abs(self.target)]
        return reached[0] if len(reached) else math.nan

    @cached_property
    def hides_clients(self) -> bool:
        """Clients' names, sizes and labels have no noise, so they stay off a page that has a private run."""
        return any(has_epsilon(trace.run) for trace in self.traces)

    @cached_property
    def hides_rounds(self) -> bool:
        """A round's steps, bytes and training loss show who was in it, which a sound epsilon counts on being secret."""
        return any(has_secret_cohorts(trace.run) for trace in self.traces)

    @cached_property
    def curve_split(self) -> str:
        """What the curves that may be shown were scored on."""
        scored = {trace.curve_split for trace in self.traces if any(map(trace.is_score, trace.names))}
        return " or ".join(sorted(scored)) or self.split
