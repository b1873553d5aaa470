"""Execute the runs of a sweep or a comparison: like ones together, in batches that fit memory, and the rest in turn."""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from rich.console import Console

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.placement.chunk_width import client_footprint
from fedjax_lib.core.placement.memory import device_memory
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.building.federation import Federations
from fedjax_lib.experiment.config.request import Request, Tables
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.results import Study
from fedjax_lib.experiment.running.callbacks import AnyCallback
from fedjax_lib.experiment.running.executors import can_share, executors_for, program_key, uses_vmap
from fedjax_lib.experiment.running.progress import Bar
from fedjax_lib.experiment.running.runner import prepare, start_jax
from fedjax_lib.experiment.stored.folder import Folder, RunFolder
from fedjax_lib.experiment.stored.halving import survivors
from fedjax_lib.experiment.stored.plans import STUDY_FILE, StudyPlan
from fedjax_lib.experiment.studies.batches import PausableRun, RunBatch
from fedjax_lib.experiment.studies.builder import Builder
from fedjax_lib.experiment.studies.inputs import refuse_changed_start, refuse_if_changed

_LARGEST_BATCH = 64
_SHARE_OF_MEMORY = 1 / 8  # States are held one by one, stacked, and as a call's results.

Pending = tuple[RunFolder, Request]
RunQueue = collections.deque[Pending]


def run_study(
    path: Path, plan: StudyPlan, console: Console, callbacks: Sequence[AnyCallback] = (), *, resumes: bool = False
) -> list[str]:
    """Run whatever has not ended, tuning first. Returns why any run was refused; Ctrl-C saves and is raised."""
    study = _Scheduler(console, callbacks, plan.digests)
    if resumes and not _is_over(path, plan):
        refuse_if_changed(path, plan, Builder(study.federations))
    study.run(path, plan)
    return list(dict.fromkeys(study.refusals))


