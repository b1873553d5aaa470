"""Where a run goes on from. Whatever would lose or mix results is refused here, before its folder changes."""

from typing import NamedTuple

from fedjax_lib.core.base.state import State
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, DamagedCheckpoint, Snapshot
from fedjax_lib.experiment.stored.folder import RunFolder
from fedjax_lib.experiment.stored.json_files import Row
from fedjax_lib.experiment.stored.origin import StartRecord, recorded_start, require_unedited
from fedjax_lib.experiment.stored.warm_start import WarmStart


class Start(NamedTuple):
    """A state, the rows of metrics and of the clock that lead up to it, and the newer checkpoints that are damaged."""

    snapshot: Snapshot
    rows: list[Row]
    clock: list[Row]
    faults: list[DamagedCheckpoint]
    warm: StartRecord | None


def find_start(folder: RunFolder, checkpoints: Checkpoints, experiment: Experiment) -> Start:
    """The newest whole checkpoint, or else the first state."""
    config = experiment.config
    if folder.metrics.is_file() and folder.metrics.stat().st_size:
        require_unedited(folder)
    summary = folder.read_summary()
    snapshot, faults = checkpoints.newest_whole(experiment.init()) if checkpoints.rounds() else (None, [])
    anew = f"Its results are untouched. To train it again: fedjax-lib run {folder.config} rounds={config.rounds}"
    if snapshot is None and summary:
        lack = f"none of its checkpoints can be read ({faults[0].cause})" if faults else "it has no checkpoint"
        raise UsageError(
            f"The run in {folder.path} ended after {summary['rounds']} rounds and {lack}, so it cannot go on.\n{anew}"
        )
    if snapshot is None:
        state, warm = _first_state(folder, experiment)
        return Start(Snapshot(state, {}), [], [], faults, warm)

    completed = int(snapshot.state.round)
    if (reached := max(completed, summary.get("rounds", 0))) > config.rounds:
        raise UsageError(f"rounds is {config.rounds}, but {reached} are already completed. It is the total: give more.")
    best = summary.get("best_round", completed)
    if config.stopping.patience is not None and best < completed and best not in checkpoints.rounds():
        raise UsageError(
            f"The checkpoint of round {best}, the best of the run in {folder.path}, is gone. Restore it, or go on "
            f"without that model, with stopping.patience=none.\n{anew}"
        )
    return Start(snapshot, folder.read_metrics(completed), folder.read_clock(completed), faults, recorded_start(folder))


def _first_state(folder: RunFolder, experiment: Experiment) -> tuple[State, StartRecord | None]:
    if (path := experiment.config.model.start_from) is None:
        return experiment.init(), None
    start = WarmStart(path)
    params = start.params_for(experiment.algorithm, experiment.plain_data, experiment.key)
    record = start.record(experiment.config, experiment.plain_data)
    if (before := recorded_start(folder)) is not None and before.sha256 != record.sha256:
        raise UsageError(
            f"{path} has changed since the run in {folder.path} started from it, and that run has no checkpoint yet. "
            f"Restore it, or start a new run: fedjax-lib run {folder.config}"
        )
    return experiment.init(params), record
