"""The commands as Python functions. JAX is imported only inside them."""

import shutil
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import exits, launch
from fedjax_lib.experiment.config.request import Request, Tables, parse_overrides
from fedjax_lib.experiment.results import Run, Study, load
from fedjax_lib.experiment.running.callbacks import AnyCallback, as_callbacks
from fedjax_lib.experiment.stored import caveats
from fedjax_lib.experiment.stored.folder import Folder, PathLike, ReadOnlyFolder, RunFolder, fresh_path, local_path
from fedjax_lib.experiment.stored.plans import STUDY_FILE, StudyPlan

if TYPE_CHECKING:
    from fedjax_lib.experiment.studies.planning import Methods
    from fedjax_lib.experiment.studies.spaces import Vary

ConfigPart = PathLike | Mapping[str, object]
"""A recipe, a file, a "KEY=VALUE" or a dict of settings."""


class ResultWarning(UserWarning):
    """What went wrong in a run or a study, as the command line prints it."""


def run(
    *config: ConfigPart, out: PathLike | None = None, callbacks: Sequence[AnyCallback] = (), quiet: bool = False
) -> Run:
    """Train, and write a run folder, as `fedjax-lib run` does.

    Args:
        config: A recipe's name or a TOML file, if any; then settings, as "KEY=VALUE" texts or as dicts with dotted
            or nested keys. A factory of your own may stand for its name.
        out: A new folder; by default one under runs/.
        callbacks: Functions of a `Progress`, or `Callback`s, that are called at every evaluation.
        quiet: Prints nothing.
    """
    with launch.run_folder(out, Request.parse(config)) as folder:
        outcome = _execute_run(folder, {}, callbacks, quiet)
    return _result(folder, *outcome)


def sweep(
    *config: ConfigPart,
    vary: "Vary" = (),
    samples: int | None = None,
    seeds: int = 1,
    score: str | None = None,
    target: float | None = None,
    out: PathLike | None = None,
    callbacks: Sequence[AnyCallback] = (),
    quiet: bool = False,
) -> Study:
    """Try many settings, and choose the best on validation data, as `fedjax-lib sweep` does.

    Args:
        config: What all runs share, as for `run`.
        vary: For each key, a list of values or a range: "log:LOW:HIGH", "linear:LOW:HIGH" or "whole:LOW:HIGH",
            with ":COUNT" added for so many evenly spaced values.
        samples: Tries so many settings at random, in place of every combination.
        seeds: How many seeds each setting is run on, from `seed` up.
        score: The validation score to choose by. By default that of `metrics.main`.
        target: The level of that score to which rounds and bytes are counted.
        out: A new folder; by default one under runs/.
        callbacks: As for `run`. They are called for every run.
        quiet: Prints nothing.
    """
    folder = _unused(out, "sweep")
    request = Request.parse(config)
    from fedjax_lib.experiment.studies.planning import plan_sweep

    return _start_study(folder, plan_sweep(request, vary, samples, seeds, score, target), callbacks, quiet)


def compare(
    methods: "Methods",
    *config: ConfigPart,
    seeds: int = 3,
    tune: int | None = None,
    vary: "Vary" = (),
    score: str | None = None,
    target: float | None = None,
    out: PathLike | None = None,
    callbacks: Sequence[AnyCallback] = (),
    quiet: bool = False,
) -> Study:
    """Run several methods on the same partitions, initial models and cohorts, as `fedjax-lib compare` does.

    Args:
        methods: A list of names or factories. Settings for one alone follow its name, as in "fedprox algorithm.mu=1".
            A dict gives each a label of your own.
        config: What all share, as for `run`. A method's key goes to those methods that take it.
        seeds: How many seeds each is run on, from `seed` up.
        tune: First tries so many settings of each method on validation data, its defaults among them.
        vary: What is tuned, as for `sweep`. By default what each method declares with `tunable`.
        score: The score to tune and rank by. By default that of `metrics.main`.
        target: The level of that score to which rounds and bytes are counted.
        out: A new folder; by default one under runs/.
        callbacks: As for `run`. They are called for every run.
        quiet: Prints nothing.
    """
    folder = _unused(out, "compare")
    request = Request.parse(config)
    from fedjax_lib.experiment.studies.planning import plan_comparison

    return _start_study(folder, plan_comparison(methods, request, vary, tune, seeds, score, target), callbacks, quiet)


def resume(
    path: PathLike, *changes: ConfigPart, callbacks: Sequence[AnyCallback] = (), quiet: bool = False
) -> Run | Study:
    """Continue a run, a sweep or a comparison, as `fedjax-lib resume` does.

    Args:
        path: Its folder.
        changes: For a run, settings as for `run`, such as a larger total of `rounds`.
        callbacks: As for `run`.
        quiet: Prints nothing.
    """
    path = local_path(path)
    if not (path / STUDY_FILE).is_file():
        with launch.run_folder(path, None) as folder:
            outcome = _execute_run(folder, parse_overrides(changes), callbacks, quiet)
        return _result(folder, *outcome)
    if changes:
        raise UsageError(f"A sweep or a comparison resumes as it was planned; got {changes[0]!r}. Start a new one.")
    launch.refuse_study_on_several()
    with Folder(path).locked():
        return _execute_study(path, StudyPlan.read(path), as_callbacks(callbacks), quiet, resumes=True)


