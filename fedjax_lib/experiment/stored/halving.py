"""Successive halving: at each of some rounds, the worse half of the trials leaves. This module must not import JAX.

A decision reads only the rounds up to its own, so a search that is resumed makes it again alike.
"""

import math
import statistics
from collections.abc import Sequence

from fedjax_lib.errors import unknown
from fedjax_lib.experiment.stored.json_files import Row, scalars
from fedjax_lib.experiment.stored.runs import StoredRun
from fedjax_lib.experiment.stored.scores import defined, higher_is_better, main_score_among

Trials = Sequence[Sequence[StoredRun]]
"""For each trial, a run for each seed. The first trial is the one to beat."""

LAST_EVALUATIONS = 3
_EARLIEST_RUNG = 5  # Fewer rounds than this say too little.


def rungs_for(rounds: int, every: int, start: int) -> list[int]:
    """The evaluated rounds at a quarter, a half and the whole of the way from `start`."""
    early = {every * math.ceil((start + (rounds - start) * share) / every) for share in (1 / 4, 1 / 2)}
    return [*sorted(rung for rung in early if start + _EARLIEST_RUNG <= rung < rounds), rounds]


def survivors(trials: Trials, rungs: Sequence[int], score: str | None) -> list[int]:
    """The trials that go on after `rungs`. The first always does, so that the winner has beaten it at full length."""
    alive = list(range(len(trials)))
    for rung in rungs:
        ranked = _ranked(trials, alive, rung, score)
        better_half = ranked[: math.ceil(len(alive) / 2)]
        alive = sorted(index for index in ranked if index in better_half or index == 0)
    return alive


def winner(trials: Trials, rungs: Sequence[int], score: str | None) -> int | None:
    """The best at the last rung; None if no trial got there on every seed."""
    return next(iter(_ranked(trials, survivors(trials, rungs[:-1], score), rungs[-1], score)), None)


def _ranked(trials: Trials, among: Sequence[int], rung: int, score: str | None) -> list[int]:
    """The best first, and the earlier of equals. One that failed on any seed is left out."""
    merits = {index: statistics.fmean(_merit(run, rung, score) for run in trials[index]) for index in among}
    return sorted((index for index in among if not math.isnan(merits[index])), key=lambda index: -merits[index])


def _merit(run: StoredRun, rung: int, score: str | None) -> float:
    """The mean of the last validation scores up to a round, signed so that higher is better. NaN if the run failed."""
    rows = [scalars(row) for row in run.rows if row["round"] <= rung]
    status = run.summary["status"]
    has_ended = status != "interrupted" and len(rows) == len(run.rows)
    if not rows or (status == "diverged" if has_ended else rows[-1]["round"] < rung):
        return math.nan
    name = score or _pooled_score(rows[-1], run.main_metric)
    if name not in rows[-1]:
        raise unknown("score", name, rows[-1])
    if has_ended and (status == "stopped" or "best_round" in run.summary):  # The model that it keeps is judged.
        values = [run.summary["validation"].get(name, rows[-1][name])]
    else:
        values = [row[name] for row in rows[len(rows) // 2 :] if name in row][-LAST_EVALUATIONS:]
    if None in values:
        return math.nan
    return statistics.fmean(values) * (1 if higher_is_better(name) else -1)


def _pooled_score(scores: Row, metric: str | None) -> str:
    """The main score, over all validation examples alike. In a mean over clients, those with two or three decide."""
    names = defined(scores)
    main = main_score_among(names, True, metric)
    pooled = main.removesuffix("_mean") + "_pooled"
    return pooled if pooled in names else main
