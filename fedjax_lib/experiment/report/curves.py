"""From the seeds of a group to lines with bands."""

import warnings
from collections.abc import Sequence

import numpy as np

from fedjax_lib.experiment.report.charts import Line
from fedjax_lib.experiment.report.comparison import SeedGroup
from fedjax_lib.experiment.report.trace import TimeSeries, Trace

MOST_POINTS = 400
_QUANTILES = 200


def lines_of(
    group: SeedGroup, name: str, label: str, style: int, cost: str | None = None, total: bool = False
) -> list[Line]:
    """A metric, or its running `total`, against rounds or a `cost`.

    The first line is the mean of the seeds that did not diverge. Each seed that did has a line of its own.
    """
    lines = []
    for traces in (group.that("finished", "unfinished"), *([trace] for trace in group.that("diverged"))):
        known = [trace for trace in traces if len(trace.series(name).rounds)]
        if known := [trace for trace in known if cost is None or len(trace.spent(cost).rounds)]:
            x, y, low, high = _band(known, name, cost, total)
            lines.append(Line(label, style, x, y, low, high, diverged=known[0].status == "diverged"))
    return [line for line in lines if len(line.x)]


def spread_of(group: SeedGroup, metric: str, sign: int, style: int) -> list[Line]:
    """The clients' final scores from the worst to the best, against their share in percent."""
    seeds = [
        sign * np.sort(sign * scores) for trace in group.that("finished") if len(scores := trace.by_client(metric))
    ]
    if not seeds:
        return []
    edges = np.linspace(0, 1, min(max(map(len, seeds)), _QUANTILES) + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    steps = np.repeat([scores[(middles * len(scores)).astype(int)] for scores in seeds], 2, axis=1)
    x = 100 * np.repeat(edges, 2)[1:-1]
    return [Line(group.label, style, x, steps.mean(0), steps.min(0), steps.max(0), stepped=True)]


def _band(traces: Sequence[Trace], name: str, cost: str | None, total: bool) -> tuple[np.ndarray, ...]:
    series = [trace.spent(name) if total else trace.series(name) for trace in traces]
    rounds = np.unique(np.concatenate([each.rounds for each in series]))
    values = _at(rounds, series)
    x = rounds if cost is None else _mean_total(_at(rounds, [trace.spent(cost) for trace in traces]))
    values = values[:, np.isfinite(x)]
    x = x[np.isfinite(x)]
    y = np.nanmean(values, 0)
    low = np.nanmin(values, 0)
    high = np.nanmax(values, 0)
    if len(x) <= MOST_POINTS:
        return x, y, low, high
    # The band keeps every spike, and the first and last points stay as they are.
    starts = np.r_[0, np.linspace(1, len(x) - 1, MOST_POINTS - 1).astype(int)]
    x, y = np.add.reduceat([x, y], starts, axis=1) / np.diff(starts, append=len(x))
    return x, y, np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)


def _at(rounds: np.ndarray, series: Sequence[TimeSeries]) -> np.ndarray:
    """A row a seed. Seeds may be evaluated in different rounds, and none is extended beyond its own."""
    return np.array([np.interp(rounds, *each, left=np.nan, right=np.nan) for each in series])


def _mean_total(totals: np.ndarray) -> np.ndarray:
    """Sums the mean increments, because the mean of the totals would run backwards where a costly seed ends."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN where no seed has a cost.
        increments = np.nanmean(np.diff(totals, prepend=np.nan), 0)
        means = np.nanmean(totals, 0)
    first = np.argmax(np.isfinite(means))
    increments[first] = means[first]
    return np.where(np.isfinite(means), np.nancumsum(increments), np.nan)
