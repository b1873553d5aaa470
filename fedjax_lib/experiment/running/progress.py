"""How far training has come."""

import time

from rich import progress
from rich.console import Console

_SECONDS_A_LOG_LINE = 10.0


class Bar(progress.Progress):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, console: Console, total: int, completed: int = 0) -> None:
        super().__init__(
            "round",
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            "{task.description}",
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=4,
        )
        self._bar = self.add_task("compiling", total=total, completed=completed)
        self._logged_at = time.monotonic()

    def advance_by(self, rounds: int, text: str = "") -> None:
        """Without a text, the last one stays."""
        task = self.tasks[0]
        self.update(self._bar, advance=rounds, description=text or task.description.replace("compiling", ""))
        if not self.console.is_terminal and time.monotonic() - self._logged_at > _SECONDS_A_LOG_LINE:
            self._logged_at = time.monotonic()
            left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            self.console.print(f"round {task.completed}/{task.total}{left}: {task.description}".rstrip(": "))
