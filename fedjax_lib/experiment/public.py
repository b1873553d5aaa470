"""The names that `fedjax_lib` exports for whole experiments."""

from fedjax_lib.experiment.api import compare, report, resume, run, sweep
from fedjax_lib.experiment.results import Run, Study, load
from fedjax_lib.experiment.running.callbacks import Callback, Progress
from fedjax_lib.experiment.running.trackers import TensorBoard, WandB

__all__ = [
    "Callback",
    "Progress",
    "Run",
    "Study",
    "TensorBoard",
    "WandB",
    "compare",
    "load",
    "report",
    "resume",
    "run",
    "sweep",
]
