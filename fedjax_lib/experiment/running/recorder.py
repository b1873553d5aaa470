"""One run while it is played: what falls due, what it writes, and when it ends."""

import enum
import tomllib
from collections.abc import Callable, Sequence
from functools import cache, partial

from fedjax_lib.core.base.state import State
from fedjax_lib.core.evaluation.metrics import forgetting
from fedjax_lib.core.simulation.program import History
from fedjax_lib.experiment import team
from fedjax_lib.experiment.building.assemble import Experiment, Scores, summary_scores
from fedjax_lib.experiment.config.validation import to_toml
from fedjax_lib.experiment.running.audience import Audience
from fedjax_lib.experiment.running.callbacks import AnyCallback
from fedjax_lib.experiment.running.divergence import ALARMING, DIVERGED, HOPELESS, LossWatch
from fedjax_lib.experiment.running.journals import Journals
from fedjax_lib.experiment.running.keeping import Keeper
from fedjax_lib.experiment.running.resuming import find_start
from fedjax_lib.experiment.running.stopping import Watch
from fedjax_lib.experiment.running.summary import Outcome, describe_clients, final_figures, summarise
from fedjax_lib.experiment.running.troubles import has_diverged, troubles
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, Snapshot
from fedjax_lib.experiment.stored.folder import Row, RunFolder
from fedjax_lib.experiment.stored.origin import record_origin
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
        self._checkpoints = Checkpoints(folder.checkpoints, experiment)
        self._watch = Watch(experiment)
        self._losses = LossWatch(experiment)
        self._is_finite = True
        self._scored_every, self._seconds = self.config.evaluation.every or 1, 0.0
        self._recalls = list[Row]()

    def begin(self, warn: Callable[[str], None]) -> State:
        """The latest saved state, or else the first. The folder is wound back to it."""
        folder, experiment = self.folder, self.experiment
        start = find_start(folder, self._checkpoints, experiment.init(), self.config)
        self._journals = Journals(folder, experiment.algorithm, start.snapshot)
        self._recall(start.rows)
        self._seconds = max((row["seconds"] for row in start.clock), default=0)

        team.wait()  # Everyone has read the folder before it changes.
        for fault in start.faults:
            warn(self._checkpoints.set_aside(fault))
        folder.write_config(text := to_toml(self.config))
        record_origin(folder, tomllib.loads(text))
        if (encoding := experiment.data.about.encoding) is not None:
            folder.write(folder.encoding, encoding.to_json())
        if self.ending is None:
            folder.remove(folder.summary)
        folder.rewind(start.rows, start.clock, owner_only=experiment.algorithm.is_private)  # They show who was drawn.
        self._journals.rewind()
        saved = [round_ for round_ in self._checkpoints.rounds() if round_ <= self.played]
        self._keeper = Keeper(self._checkpoints, saved, experiment, self._watch)
        return start.snapshot.state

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
        state, last = cache(state), self.played == self.config.rounds
        self._is_finite = not any(map(has_diverged, rows))
        diverged, stop = not self._is_finite, False
        if scored := last or self.played % self._scored_every == 0:
            self._score(rows[-1], state(), scores())
            stop = self._watch.says_stop(rows[-1])
            diverged = diverged or self._is_hopeless(state())
        is_best = self._keeper.would_choose(self.played)
        due = last or halt or stop or self.played % self.config.checkpoint.every == 0
        due = due or (is_best and not self._keeper.has_room_for(state()))

        self.folder.append_metrics(rows, durable=due)
        if self._journals:
            self._journals.append(state(), durable=due or scored)
        if scored or due:
            self.folder.append(self.folder.clock, [{"round": self.played, "seconds": round(self._seconds, 4)}])
        if due and not diverged:
            self._keeper.save(self._snapshot(state()))
        elif is_best and not diverged:
            self._keeper.hold(self._snapshot(state()))

        if scored and self._audience.show(self.played, state, end=False):
            stop = True
            if not due and not diverged:
                self.folder.append_metrics([], durable=True)
                self._keeper.save(self._snapshot(state()))
        endings = {Ending.DIVERGED: diverged, Ending.FINISHED: last, Ending.STOPPED: stop, Ending.INTERRUPTED: halt}
        self.ending = next((ending for ending, holds in endings.items() if holds), None)

    def close(self, state: State, scores: Callable[[str], Scores]) -> None:
        """Write what belongs to the end of a run. `scores` gives those of a split."""
        experiment, folder = self.experiment, self.folder
        if self.ending is not Ending.INTERRUPTED:
            outcome = self._outcome(state, scores)
            save_model(folder, experiment, outcome.kept)
            folder.write_json(folder.clients, describe_clients(experiment, outcome.by_split), indent=None)
            folder.write_summary(summarise(experiment, outcome))
        self._audience.show(self.played, lambda: state, end=True)

    def _recall(self, rows: list[Row]) -> None:
        """Take in the rounds that were played before."""
        evaluations = list(filter(_is_scored, rows))
        due = [row for row in evaluations if row["round"] % self._scored_every == 0]
        verdicts = [self._watch.says_stop(row) for row in due]
        self._watch.rank(evaluations)
        for row in evaluations:
            self._losses.see(row)
        self.played, self._recalls = len(rows), [row for row in due if "forgetting" in row]
        self.latest = rows[-1] if rows else {}
        if self.played == self.config.rounds:
            self.ending = Ending.FINISHED
        elif any(verdicts[-1:]):
            self.ending = Ending.STOPPED

    def _score(self, row: Row, state: State, scores: Scores) -> None:
        row |= summary_scores(scores) | self.experiment.algorithm.report(state, self.experiment.data)
        if self.config.metrics.forgetting:
            self._recalls.append(row)
            recall = {name: [each[name] for each in self._recalls] for name in row if "_recall_" in name}
            row["forgetting"] = float(forgetting(recall)[-1])
        self._watch.rank([row])
        self._losses.see(row)

    def _snapshot(self, state: State) -> Snapshot:
        return Snapshot(state, self._journals.digests)

    def _is_hopeless(self, state: State) -> bool:
        if self.experiment.algorithm.is_private:  # The round of such an end would come from the data, without noise.
            return False
        return self._losses.blow_up(self.played, state, HOPELESS, partial(self.experiment.evaluate, state)) is not None

    def _outcome(self, last: State, scores: Callable[[str], Scores]) -> Outcome:
        """Choose the run's model, and judge it."""
        rows = self.folder.read_metrics(self.played) if team.leads() else [self.latest]  # Only process 0 writes.
        kept = last
        best = None if self.ending is Ending.DIVERGED else self._keeper.best_round
        if best not in (None, self.played):
            kept = self._keeper.best_state()
            scores = partial(self.experiment.evaluate, kept)
        by_split = {split: scores(split) for split in self.experiment.held_out_splits}
        blow_up = self._losses.blow_up(best or self.played, kept, ALARMING, scores) if self._is_finite else None
        if blow_up is not None and blow_up.exceeds(DIVERGED):
            self.ending = Ending.DIVERGED
        sentences = list(troubles(rows, blow_up, self.experiment.algorithm.is_private))
        if best is not None and best != (lost := self._watch.best_round()):
            sentences.append(f"The model is that of round {best}. Round {lost} scored better, but was not kept.")
        figures = final_figures(self.experiment, last, kept)
        return Outcome(str(self.ending), self.played, kept, best, by_split, figures, rows, sentences)


def _is_scored(row: Row) -> bool:
    """A method's own figures of a round, such as "personal_train_loss", are no scores."""
    return any(name.startswith("global_") or (name.startswith("personal_") and name.endswith("_mean")) for name in row)


def _row(metrics: Row) -> Row:
    """The round first. Without a reply there was no training loss, though the state holds a zero."""
    empty = metrics["replies"] == 0
    return {"round": metrics["round"]} | {
        name: None if empty and name.endswith("train_loss") else value for name, value in metrics.items()
    }
