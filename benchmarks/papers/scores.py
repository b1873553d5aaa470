"""The scores that are read from stored runs, and the table that shows them."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import fedjax_lib as fj

MEASURED = "measured.json"
_SHARES = ("accuracy", "f1", "recall", "success", "forgetting", "share")


class Score(NamedTuple):
    """A column. `read` gives NaN for a run that has no such score."""

    title: str
    read: Callable[[fj.Run], float]
    is_share: bool = False


def final(name: str, split: str = "test") -> Score:
    """A score of the last model, a figure of the summary, a measured one, or else a metric of the last round."""

    def read(run: fj.Run) -> float:
        file = run.path / MEASURED
        measured = json.loads(file.read_text()) if file.exists() else {}
        found = run.summary.get(split, {})
        if split == "test":
            found = run.rows[-1] | run.summary | measured | found
        return math.nan if found.get(name) is None else found[name]

    return Score(name if split == "test" else f"{name}, {split}", read, _is_share(name))


def as_used(name: str, split: str = "test") -> Score:
    """A final score of the clients' own models, or of the global one where they have none."""

    def read(run: fj.Run) -> float:
        return final(f"{'personal' if run.summary['personalised'] else 'global'}_{name}", split).read(run)

    return final(name, split)._replace(read=read)


def at(name: str, round_: int) -> Score:
    """A metric after so many rounds."""
    return Score(f"{name}, round {round_}", lambda run: curve(run, name).get(round_, math.nan), _is_share(name))


def mean(name: str, last: float = 1.0) -> Score:
    """A metric's mean over this last share of the rounds."""

    def read(run: fj.Run) -> float:
        first = len(run.rows) - max(1, round(last * len(run.rows)))
        values = [value for round_, value in curve(run, name).items() if round_ > first]
        return np.mean(values) if values else math.nan

    return Score(f"{name}, mean" + f" of the last {100 * last:.3g}%" * (last < 1), read, _is_share(name))


def until(name: str, target: float, cost: str | None = None) -> Score:
    """The rounds, or the total of the metric `cost`, until a score reaches `target`; infinite if it never does."""

    def read(run: fj.Run) -> float:
        for round_, value in curve(run, name).items():
            if value < target if name.endswith("loss") else value >= target:
                return sum(row[cost] for row in run.rows[:round_]) if cost else round_
        return math.inf if curve(run, name) else math.nan

    return Score(f"{cost or 'rounds'} to {name} {target}", read)


def of_client(client: int, title: str) -> Score:
    return Score(title, lambda run: run.clients["test"]["accuracy"][client], is_share=True)


def curve(run: fj.Run, name: str) -> dict[int, float]:
    """A metric, by the rounds that have it."""
    return {row["round"]: row[name] for row in run.rows if row.get(name) is not None}


def table(runs: Mapping[str, Sequence[fj.Run]], scores: Sequence[str | Score]) -> str:
    """In Markdown, with shares in percent. A run that did not finish has no scores."""
    columns = [final(score) if isinstance(score, str) else score for score in scores]
    lines = [line("", *(column.title for column in columns)), "|---" * (1 + len(columns)) + "|"]
    for label, own in runs.items():
        finished = [run for run in own if run.summary["status"] in ("finished", "stopped")]
        failed = f" ({len(own) - len(finished)} of {len(own)} seeds did not finish)" * (finished != list(own))
        cells = [cell([column.read(run) for run in finished], column.is_share) for column in columns]
        lines.append(line(label + failed, *cells))
    return "\n".join(lines)


def cell(values: Sequence[float], is_share: bool = False) -> str:
    """The mean and the deviation over seeds. Where some are not finite, each seed's value."""
    numbers = np.array(values, float) * (100 if is_share else 1)
    if np.isnan(numbers).all():
        return ""
    if not np.isfinite(numbers).all():
        return ", ".join("never" if np.isinf(number) else f"{number:.4g}" for number in numbers)
    size = abs(numbers.mean())
    digits = 0 if size >= 1000 else 1 if is_share or size >= 10 else 3
    deviation = f" ± {numbers.std(ddof=1):,.{digits}f}" if np.ptp(numbers) else ""
    return f"{numbers.mean():,.{digits}f}{deviation}"


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _is_share(name: str) -> bool:
    return any(word in name for word in _SHARES)
