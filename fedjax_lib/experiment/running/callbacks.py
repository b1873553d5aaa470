"""Code of the user's own that is called while a run trains. This module must not import JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.stored.json_files import Row

if TYPE_CHECKING:
    from fedjax_lib.core.base.state import State
    from fedjax_lib.core.data import FederatedData
    from fedjax_lib.core.round.algorithm import Algorithm


@dataclasses.dataclass(eq=False)
class Progress:
    """What a callback is told. It may gain fields.

    Attributes:
        path: The run's folder, which tells the runs of a sweep apart.
        round: The number of rounds completed.
        rows: The rows of metrics since the last call. At an evaluation, the last has the scores.
        members: With `output.members`, a record for each member of those rounds.
        algorithm: The method.
        data: The federation. With several processes it is whole, and not sharded.
    """

    path: Path
    round: int
    rows: list[Row]
    algorithm: "Algorithm" = dataclasses.field(repr=False)
    data: "FederatedData" = dataclasses.field(repr=False)
    _copy_state: "Callable[[], State] | None" = dataclasses.field(repr=False)
    members: list[Row] = dataclasses.field(default_factory=list, repr=False)
    _stopping: bool = dataclasses.field(default=False, repr=False)

    @cached_property
    def state(self) -> "State":
        """A copy of the state, which is made only if it is asked for during the call. It is whole on this process."""
        if self._copy_state is None:
            raise UsageError("Training has moved on. Read progress.state during the call, and keep that.")
        return self._copy_state()

    def stop(self) -> None:
        """End this run here, with a checkpoint and a summary."""
        self._stopping = True


class Callback:
    """Override either method. A plain function of a `Progress` serves as `on_evaluation`."""

    def on_evaluation(self, progress: Progress) -> None:
        """Called after every evaluation."""

    def on_end(self, progress: Progress) -> None:
        """Called once when the run ends, diverges or is interrupted, with the rows not yet shown, if any."""


AnyCallback = Callback | Callable[[Progress], object]


def as_callbacks(given: Sequence[AnyCallback | type]) -> list[AnyCallback]:
    """Callbacks and functions as they are, and an instance of each class."""
    if isinstance(given, list | tuple):
        callbacks = [each() if isinstance(each, type) else each for each in given]
        if all(isinstance(each, Callback) or callable(each) for each in callbacks):
            return callbacks
    raise UsageError(f"callbacks must be a list of functions or of fj.Callback; got {given!r:.60}.")


def notify(callbacks: Sequence[AnyCallback], progress: Progress, *, end: bool) -> bool:
    """Call each of them, and return whether one asked for a stop."""
    for callback in callbacks:
        if isinstance(callback, Callback):
            (callback.on_end if end else callback.on_evaluation)(progress)
        elif not end:
            callback(progress)
    progress._copy_state = None
    return progress._stopping