class _Scheduler:
    def __init__(self, console: Console, callbacks: Sequence[AnyCallback], digests: dict[str, str]) -> None:
        self._digests = digests
        self._console = console
        self._callbacks = callbacks
        self._stop = threading.Event()
        self.federations = Federations()
        self.refusals = list[str]()
        self._noted = set[str]()

    def run(self, path: Path, plan: StudyPlan) -> None:
        chosen = {
            (index, seed): self._tune(path, plan, index, seed)
            for index in range(len(plan.groups))
            for seed in plan.choosing_seeds
        }
        batches = list[RunBatch]()  # Those that were loaded last stay in memory, in case the next rung needs no others.
        with contextlib.ExitStack() as held:
            for rung, until in enumerate([*plan.rungs[:-1], None]):
                if pending := list(_pending(path, plan, rung, until, chosen)):
                    count = f"{len(pending)} of {len(plan.groups) * len(plan.seeds)}"
                    self._console.print(
                        f"{plan.title}: {count} runs to train" + (f" to round {until}" if until else "")
                    )
                    self._run_until(until, pending, batches, held)

    def _run_until(
        self, until: int | None, pending: Sequence[Pending], batches: list[RunBatch], held: contextlib.ExitStack
    ) -> None:
        """If `batches` lack any of the runs, they are let go by closing `held`, and others take their place."""
        queues: dict[Hashable, RunQueue] = collections.defaultdict(RunQueue)
        rounds = 0
        for folder, request in pending:
            config = validate(request)
            queues[program_key(config)].append((folder, request))
            rounds += until or config.rounds
        paths = {folder.path for folder, _ in pending}
        with Bar(self._console, rounds) as bar:
            if paths <= {member.folder.path for batch in batches for member in batch.members}:
                self._run_batches(batches, paths, until, bar)
                return
            for queue in queues.values():
                while queue:
                    batches.clear()
                    held.close()
                    batches += self._load(queue, held)
                    self._run_batches(batches, paths, until, bar)

    def _tune(self, path: Path, plan: StudyPlan, group: int, seed: int) -> Tables:
        """What a group's searches choose. If every trial fails, the untuned settings stand in, and the notes say so."""
        chosen = Tables()
        builder = Builder(self.federations)
        for inner, trials in plan.searches(path, group, seed).items():
            search = plan.search(group, seed, [chosen | trial for trial in trials])
            if chosen:  # Each trial was checked only beside the defaults.
                sound = [each.settings for each in search.groups if builder.accepts(search.request, each.settings)]
                search = plan.search(group, seed, sound)
            inner.mkdir(parents=True, exist_ok=True)
            Folder(inner).write_json(inner / STUDY_FILE, search.stored())
            self.run(inner, search)
            chosen = Study(inner).best_settings or {}
        return chosen

    def _load(self, queue: RunQueue, held: contextlib.ExitStack) -> list[RunBatch]:
        """Take as many runs from `queue` as fit. One that is refused does not hold up the others."""
        members = list[PausableRun]()
        states = list[State]()
        share = 0.0
        while queue and len(members) < _LARGEST_BATCH and share < _SHARE_OF_MEMORY:
            folder, request = queue.popleft()
            with _noting(self.refusals, folder):
                config = validate(request)
                start_jax(config, self._console, saved=folder.config.exists())
                if not folder.is_begun:
                    refuse_changed_start(config, self._digests)
                folder.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(folder.locked())
                member = PausableRun(folder, prepare(config, folder, self._console, self.federations), self._callbacks)
                held.callback(member.release)
                states.append(member.begin(self._console.print))
                share += _share_of_memory(member.experiment, states[-1], [each.experiment for each in members])
                members.append(member)
                self._show_notes(member.notes)
        executors = executors_for([each.experiment for each in members], states)
        return [RunBatch([members[index] for index in indices], executor) for indices, executor in executors]

    def _run_batches(self, batches: list[RunBatch], paths: set[Path], until: int | None, bar: Bar) -> None:
        for batch in batches:
            with _noting(self.refusals, batch.members[0].folder):
                batch.run(paths, until, bar, self._stop)
            if self._stop.is_set():
                raise KeyboardInterrupt

    def _show_notes(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self._console.print(f"Note: {note}")


def _is_over(path: Path, plan: StudyPlan) -> bool:
    return all(RunFolder(run.path).summary.exists() for runs in plan.runs(path) for run in runs)


def _pending(
    path: Path, plan: StudyPlan, rung: int, until: int | None, chosen: dict[tuple[int, int], Tables]
) -> Iterator[Pending]:
    """The runs that are still in after so many rungs, and have yet to reach the next, or their end."""
    runs = plan.runs(path)
    alive = survivors(runs, plan.rungs[:rung], plan.score)
    for place, seed in enumerate(plan.seeds):
        for index in alive:
            folder = RunFolder(plan.run_path(path, index, seed))
            if folder.summary.exists() or (until and len(runs[index][place].rows) >= until):
                continue
            if folder.is_begun:
                yield folder, folder.read_request()
            else:
                tuned = chosen[index, seed if plan.tunes_each_seed else plan.seeds[0]]
                yield folder, plan.request.overridden(plan.groups[index].settings | tuned | {"seed": seed})


def _share_of_memory(experiment: Experiment, state: State, others: Sequence[Experiment]) -> float:
    """What one more run needs of a device. One that cannot share a program takes it all."""
    if not can_share(experiment):
        return 1.0
    data = experiment.data
    keys = experiment.config
    size = trees.size_in_bytes(state) + trees.size_in_bytes(data) * all(other.data is not data for other in others)
    if uses_vmap():
        rows = data.train.largest if keys.cohort.batch_size == "full" else keys.cohort.batch_size
        size += (keys.execution.chunk_width or 1) * client_footprint(experiment.algorithm.task, data, rows) // 4
    return size / device_memory(experiment.execution.mesh)


@contextlib.contextmanager
def _noting(refusals: list[str], folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        refusals.append(f"{folder.path}: {error}")
