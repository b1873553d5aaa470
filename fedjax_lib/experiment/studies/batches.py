"""Runs of a study that are in memory together. They can wait at a round, and go on without compiling again."""

import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from fedjax_lib.core.base.state import State
from fedjax_lib.core.simulation.program import History
from fedjax_lib.experiment.building.assemble import Scores
from fedjax_lib.experiment.running.executors import Executor
from fedjax_lib.experiment.running.progress import Bar
from fedjax_lib.experiment.running.recorder import Ending, Recorder
from fedjax_lib.experiment.running.runner import train


class PausableRun(Recorder):
    """A run that trains up to a given round. There it saves as on Ctrl-C, so that it can be dropped or resumed."""

    _until = 0
    _closing: Callable[[], None] | None = None
    _is_closed = False

    def go_on(self, until: int | None) -> None:
        """Let it train to this round, or to its end."""
        self._until = until or self.config.rounds
        if self.ending is Ending.INTERRUPTED:
            self.ending = None
            self._closing = None

    @property
    def rounds_left(self) -> int:
        return max(min(self._until, self.config.rounds) - self.completed, 0)

    @property
    def rounds_until_due(self) -> int:
        return min(super().rounds_until_due, self.rounds_left)

    def record(
        self, history: History, seconds: float, state: Callable[[], State], scores: Callable[[], Scores], halt: bool
    ) -> None:
        super().record(history, seconds, state, scores, halt or len(history["round"]) == self.rounds_left)

    def close(self, state: State, scores: Callable[[str], Scores]) -> None:
        """The callbacks of one that only waits must not hear of an end, so that is put off until its release."""
        if self.ending is not None and not self._is_closed:
            self._closing = partial(super().close, state, scores)
            if self.ending is not Ending.INTERRUPTED:
                self.release()

    def release(self) -> None:
        closing = self._closing
        self._closing = None
        self._is_closed = True
        if closing is not None:
            closing()


class RunBatch:
    """The members that one executor holds."""

    def __init__(self, members: Sequence[PausableRun], executor: Executor) -> None:
        self.members = members
        self._executor = executor

    def run(self, paths: Collection[Path], until: int | None, bar: Bar, stop: threading.Event) -> None:
        """Run the members in these folders to a round, or to their ends."""
        training = [member for member in self.members if member.folder.path in paths]
        for member in training:
            member.go_on(until)
        if training:
            bar.advance_by(sum(member.completed for member in training))
            train(self.members, self._executor, bar, stop)
            bar.advance_by(0 if stop.is_set() else sum(member.rounds_left for member in training))