def report(
    *paths: PathLike, out: PathLike | None = None, score: str | None = None, target: float | None = None
) -> Path:
    """Write one report for any folders, as `fedjax-lib report` does, and return its page.

    Args:
        paths: Runs, sweeps, comparisons, or folders of them. Beside others, a sweep gives only its best setting.
        out: The report's folder. By default that of a single run or study, or else a new one under runs/.
        score: The score to rank by. By default that of `metrics.main`.
        target: The level of that score to which rounds and bytes are counted.
    """
    out = out and local_path(out)
    found = [each for path in paths for each in _found_in(local_path(path))]
    if not found:
        raise UsageError("Name the folders to report on, as in: fedjax-lib report runs/first runs/second")
    alone = len(found) == 1 and score is None and target is None
    folder = Path(out) if out else found[0].path if alone else fresh_path("report")
    is_taken = (folder / STUDY_FILE).exists() or RunFolder(folder).is_begun
    if folder.is_file() or (is_taken and not (alone and folder.samefile(found[0].path))):
        raise UsageError(f"{folder} is a file, or holds another run's report. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    if alone:
        return found[0].write_report(folder)
    from fedjax_lib.experiment.report import grouped, write_report

    runs = list({run.path.resolve(): run for each in found for run in _runs_to_show(each)}.values())
    if not runs:
        raise UsageError("None of these runs has completed a round yet.")
    title = f"{len(runs)} runs" if len({run.label for run in runs}) > 1 else runs[0].label
    write_report(grouped(runs), folder, title=title, score=score, target=target)
    return folder / "report.html"


def console_of(quiet: bool) -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=quiet)


def _execute_run(folder: RunFolder, changes: Tables, callbacks: Sequence[AnyCallback], quiet: bool) -> tuple[str, bool]:
    """How the run ended, and whether a signal came. One that comes in the last round must still end the caller."""
    silent = isinstance(folder, ReadOnlyFolder)
    stop = threading.Event()
    callbacks = [] if silent else as_callbacks(callbacks)
    from fedjax_lib.experiment.running.runner import execute

    return execute(folder, changes, console_of(quiet or silent), callbacks, stop), stop.is_set()


def _result(folder: RunFolder, ending: str, signalled: bool) -> Run:
    if signalled:
        raise KeyboardInterrupt(f"Stopped and saved. Continue with fj.resume({str(folder.path)!r}).")
    result = Run(folder.path)
    for caveat in caveats.of_run(result):
        warnings.warn(f"{folder.path}: {caveat}", ResultWarning, stacklevel=3)
    return result


def _unused(out: PathLike | None, name: str) -> Folder:
    folder = Folder(fresh_path(name) if out is None else local_path(out))
    launch.refuse_study_on_several()
    folder.refuse_if_used()
    return folder


def _start_study(folder: Folder, plan: StudyPlan, callbacks: Sequence[AnyCallback], quiet: bool) -> Study:
    callbacks = as_callbacks(callbacks)
    existed = folder.path.exists()
    with folder.claimed():
        folder.write_json(folder.path / STUDY_FILE, plan.stored(), owner_only=plan.is_private)
        try:
            return _execute_study(folder.path, plan, callbacks, quiet)
        except Exception as error:
            if not isinstance(error, OSError) and not any(
                file.stat().st_size for file in folder.path.rglob("metrics.jsonl")
            ):
                for part in ("runs", "tuning"):
                    shutil.rmtree(folder.path / part, ignore_errors=True)
                folder.give_back([folder.path / STUDY_FILE], keep_folder=existed)
            raise


def _execute_study(
    path: Path, plan: StudyPlan, callbacks: Sequence[AnyCallback], quiet: bool, resumes: bool = False
) -> Study:
    from fedjax_lib.experiment.running.runner import load_report_meanwhile
    from fedjax_lib.experiment.studies.scheduling import run_study

    if draws := plan.request.settings.get("output.report", True):
        load_report_meanwhile()
    try:
        with exits.advising(launch.how_to_resume(path)):
            refusals = run_study(path, plan, console_of(quiet), callbacks, resumes=resumes)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Stopped. {launch.how_to_resume(path)}") from None
    study = Study(path)
    if study.kind == "sweep" and study.best is not None:
        _write_best(study, study.best)
    if study.runs and draws:
        study.write_report()
    if lines := caveats.of_groups(study.runs):
        warnings.warn("\n".join([f"{path}:", *lines]), ResultWarning, stacklevel=3 if resumes else 4)
    if refusals:
        more = f"\n{len(refusals) - 1} more were refused too." if len(refusals) > 1 else ""
        raise UsageError(f"{refusals[0]}{more}" + (f"\nThe results of the others are in {path}." if study.runs else ""))
    return study


def _write_best(study: Study, best: str) -> None:
    """A best.toml that is no run's config has been edited, and stays."""
    file = study.path / "best.toml"
    configs = {label: RunFolder(runs[0].path).config.read_bytes() for label, runs in study.runs.items()}
    if not file.exists() or file.read_bytes() in configs.values():
        Folder(study.path).write(file, configs[best])


def _found_in(path: Path) -> list[Run | Study]:
    if (path / STUDY_FILE).is_file() or RunFolder(path).config.is_file():
        return [load(path)]
    inside = sorted({file.parent for name in (STUDY_FILE, "config.toml") for file in path.glob(f"*/{name}")})
    return [load(each) for each in inside or [path]]


def _runs_to_show(found: Run | Study) -> list[Run]:
    if isinstance(found, Run):
        return [found] if found.rows else []
    if found.kind == "sweep":
        return found.runs.get(found.best or "", [])
    return [run for runs in found.runs.values() for run in runs]
