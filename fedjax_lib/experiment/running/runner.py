"""Play experiments, from their latest checkpoints to their last rounds."""

import importlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
from rich.console import Console

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import team
from fedjax_lib.experiment.backends import start_backends
from fedjax_lib.experiment.building.assemble import LONGEST_CALL, Experiment, assemble
from fedjax_lib.experiment.config.request import Tables, flattened
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.exits import stop_requests
from fedjax_lib.experiment.programs import keep_programs
from fedjax_lib.experiment.running.autotuning import autotuned
from fedjax_lib.experiment.running.callbacks import AnyCallback
from fedjax_lib.experiment.running.players import Alone, Player
from fedjax_lib.experiment.running.progress import Bar
from fedjax_lib.experiment.running.recorder import Ending, Recorder
from fedjax_lib.experiment.stored.folder import RunFolder
from fedjax_lib.experiment.stored.keys import keyed
from fedjax_lib.experiment.stored.origin import CHANGEABLE
from fedjax_lib.experiment.stored.results import Run
from fedjax_lib.experiment.stored.scores import headline

_SECONDS_A_CALL = 1.0  # Bounds how long Ctrl-C and the progress bar wait.


def play(
    folder: RunFolder,
    changes: Tables,
    console: Console,
    callbacks: Sequence[AnyCallback] = (),
    stop: threading.Event | None = None,
) -> Ending:
    """Run until the end, an early stop, a divergence or Ctrl-C, and return which it was. Ctrl-C also sets `stop`."""
    config = _read_config(folder, changes)
    start_jax(config, console, saved=folder.config.exists() and "execution" not in changes)
    experiment = autotuned(keyed(assemble(config), folder, console.print), config, console.print)
    if draws := config.output.report and team.leads():
        load_report_meanwhile()
    recorder = Recorder(folder, experiment, callbacks)
    player = Alone(experiment, recorder.begin(console.print))
    console.print(_introduction(experiment) + (f", from round {recorder.played}" if recorder.played else ""))
    for note in experiment.data.about.notes:
        console.print(f"Note: {note}")
    with Bar(console, config.rounds, recorder.played) as bar:
        train([recorder], player, bar, stop or threading.Event())
    if draws:
        Run(folder.path).write_report()
    assert recorder.ending is not None
    return recorder.ending


def train(recorders: Sequence[Recorder], player: Player, bar: Bar, stop: threading.Event) -> None:
    """Play until each of `recorders`, whose states `player` holds, has ended."""
    if not all(recorder.ending for recorder in recorders):
        player.compile()  # The runs' clocks leave this out.
    team.wait()
    with stop_requests(stop):  # Until here there was nothing to save, and so no reason to put off a signal.
        _play_and_record(recorders, player, bar, stop)
        if any(team.largest(stop.is_set())):
            stop.set()


def _play_and_record(recorders: Sequence[Recorder], player: Player, bar: Bar, stop: threading.Event) -> None:
    keys, pace = recorders[0].config.evaluation, 1
    while any(rounds := [min(pace, recorder.rounds_until_due) for recorder in recorders]):
        started = time.perf_counter()
        histories = player.play(rounds)
        seconds, halt = team.largest(time.perf_counter() - started, stop.is_set())
        pace = int(min(LONGEST_CALL, 1 + _SECONDS_A_CALL * max(rounds) / seconds))
        scores = cache(partial(player.evaluate, keys.split or "test", keys.clients))
        for index, recorder in enumerate(recorders):
            if rounds[index]:
                share, state = seconds * rounds[index] / sum(rounds), partial(player.state, index)
                recorder.record(histories[index], share, state, partial(_own, scores, index), bool(halt))
        bar.advance_by(sum(rounds), headline(recorders[0].latest) if len(recorders) == 1 else "")
    final_scores = cache(player.evaluate)
    for index, recorder in enumerate(recorders):
        recorder.close(player.state(index), partial(_own, final_scores, index))


def start_jax(config: Config, console: Console, saved: bool = False) -> None:
    """Keep compiled programs, and use every core, unless the caller has arranged otherwise."""
    keep_programs()
    start_backends(config.execution.devices)
    if saved and (config.execution.devices or 0) > jax.device_count():
        console.print(f"The run had {config.execution.devices} devices, and has fewer now. Rounding will differ.")
        config.execution.devices = None


def load_report_meanwhile() -> None:
    """Matplotlib takes seconds to load for the first time, so it loads while the compiler works."""
    ThreadPoolExecutor(1).submit(importlib.import_module, "fedjax_lib.experiment.report")


def _own(of_all: Any, index: int, *arguments: Any) -> Any:
    return of_all(*arguments)[index]


def _introduction(experiment: Experiment) -> str:
    config, (kind, rate) = experiment.config, experiment.drawing[0].law
    # A Poisson cohort has many more places than clients.
    turnout = f"about {round(rate * experiment.data.participants, 1):g}" if kind == "poisson" else config.cohort.size
    subject = f"{config.algorithm.name} with {config.model.name} on {config.data_title}"
    clients = experiment.data.num_clients
    return subject + f": {clients} clients ({config.partition.name}), {turnout} a round" * (clients > 1)


def _read_config(folder: RunFolder, changes: Tables) -> Config:
    request, asked = folder.read_request(), flattened(changes)
    fixed = sorted(set(changes) - set(CHANGEABLE))
    # Curves that changed their split midway would mislead.
    if (split := flattened(request.base).get("evaluation.split")) and asked.get("evaluation.split", split) != split:
        fixed.append("evaluation.split")
    if fixed:
        raise UsageError(
            f"A run's {fixed[0]} cannot change when it resumes; only these can: {', '.join(CHANGEABLE)}.\n"
            f"For other settings start a new run: fedjax-lib run {folder.config} KEY=VALUE"
        )
    return validate(request.overridden(changes))
