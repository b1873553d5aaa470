"""The files and the code that a study reads, which must stay the same until its last run."""

import dataclasses
from pathlib import Path
from typing import Any

from fedjax_lib.datasets.parties import files_in
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.assemble import sha256
from fedjax_lib.experiment.config.request import Tables, flattened, nested
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.origin import digests_of
from fedjax_lib.experiment.stored.results import Run
from fedjax_lib.experiment.studies.builder import Builder
from fedjax_lib.experiment.studies.plans import Group, Plan

_PATH_KEYS = ("data.path", "data.test", "algorithm.edges")
_ADVICE = "Restore it, or start a new study. The runs that were played stay as they are."


def pinned(plan: Plan, builder: Builder) -> Plan:
    """`plan` with whole paths, so that it resumes from any folder, and with hashes of its data and its code."""
    base, overrides = (nested(_whole_paths(flattened(each))) for each in (plan.request.base, plan.request.overrides))
    request, groups = dataclasses.replace(plan.request, base=base, overrides=overrides), list[Group]()
    hashed, data_sha256 = None, ""
    for group in plan.groups:
        settings, trials = _whole_paths(group.settings), list(map(_whole_paths, group.trials))
        if (data := builder.federation(request.overridden(settings))[1]) is not hashed:
            hashed, data_sha256 = data, sha256(data.splits())
        groups.append(dataclasses.replace(group, settings=settings, trials=trials, data_sha256=data_sha256))
    plan = dataclasses.replace(plan, request=request, groups=groups)
    return dataclasses.replace(plan, digests=_digests(plan))


def refuse_if_changed(path: Path, plan: Plan, builder: Builder) -> None:
    """A run checks only its own inputs, so one that has not begun would take whatever is there now."""
    if changed := [name for name, digest in _digests(plan).items() if plan.digests.get(name, digest) != digest]:
        raise UsageError(f"{changed[-1]} has changed since {path} began. {_ADVICE}")
    by_hash = {
        group.data_sha256 or Run(plan.run_path(path, index, plan.seeds[0])).summary.get("data_sha256"): group
        for index, group in enumerate(plan.groups)
    }
    for before, group in by_hash.items():
        request = plan.request.overridden(group.settings)
        if before and sha256(builder.federation(request)[1].splits()) != before:
            raise UsageError(f"The data of {validate(request).data_title} has changed since {path} began. {_ADVICE}")


def _digests(plan: Plan) -> dict[str, str]:
    shared = flattened(plan.request.base) | flattened(plan.request.overrides)
    configs = (shared | group.settings | trial for group in plan.groups for trial in ({}, *group.trials))
    # Numbers name no code, so a sweep over them reads its code once.
    distinct = {repr([value for value in each.values() if isinstance(value, str | list)]): each for each in configs}
    return {name: digest for settings in distinct.values() for name, digest in digests_of(settings).items()}


def _whole_paths(settings: Tables) -> Tables:
    def whole(key: str, value: Any) -> Any:
        # What is no file here may be anything to a user's own factory.
        if key == "data.paths" and all(file.exists() for file in files_in(value)):
            return [str(file.absolute()) for file in files_in(value)]
        if key in _PATH_KEYS and isinstance(value, str) and value and (file := Path(value).expanduser()).exists():
            return str(file.absolute())
        return value

    return {key: whole(key, value) for key, value in settings.items()}
