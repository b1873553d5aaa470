"""One run while it is played: what falls due, what it writes, and when it ends."""

import enum
from collections.abc import Callable, Sequence
from functools import cache

from fedjax_lib.core.diagnostics import forgetting
from fedjax_lib.core.program import History
from fedjax_lib.core.state import State
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import team
from fedjax_lib.experiment.building.assemble import Experiment, Scores, summary_scores
from fedjax_lib.experiment.config.validation import to_toml
from fedjax_lib.experiment.running.audience import Audience
from fedjax_lib.experiment.running.callbacks import AnyCallback
from fedjax_lib.experiment.running.journals import Journals
from fedjax_lib.experiment.running.stopping import Watch
from fedjax_lib.experiment.running.summary import describe_clients, summarise
from fedjax_lib.experiment.stored.checkpoints import Checkpoints
from fedjax_lib.experiment.stored.folder import Row, RunFolder, read_lines
from fedjax_lib.experiment.stored.trained import save_model


class Ending(enum.StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    DIVERGED = "diverged"
    INTERRUPTED = "interrupted"


class Recorder:
    """Keeps a run's folder in step with its training. Whoever plays the rounds calls it."""

    def __init__(self, folder: RunFolder, experiment: Experiment, callbacks: Sequence[AnyCallback] = ()) -> None:
        self.folder, self.experiment, self.config = folder, experiment, experiment.config
        self.played, self.latest = 0, Row()
        self.ending: Ending | None = None
        self._audience = Audience(folder.path, experiment, callbacks)
        self._checkpoints, self._watch = Checkpoints(folder.checkpoints, experiment), Watch(experiment)
        self._scored_every, self._seconds = self.config.evaluation.every or 1, 0.0
        self._recalls = list[Row]()

    def begin(self, warn: Callable[[str], None]) -> State:
        """The latest saved state, or else the first. The folder is wound back to it."""
        folder, total = self.folder, self.config.rounds
        state = self._checkpoints.restore(self.experiment.init(), warn)
        if (played := int(state.round)) > total:
            raise UsageError(f"rounds is {total}, but {played} are already played. It is the total: give more.")
        due = [row for row in folder.read_metrics()[:played] if row["round"] % self._scored_every == 0]
        verdicts = [self._watch.says_stop(row) for row in due if _is_scored(row)]
        self.played, self._recalls = played, [row for row in due if "forgetting" in row]
        self._seconds = max((row["seconds"] for row in read_lines(folder.clock) if row["round"] <= played), default=0)
        if played == total or any(verdicts[-1:]):
            self.ending = Ending.FINISHED if played == total else Ending.STOPPED

        team.wait()  # Everyone has read the folder before it changes.
        folder.write_config(to_toml(self.config))
        if (encoding := self.experiment.data.about.encoding) is not None:
            folder.write(folder.encoding, encoding.to_json())
        if self.ending is None:
            folder.remove(folder.summary)
        folder.rewind(played)
        self._journals = Journals(folder, self.experiment.algorithm, state)
        return state

    @property
    def rounds_until_due(self) -> int:
        """How many rounds may be played before something must be scored or saved; 0 once the run has ended."""
        until = (every - self.played % every for every in (self._scored_every, self.config.checkpoint.every))
        return 0 if self.ending else min(self.config.rounds - self.played, *until, *[1] * bool(self._journals))

    def record(
        self, history: History, seconds: float, state: Callable[[], State], scores: Callable[[], Scores], halt: bool
    ) -> None:
        """Take in some more rounds. `state` and `scores` are called only if needed, and `halt` is the user's wish."""
        columns = {name: column.tolist() for name, column in history.items()}
        rows = [_row(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]
        self.played, self._seconds, self.latest = self.played + len(rows), self._seconds + seconds, rows[-1]
        self._audience.add(rows)
        state, last, stop = cache(state), self.played == self.config.rounds, False
        if scored := last or self.played % self._scored_every == 0:
            self._score(rows[-1], state(), scores())
            stop = self._watch.says_stop(rows[-1])
        diverged = any(columns["diverged"])
        due = last or halt or stop or self.played % self.config.checkpoint.every == 0
        self.folder.append_metrics(rows, durable=due)
        if self._journals:
            self._journals.append(state(), durable=due or scored)
        if scored or due:
            self.folder.append(self.folder.clock, [{"round": self.played, "seconds": round(self._seconds, 4)}])
        if due and not diverged:
            self._checkpoints.save(state())
        if scored and self._audience.show(self.played, state, end=False):
            stop = True
            if not due and not diverged:
                self.folder.append_metrics([], durable=True)
                self._checkpoints.save(state())
        endings = {Ending.DIVERGED: diverged, Ending.FINISHED: last, Ending.STOPPED: stop, Ending.INTERRUPTED: halt}
        self.ending = next((ending for ending, holds in endings.items() if holds), None)

    def close(self, state: State, scores: Callable[[str], Scores]) -> None:
        """Write what belongs to the end of a run. `scores` gives those of a split."""
        experiment, folder = self.experiment, self.folder
        if self.ending is not Ending.INTERRUPTED:
            by_split = {split: scores(split) for split in experiment.held_out_splits}
            save_model(folder, experiment, state)
            folder.write_json(folder.clients, describe_clients(experiment, by_split), indent=None)
            folder.write_summary(summarise(experiment, state, by_split, folder.read_metrics(), str(self.ending)))
        self._audience.show(self.played, lambda: state, end=True)

    def _score(self, row: Row, state: State, scores: Scores) -> None:
        row |= summary_scores(scores) | self.experiment.algorithm.report(state, self.experiment.data)
        if self.config.metrics.forgetting:
            self._recalls.append(row)
            recall = {name: [each[name] for each in self._recalls] for name in row if "_recall_" in name}
            row["forgetting"] = float(forgetting(recall)[-1])


def _is_scored(row: Row) -> bool:
    return any(name.startswith(("global_", "personal_")) for name in row)


def _row(metrics: Row) -> Row:
    """The round first. Without a reply there was no training loss, though the state holds a zero."""
    empty = metrics["replies"] == 0
    return {"round": metrics["round"]} | {
        name: None if empty and name.endswith("train_loss") else value for name, value in metrics.items()
    }
