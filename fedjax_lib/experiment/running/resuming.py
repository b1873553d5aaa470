"""Where a run goes on from. Whatever would lose or mix results is refused here, before its folder changes."""

from typing import NamedTuple

from fedjax_lib.core.base.state import State
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, DamagedCheckpoint, Snapshot
from fedjax_lib.experiment.stored.folder import RunFolder
from fedjax_lib.experiment.stored.json_files import Row
from fedjax_lib.experiment.stored.origin import require_unedited


class Start(NamedTuple):
    """A state, the rows of metrics and of the clock that lead up to it, and the newer checkpoints that are damaged."""

    snapshot: Snapshot
    rows: list[Row]
    clock: list[Row]
    faults: list[DamagedCheckpoint]


def find_start(folder: RunFolder, checkpoints: Checkpoints, initial: State, config: Config) -> Start:
    """The newest whole checkpoint, or else `initial`."""
    if folder.metrics.is_file() and folder.metrics.stat().st_size:
        require_unedited(folder)
    summary = folder.read_summary()
    snapshot, faults = checkpoints.newest_whole(initial)
    anew = f"Its results are untouched. To train it again: fedjax-lib run {folder.config} rounds={config.rounds}"
    if snapshot is None and summary:
        lack = f"none of its checkpoints can be read ({faults[0].cause})" if faults else "it has no checkpoint"
        raise UsageError(
            f"The run in {folder.path} ended after {summary['rounds']} rounds and {lack}, so it cannot go on.\n{anew}"
        )
    if snapshot is None:
        return Start(Snapshot(initial, {}), [], [], faults)

    completed = int(snapshot.state.round)
    if (reached := max(completed, summary.get("rounds", 0))) > config.rounds:
        raise UsageError(f"rounds is {config.rounds}, but {reached} are already completed. It is the total: give more.")
    best = summary.get("best_round", completed)
    if config.stopping.patience is not None and best < completed and best not in checkpoints.rounds():
        raise UsageError(
            f"The checkpoint of round {best}, the best of the run in {folder.path}, is gone. Restore it, or go on "
            f"without that model, with stopping.patience=none.\n{anew}"
        )
    return Start(snapshot, folder.read_metrics(completed), folder.read_clock(completed), faults)
