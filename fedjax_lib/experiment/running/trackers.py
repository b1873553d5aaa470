"""Callbacks that hand a run's metrics to TensorBoard and to Weights & Biases. This module must not import JAX."""

import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from fedjax_lib.errors import UsageError, from_extra
from fedjax_lib.experiment.running.callbacks import Callback, Progress
from fedjax_lib.experiment.stored.folder import RunFolder
from fedjax_lib.experiment.stored.json_files import Row, damaged, scalars
from fedjax_lib.experiment.stored.plans import STUDY_FILE
from fedjax_lib.experiment.stored.runs import StoredRun
from fedjax_lib.experiment.stored.scores import is_shown_if_private

if TYPE_CHECKING:
    import tensorboardX
    import wandb

# Of a private run W&B gets no console output, which has notes on the data, and nothing of the machine or its load.
_PRIVATE_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
}


class TensorBoard(Callback):
    """Writes every metric to the folder `tensorboard` of each run. It needs the extra "tensorboard"."""

    def __init__(self) -> None:
        self._library = from_extra("tensorboardX", "tensorboard")
        self._writers: dict[Path, tensorboardX.SummaryWriter] = {}

    def on_evaluation(self, progress: Progress) -> None:
        if not progress.rows:
            return
        if progress.path not in self._writers:
            # Purging hides the rounds that a resumed run executes a second time.
            # Files are named by the second, so without a suffix a quick resume would overwrite the last one.
            folder = str(progress.path / "tensorboard")
            first = progress.rows[0]["round"]
            self._writers[progress.path] = self._library.SummaryWriter(
                folder, purge_step=first, flush_secs=10, filename_suffix=f".{first:010}"
            )
        for row in progress.rows:
            for name, value in scalars(row).items():
                if name != "round" and value is not None:
                    self._writers[progress.path].add_scalar(name, float(value), row["round"])

    def on_end(self, progress: Progress) -> None:
        self.on_evaluation(progress)
        if (writer := self._writers.pop(progress.path, None)) is not None:
            writer.close()


class WandB(Callback):
    """Sends each run's config and metrics to a run of Weights & Biases, and to the same one after a resume.

    Of a private run it sends only the curves that the report shows. They go at its end, because W&B notes when each
    row comes, and a round's duration tells of who was in it. It needs the extra "wandb".

    Args:
        options: For `wandb.init`, such as `project`, `entity` or `tags`. W&B's environment variables hold too.
    """

    def __init__(self, **options: object) -> None:
        if fixed := sorted(options.keys() & {"id", "resume", "reinit", "config", "settings"}):
            raise UsageError(f"WandB sets {fixed[0]} itself, for each run. Leave it out.")
        self._library = from_extra("wandb", "wandb")
        self._options = options
        self._runs: dict[Path, wandb.Run] = {}
        self._first_steps: dict[Path, int] = {}

    def on_evaluation(self, progress: Progress) -> None:
        if not progress.algorithm.is_private:
            self._send(progress)

    def on_end(self, progress: Progress) -> None:
        self._send(progress)
        self._runs.pop(progress.path).finish()

    def _send(self, progress: Progress) -> None:
        is_private = progress.algorithm.is_private
        rows = progress.rows
        if progress.path not in self._runs:
            stored = StoredRun(progress.path)
            self._runs[progress.path] = self._open(stored, is_private)
            self._first_steps[progress.path] = self._runs[progress.path].step
            rows = stored.rows  # With those of earlier rounds, which W&B may lack.
        run = self._runs[progress.path]
        for row in rows:
            # W&B keeps the rounds that a resumed run repeats.
            if row["round"] >= self._first_steps[progress.path] and (figures := _figures(row, is_private)):
                run.log(figures, step=row["round"], commit=True)

    def _open(self, stored: StoredRun, is_private: bool) -> "wandb.Run":
        study = stored.path.parent.parent
        group = study.name if (study / STUDY_FILE).is_file() else None
        options = {"name": stored.path.name, "group": group, "dir": stored.path} | self._options
        try:
            return self._library.init(
                id=_wandb_id(RunFolder(stored.path)),
                resume="allow",
                reinit="create_new",  # The runs of a study are open together, and the caller may have one too.
                config=stored.config,
                settings=self._library.Settings(**_PRIVATE_SETTINGS) if is_private else None,
                **options,
            )
        except self._library.Error as error:
            raise UsageError(
                f"Weights & Biases refused the run: {error}\nLog in with `wandb login`, or set WANDB_MODE=offline. "
                f"Then: fedjax-lib resume {stored.path}"
            ) from None


def _figures(row: Row, is_private: bool) -> Row:
    row = scalars(row)
    names = filter(is_shown_if_private, row) if is_private else row
    return {name: row[name] for name in names if name != "round" and row[name] is not None}


def _wandb_id(folder: RunFolder) -> str:
    file = folder.path / "wandb-id.txt"
    if not file.is_file():
        folder.write(file, secrets.token_hex(8) + "\n")
    name = file.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[\w-]+", name):
        raise damaged(file, "it holds no id of a W&B run")
    return name
