"""Which charts a lineup gets."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_lib.experiment.report import panels, wording
from fedjax_lib.experiment.report.charts import ROUNDS, Axis, Chart, Curves, Line, Partition, Trial, Trials
from fedjax_lib.experiment.report.curves import lines_of, spread_of
from fedjax_lib.experiment.report.lineup import Group, Lineup
from fedjax_lib.experiment.report.panels import Panel, panels_of
from fedjax_lib.experiment.stored.results import Run
from fedjax_lib.experiment.stored.scores import higher_is_better

_COSTS = {  # The end of a title, and the label of an axis.
    "bytes": ("bytes", "sent, both ways"),
    "seconds": ("simulated time", "simulated seconds"),
    "clock": ("wall-clock time", "wall-clock seconds"),
    "joules": ("energy", "simulated joules"),
    "epsilon": ("epsilon", "epsilon"),
}
_SHARED_IF_PRIVATE = re.compile(
    r"(global|personal|held_out)_(?!train_loss).+|forgetting|epsilon|clip_bound|noise_multiplier"
)


class Gallery:
    """The charts of the `drawn` groups by section, and the `steady` metrics, which never change and so need none."""

    def __init__(self, lineup: Lineup, drawn: Sequence[Group]) -> None:
        self._lineup, self._drawn, self._several = lineup, drawn, len(drawn) > 1
        self._traces = [trace for group in drawn for trace in group.traces if trace.names]
        self._target = lineup.target if len(lineup.traces) > 1 else math.nan  # A lone run has no table to state it.
        self.sections: dict[str, list[Chart]] = {section: [] for section in panels.SECTIONS}
        self.steady: dict[str, float] = {}

        names = {name for trace in self._traces for name in trace.names if len(trace.series(name).rounds)}
        if lineup.hides_rounds:
            names = {name for name in names if name == lineup.score or _SHARED_IF_PRIVATE.fullmatch(name)}
        classes = drawn[0].traces[0].run.clients.get("labels", ())
        for panel in panels_of(names, lineup.score, classes):
            self._add(self._without_steady(panel) if panel.is_optional else panel)
        self.sections[panels.PRIVACY] += self._against("epsilon")
        self.sections[panels.CLIENTS] += [*self._spread(), *(() if lineup.hides_clients else self._partitions())]

    def _without_steady(self, panel: Panel) -> Panel:
        for name in panel.labels:
            series = [trace.series(name).values for trace in self._traces]
            values = np.concatenate(series)
            # A constant that only some runs have tells them apart, unless it is a count of nothing.
            is_steady = np.ptp(values) == 0 if all(map(len, series)) else len(values) and not values.any()
            if is_steady and name != self._lineup.score:
                self.steady[name] = values[0]
        return panel._replace(labels={name: label for name, label in panel.labels.items() if name not in self.steady})

    def _add(self, panel: Panel) -> None:
        """One group's metrics share a chart. Several groups share a chart for each metric."""
        if self._several and not panel.numbered:
            for name in panel.labels:
                subject = wording.words(name)
                self._add_curves(panel, subject, subject, [name], self._lines(name, total=panel.is_traffic))
            return
        labels = dict(panel.labels)
        if not all(map(wording.metric_of, labels)):  # Then the axis cannot name the split.
            labels |= {
                name: f"{labels[name]} ({self._lineup.curve_split})" for name in filter(wording.metric_of, labels)
            }
        for group in self._drawn:
            lines = [
                line
                for style, (name, label) in enumerate(labels.items())
                for line in lines_of(group, name, label, style, total=panel.is_traffic)
            ]
            self._add_curves(panel, panel.subject + f": {group.label}" * self._several, panel.subject, [*labels], lines)

    def _add_curves(self, panel: Panel, title: str, subject: str, names: Sequence[str], lines: list[Line]) -> None:
        if not lines:
            return
        y = _axis(subject, names, self._lineup.curve_split)
        if panel.is_traffic:
            y = _byte_axis(subject, max(line.high.max() for line in lines))
        leads, legend = self._lineup.score in names, any(line.label != subject for line in lines)
        chart = Curves(wording.capital(title), ROUNDS, y, lines, legend, self._target if leads else math.nan)
        if leads:
            # Simulated and real seconds never share an axis.
            times = ["seconds"] if all("seconds" in trace.names for trace in self._traces) else ["seconds", "clock"]
            costs = [] if self._lineup.hides_rounds else ["bytes", *times, "joules"]
            self.sections[panels.SCORES][:0] = [chart, *self._against(*costs)]
        else:
            self.sections[panel.section].append(chart)

    def _lines(self, name: str, **options: Any) -> list[Line]:
        members = enumerate(self._drawn)
        return [line for style, group in members for line in lines_of(group, name, group.label, style, **options)]

    def _against(self, *costs: str) -> Iterator[Curves]:
        score = self._lineup.score
        y = _axis(wording.words(score), [score], self._lineup.curve_split)
        for cost in costs:
            lines, (ending, label) = self._lines(score, cost=cost), _COSTS[cost]
            if (most := max((line.x.max() for line in lines), default=0)) > 0:
                x = (_byte_axis(label, most) if cost == "bytes" else Axis(label))._replace(may_be_logarithmic=True)
                title = f"{wording.capital(wording.words(score))} against {ending}"
                yield Curves(title, x, y, lines, self._several, self._target)

    def _spread(self) -> Iterator[Curves]:
        """Of the score's metric if clients have it, as they do accuracy but not recall."""
        for metric in filter(None, (wording.metric_of(self._lineup.score), "accuracy", "return", "loss")):
            sign = 1 if higher_is_better(metric) else -1
            members = enumerate(self._drawn)
            if lines := [line for style, group in members for line in spread_of(group, metric, sign, style)]:
                y = _axis(f"a client's {wording.words(metric)}", [f"personal_{metric}"], self._lineup.split)
                yield Curves("Spread over clients", Axis("clients, worst first (%)"), y, lines, self._several)
                return

    def _partitions(self) -> Iterator[Partition]:
        """Of each group's first seed. Groups that share a partition share its chart."""
        distinct: dict[str, tuple[Group, Run]] = {}
        for group in self._drawn:
            runs = (trace.run for trace in group.traces if np.any(trace.run.clients.get("label_counts") or []))
            if (run := next(runs, None)) is not None:
                distinct.setdefault(repr(run.clients["label_counts"]), (group, run))
        for group, run in distinct.values():
            counts, names = np.array(run.clients["label_counts"], float), run.clients.get("names") or run.clients["ids"]
            title = "Partition" + f" of {group.label}" * (len(distinct) > 1)
            title += f", seed {run.config.get('seed', 0)}" * (len(group.traces) > 1)
            if (everyone := run.summary.get("clients", 0)) > len(counts):
                title += f": {len(counts):,} of {everyone:,} clients"
            yield Partition(title, counts, [*map(str, names)], [*map(str, run.clients["labels"])])


def trials_of(lineup: Lineup, settings: Mapping[str, Mapping[str, Any]], best: str | None) -> list[Chart]:
    """A chart for each key of a sweep."""
    charts: list[Chart] = []
    y = _axis(wording.words(lineup.score), [lineup.score], lineup.split)
    for key in dict.fromkeys(key for varied in settings.values() for key in varied):
        trials = [
            Trial(settings[each.label][key], *each.final(lineup.score), bool(each.that("diverged")), each.label == best)
            for each in lineup.groups
            if key in settings.get(each.label, ())
        ]
        if trials := [trial for trial in trials if trial.diverged or not math.isnan(trial.mean)]:
            charts.append(Trials(f"Final score against {key}", key, y, trials, lineup.sign > 0))
    return charts


def _axis(subject: str, names: Sequence[str], split: str) -> Axis:
    scored_on = split if all(map(wording.metric_of, names)) else None
    if any(map(wording.is_share, names)):
        return Axis(f"{subject} (%)", 0.01, scored_on)
    return Axis(subject, 1.0, scored_on, may_be_logarithmic=True)


def _byte_axis(label: str, most: float) -> Axis:
    size, unit = wording.byte_unit(most)
    return Axis(f"{label} ({unit})", size)
