"""Time the few ways of running a round that no count can rank, and take the fastest."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fedjax_lib.core.base.platforms import device_of, path_for
from fedjax_lib.core.kernels import Strategy
from fedjax_lib.core.placement.chunk_width import has_convolutions
from fedjax_lib.datasets.files import cache_folder
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import multihost
from fedjax_lib.experiment.building.assemble import LONGEST_CALL, Experiment, reassemble
from fedjax_lib.experiment.building.hyperparameters import without_reals
from fedjax_lib.experiment.config.schema import Config

_LONG_RUN_SECONDS = 120  # Each further candidate must be compiled, which a shorter run does not win back.
_FEWEST_ROUNDS = 20
_TIMING_SECONDS = 0.3
_NOT_THE_ROUND = {"seed", "rounds", "evaluation", "metrics", "checkpoint", "stopping", "output"}


class Candidate(NamedTuple):
    """Keys of `execution`. A width of None is the widest that fits."""

    convolution: Strategy
    chunk_width: int | None

    def __str__(self) -> str:
        return f"convolution={self.convolution} chunk_width={self.chunk_width or 'widest'}"


def autotuned(experiment: Experiment, asked: Config, say: Callable[[str], None]) -> Experiment:
    """`experiment` with its fastest settings, if it is to be tuned. `asked` is its config as the user gave it.

    A run that resumes has its chunk width in its config, and so keeps what it chose.
    """
    keys = asked.execution
    device = device_of(experiment.execution.mesh)
    by_default = path_for(device) == "accelerator" and asked.rounds >= _FEWEST_ROUNDS
    if keys.chunk_width is not None or not (by_default if keys.autotune is None else keys.autotune):
        return experiment
    first, *others = candidates = _candidates(experiment)
    timings = _Timings(_cache_file(experiment, device.device_kind))

    @cache
    def built(candidate: Candidate) -> Experiment:
        return experiment if candidate is first else reassemble(experiment, **candidate._asdict())

    def seconds(candidate: Candidate) -> float:
        return timings.of(str(candidate), lambda: seconds_a_round(built(candidate)))

    if not others or not (keys.autotune or seconds(first) * asked.rounds > _LONG_RUN_SECONDS):
        return experiment
    say(f"Choosing the fastest of {len(candidates)} ways to run a round (execution.autotune).")
    return built(min(candidates, key=seconds))


def seconds_a_round(experiment: Experiment) -> float:
    """From rounds that are thrown away; infinite if they do not fit in memory."""

    def timed(rounds: int) -> float:
        state = jax.block_until_ready(experiment.init())
        started = time.perf_counter()
        jax.block_until_ready(experiment.play(state, rounds))
        return multihost.all_max(time.perf_counter() - started)[0] / rounds

    try:
        timed(1)  # Compiles.
        return timed(min(math.ceil(_TIMING_SECONDS / timed(1)), LONGEST_CALL, experiment.config.rounds))
    except (UsageError, jax.errors.JaxRuntimeError):  # Any other fault shows again in the run itself.
        return math.inf


def _candidates(experiment: Experiment) -> list[Candidate]:
    """The default first."""
    keys = experiment.config.execution
    train = experiment.data.train
    width = keys.chunk_width or 1
    candidates = [Candidate(keys.convolution, None)]
    if has_convolutions(experiment.algorithm.task, experiment.data):
        # Side by side, clients' convolutions are grouped ones, or else products of patches. Alone they are ordinary.
        if keys.convolution == "auto":
            candidates.append(Candidate("patches", None))
        if width > 1:
            candidates.append(Candidate(keys.convolution, 1))
    if width >= 8 and train.largest * experiment.data.num_clients > 2 * train.num_examples:
        candidates.append(Candidate(keys.convolution, width // 4))  # A chunk waits for its largest client.
    return candidates


class _Timings:
    """Seconds a round, which are measured once on a machine. Of several processes, the first keeps them."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._seconds: dict[str, float] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # They are then measured again.
            self._seconds = {name: float(value) for name, value in json.loads(file.read_text()).items()}

    def of(self, name: str, measure: Callable[[], float]) -> float:
        (seconds,) = multihost.all_max(self._seconds.get(name, 0) if multihost.is_primary() else 0)
        if seconds > 0:
            return seconds
        self._seconds[name] = seconds = measure()
        if multihost.is_primary():
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(json.dumps({name: x for name, x in self._seconds.items() if x < math.inf}))
        return seconds


def _cache_file(experiment: Experiment, device_kind: str) -> Path:
    """One for all the runs whose rounds do the same work on the same devices."""
    config = without_reals(experiment.config).model_dump(serialize_as_any=True, exclude=_NOT_THE_ROUND)
    del config["execution"]["autotune"]
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(experiment.data)]
    identity = json.dumps([device_kind, jax.__version__, metadata.version("fedjax-lib"), shapes, config], default=str)
    return cache_folder() / "timings" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
