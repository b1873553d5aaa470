"""Which charts a comparison gets."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedjax_lib.experiment.report import labels, panels
from fedjax_lib.experiment.report.charts import ROUNDS, Axis, Chart, Curves, Line, Partition, Trial, Trials
from fedjax_lib.experiment.report.comparison import Comparison, SeedGroup
from fedjax_lib.experiment.report.curves import lines_of, spread_of
from fedjax_lib.experiment.report.panels import Panel, panels_of
from fedjax_lib.experiment.stored.runs import StoredRun
from fedjax_lib.experiment.stored.scores import higher_is_better, is_shown_if_private

_COSTS = {  # The end of a title, and the label of an axis.
    "bytes": ("bytes", "sent, both ways"),
    "seconds": ("simulated time", "simulated seconds"),
    "clock": ("wall-clock time", "wall-clock seconds"),
    "joules": ("energy", "simulated joules"),
    "epsilon": ("epsilon", "epsilon"),
}


class Figures:
    """The charts of the `drawn` groups by section, and the `steady` metrics, which never change and so need none."""

    def __init__(self, comparison: Comparison, drawn: Sequence[SeedGroup]) -> None:
        self._comparison = comparison
        self._drawn = drawn
        self._several = len(drawn) > 1
        self._traces = [trace for group in drawn for trace in group.traces if trace.names]
        # A lone run has no table to state it.
        self._target = comparison.target if len(comparison.traces) > 1 else math.nan
        self.sections: dict[str, list[Chart]] = {section: [] for section in panels.SECTIONS}
        self.steady: dict[str, float] = {}

        names = {name for trace in self._traces for name in trace.names if len(trace.series(name).rounds)}
        if comparison.hides_rounds:
            names = {name for name in names if name == comparison.score or is_shown_if_private(name)}
        classes = drawn[0].traces[0].run.clients.get("labels", ())
        for panel in panels_of(names, comparison.score, classes):
            self._add(self._without_steady(panel) if panel.is_optional else panel)
        self.sections[panels.PRIVACY] += self._against("epsilon")
        self.sections[panels.CLIENTS] += [*self._spread(), *(() if comparison.hides_clients else self._partitions())]

    def _without_steady(self, panel: Panel) -> Panel:
        for name in panel.labels:
            series = [trace.series(name).values for trace in self._traces]
            values = np.concatenate(series)
            # A constant that only some runs have tells them apart, unless it is a count of nothing.
            is_steady = np.ptp(values) == 0 if all(map(len, series)) else len(values) and not values.any()
            if is_steady and name != self._comparison.score:
                self.steady[name] = values[0]
        return panel._replace(labels={name: label for name, label in panel.labels.items() if name not in self.steady})

    def _add(self, panel: Panel) -> None:
        """One group's metrics share a chart. Several groups share a chart for each metric."""
        if self._several and not panel.numbered:
            for name in panel.labels:
                subject = labels.words(name)
                self._add_curves(panel, subject, subject, [name], self._lines(name, total=panel.is_traffic))
            return
        legend = dict(panel.labels)
        if not all(map(labels.metric_of, legend)):  # Then the axis cannot name the split.
            legend |= {
                name: f"{legend[name]} ({self._comparison.curve_split})" for name in filter(labels.metric_of, legend)
            }
        for group in self._drawn:
            lines = [
                line
                for style, (name, label) in enumerate(legend.items())
                for line in lines_of(group, name, label, style, total=panel.is_traffic)
            ]
            title = f"{panel.subject}: {group.label}" if self._several else panel.subject
            self._add_curves(panel, title, panel.subject, [*legend], lines)

    def _add_curves(self, panel: Panel, title: str, subject: str, names: Sequence[str], lines: list[Line]) -> None:
        if not lines:
            return
        y = _axis(subject, names, self._comparison.curve_split)
        if panel.is_traffic:
            y = _byte_axis(subject, max(line.high.max() for line in lines))
        leads = self._comparison.score in names
        legend = any(line.label != subject for line in lines)
        chart = Curves(labels.capital(title), ROUNDS, y, lines, legend, self._target if leads else math.nan)
        if leads:
            # Simulated and real seconds never share an axis.
            times = ["seconds"] if all("seconds" in trace.names for trace in self._traces) else ["seconds", "clock"]
            costs = [] if self._comparison.hides_rounds else ["bytes", *times, "joules"]
            self.sections[panels.SCORES][:0] = [chart, *self._against(*costs)]
        else:
            self.sections[panel.section].append(chart)

    def _lines(self, name: str, cost: str | None = None, total: bool = False) -> list[Line]:
        members = enumerate(self._drawn)
        return [line for style, group in members for line in lines_of(group, name, group.label, style, cost, total)]

    def _against(self, *costs: str) -> Iterator[Curves]:
        score = self._comparison.score
        y = _axis(labels.words(score), [score], self._comparison.curve_split)
        for cost in costs:
            lines = self._lines(score, cost=cost)
            ending, label = _COSTS[cost]
            if (most := max((line.x.max() for line in lines), default=0)) > 0:
                x = (_byte_axis(label, most) if cost == "bytes" else Axis(label))._replace(may_be_logarithmic=True)
                title = f"{labels.capital(labels.words(score))} against {ending}"
                yield Curves(title, x, y, lines, self._several, self._target)

    def _spread(self) -> Iterator[Curves]:
        """Of the score's metric if clients have it, as they do accuracy but not recall."""
        for metric in filter(None, (labels.metric_of(self._comparison.score), "accuracy", "return", "loss")):
            sign = 1 if higher_is_better(metric) else -1
            members = enumerate(self._drawn)
            if lines := [line for style, group in members for line in spread_of(group, metric, sign, style)]:
                y = _axis(f"a client's {labels.words(metric)}", [f"personal_{metric}"], self._comparison.split)
                yield Curves("Spread over clients", Axis("clients, worst first (%)"), y, lines, self._several)
                return

    def _partitions(self) -> Iterator[Partition]:
        """Of each group's first seed. Groups that share a partition share its chart."""
        distinct: dict[str, tuple[SeedGroup, StoredRun]] = {}
        for group in self._drawn:
            runs = (trace.run for trace in group.traces if np.any(trace.run.clients.get("label_counts") or []))
            if (run := next(runs, None)) is not None:
                distinct.setdefault(repr(run.clients["label_counts"]), (group, run))
        for group, run in distinct.values():
            counts = np.array(run.clients["label_counts"], float)
            names = run.clients.get("names") or run.clients["ids"]
            title = "Partition" + (f" of {group.label}" if len(distinct) > 1 else "")
            title += f", seed {run.config.get('seed', 0)}" if len(group.traces) > 1 else ""
            if (everyone := run.summary.get("clients", 0)) > len(counts):
                title += f": {len(counts):,} of {everyone:,} clients"
            yield Partition(title, counts, [*map(str, names)], [*map(str, run.clients["labels"])])


def trials_of(comparison: Comparison, settings: Mapping[str, Mapping[str, object]], best: str | None) -> list[Chart]:
    """A chart for each key of a sweep."""
    charts: list[Chart] = []
    y = _axis(labels.words(comparison.score), [comparison.score], comparison.split)
    for key in dict.fromkeys(key for varied in settings.values() for key in varied):
        trials = []
        for group in comparison.groups:
            if key in (own := settings.get(group.label, {})):
                diverged = bool(group.that("diverged"))
                trials.append(Trial(own[key], *group.final(comparison.score), diverged, group.label == best))
        if trials := [trial for trial in trials if trial.diverged or not math.isnan(trial.mean)]:
            charts.append(Trials(f"Final score against {key}", key, y, trials, comparison.sign > 0))
    return charts


def _axis(subject: str, names: Sequence[str], split: str) -> Axis:
    scored_on = split if all(map(labels.metric_of, names)) else None
    if any(map(labels.is_share, names)):
        return Axis(f"{subject} (%)", 0.01, scored_on)
    return Axis(subject, 1.0, scored_on, may_be_logarithmic=True)


def _byte_axis(label: str, most: float) -> Axis:
    size, unit = labels.byte_unit(most)
    return Axis(f"{label} ({unit})", size)
