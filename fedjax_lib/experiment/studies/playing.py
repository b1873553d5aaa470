"""Play the runs of a sweep or a comparison: relatives together, in groups that fit memory, and the rest in turn."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from fedjax_lib.core import trees
from fedjax_lib.core.capacity import device_memory
from fedjax_lib.core.state import State
from fedjax_lib.core.width import client_footprint
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.assemble import Experiment, assemble
from fedjax_lib.experiment.building.federation import Federations
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.running.callbacks import AnyCallback
from fedjax_lib.experiment.running.players import can_share, kinship, players_for, side_by_side
from fedjax_lib.experiment.running.progress import Bar
from fedjax_lib.experiment.running.recorder import Recorder
from fedjax_lib.experiment.running.runner import start_jax, train
from fedjax_lib.experiment.stored.folder import Folder, RunFolder
from fedjax_lib.experiment.stored.results import Study
from fedjax_lib.experiment.studies.plans import STUDY_FILE, Plan

_MOST_TOGETHER = 64
_SHARE_OF_MEMORY = 1 / 8  # States are held one by one, stacked, and as a call's results.


def play_study(path: Path, plan: Plan, console: Console, callbacks: Sequence[AnyCallback] = ()) -> list[str]:
    """Play whatever has not ended, tuning first. Returns why any run was refused; Ctrl-C saves and is raised."""
    return _Study(console, callbacks, threading.Event()).play(path, plan)


class _Study:
    def __init__(self, console: Console, callbacks: Sequence[AnyCallback], stop: threading.Event) -> None:
        self._console, self._callbacks, self._stop, self._federations = console, callbacks, stop, Federations()

    def play(self, path: Path, plan: Plan) -> list[str]:
        refusals = []
        for inner, tuning in plan.tuning_plans(path):
            inner.mkdir(parents=True, exist_ok=True)
            Folder(inner).write_json(inner / STUDY_FILE, tuning.stored())
            refusals += self.play(inner, tuning)
        families, rounds = collections.defaultdict(list), 0
        for folder, request in _unfinished(path, plan):
            config = validate(request)
            families[kinship(config)].append((folder, request))
            rounds += config.rounds
        if families:
            count, total = sum(map(len, families.values())), len(plan.groups) * len(plan.seeds)
            self._console.print(f"{plan.title}: {count} of {total} runs to play")
        with Bar(self._console, rounds) as bar:
            for family in map(collections.deque, families.values()):
                while family:
                    refusals += self._play_some(family, bar)
        return refusals

    def _play_some(self, family: collections.deque[tuple[RunFolder, Request]], bar: Bar) -> list[str]:
        """Take as many runs from `family` as fit, and play them. One that is refused does not hold up the others."""
        recorders, states, refusals, share = list[Recorder](), list[State](), list[str](), 0.0
        with contextlib.ExitStack() as locks:
            while family and len(recorders) < _MOST_TOGETHER and share < _SHARE_OF_MEMORY:
                folder, request = family.popleft()
                with _noting(refusals, folder):
                    config = validate(request)
                    start_jax(config, self._console, saved=folder.config.exists())
                    recorder = Recorder(folder, assemble(config, self._federations), self._callbacks)
                    folder.path.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(folder.locked())
                    states.append(recorder.begin(self._console.print))
                    share += _share_of_memory(recorder.experiment, states[-1], [each.experiment for each in recorders])
                    recorders.append(recorder)
            for indices, player in players_for([each.experiment for each in recorders], states):
                playing = [recorders[index] for index in indices]
                bar.advance_by(sum(each.played for each in playing))
                with _noting(refusals, playing[0].folder):
                    train(playing, player, bar, self._stop)
                if self._stop.is_set():
                    raise KeyboardInterrupt
                bar.advance_by(sum(each.config.rounds - each.played for each in playing))
        return refusals


def _unfinished(path: Path, plan: Plan) -> Iterator[tuple[RunFolder, Request]]:
    for seed in plan.seeds:
        for index, group in enumerate(plan.groups):
            if (folder := RunFolder(plan.run_path(path, index, seed))).summary.exists():
                continue
            if folder.is_begun:
                yield folder, folder.read_request()
                continue
            chosen = Study(plan.tuning_path(path, index, seed)).best_settings if group.trials else {}
            # If every trial diverged, the untuned settings stand in, and the report says so.
            yield folder, plan.request.overridden(group.settings | (chosen or {}) | {"seed": seed})


def _share_of_memory(experiment: Experiment, state: State, others: Sequence[Experiment]) -> float:
    """What one more run needs of a device. One that cannot share a program takes it all."""
    if not can_share(experiment):
        return 1.0
    data, keys = experiment.data, experiment.config
    size = trees.size_in_bytes(state) + trees.size_in_bytes(data) * all(other.data is not data for other in others)
    if side_by_side():
        rows = data.train.largest if keys.cohort.batch_size == "full" else keys.cohort.batch_size
        size += (keys.execution.chunk_width or 1) * client_footprint(experiment.algorithm.task, data, rows) // 4
    return size / device_memory(experiment.execution.mesh)


@contextlib.contextmanager
def _noting(refusals: list[str], folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        refusals.append(f"{folder.path}: {error}")
