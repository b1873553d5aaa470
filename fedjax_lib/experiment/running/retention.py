"""Which states a run keeps: the latest few and, where it chooses a model, the best."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.placement.memory import device_memory
from fedjax_lib.core.placement.storage import HostTable
from fedjax_lib.experiment import multihost
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.running.stopping import EarlyStopping
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, Snapshot

_SHARE_OF_MEMORY = 1 / 8


class Retention:
    """Saving takes longer than a round, so the best state waits in memory for the next checkpoint if there is room."""

    def __init__(
        self, checkpoints: Checkpoints, saved: Iterable[int], experiment: Experiment, stopping: EarlyStopping
    ) -> None:
        self._checkpoints = checkpoints
        self._experiment = experiment
        self._stopping = stopping
        self._saved = set(saved)
        self._waiting: dict[int, Snapshot] = {}

    @property
    def best_round(self) -> int | None:
        """Of the best evaluation whose state is kept."""
        return self._stopping.best_round(self._saved | self._waiting.keys())

    def would_choose(self, round_: int) -> bool:
        """Whether that round was evaluated, and beats all that are kept."""
        return self._stopping.best_round({*self._saved, *self._waiting, round_}) == round_

    def has_room_for(self, state: State) -> bool:
        if isinstance(state.clients, HostTable):
            return False
        room = _SHARE_OF_MEMORY * device_memory(self._experiment.execution.mesh)
        return not any(multihost.all_max(trees.size_in_bytes(state.replace(frozen=None)) > room))

    def hold(self, best: Snapshot) -> None:
        """The next rounds reuse the state's memory, but for the frozen part, so this takes a copy."""
        copy = jax.tree.map(jnp.copy, best.state.replace(frozen=None)).replace(frozen=best.state.frozen)
        self._waiting = {int(copy.round): best._replace(state=copy)}

    def save(self, latest: Snapshot) -> None:
        """Save the best state and then the latest, and only then delete the oldest."""
        completed = int(latest.state.round)
        waiting = {} if self.would_choose(completed) else self._waiting
        for round_, snapshot in (waiting | {completed: latest}).items():
            self._checkpoints.save(snapshot)
            self._saved.add(round_)
        self._waiting = {}
        newest = sorted(self._saved)[-self._experiment.config.checkpoint.keep :]
        # A run that resumes from any of these must find the best state up to there.
        best = {self._stopping.best_round([each for each in self._saved if each <= round_]) for round_ in newest}
        oldest = self._saved - best - set(newest)
        self._checkpoints.delete(oldest)
        self._saved -= oldest

    def best_state(self) -> State:
        """For a run that has ended, and so has saved it."""
        assert self.best_round is not None
        return self._checkpoints.load(self.best_round, self._experiment.init()).state
