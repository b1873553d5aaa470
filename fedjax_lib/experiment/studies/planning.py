"""From what a user asks of `sweep` or `compare` to a plan. Every setting is checked before any is run."""

import dataclasses
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from fedjax_lib.core.base import checks
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.config import catalogue
from fedjax_lib.experiment.config.request import Request, Tables, as_toml, flattened, parse_overrides
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.config.validation import section_model, validate
from fedjax_lib.experiment.stored.plans import StudyPlan, Variant, label_of
from fedjax_lib.experiment.studies.builder import Builder
from fedjax_lib.experiment.studies.inputs import pinned
from fedjax_lib.experiment.studies.spaces import Axis, Vary, parse_axes, points
from fedjax_lib.experiment.studies.trials import with_trials

T = TypeVar("T")
Methods = Sequence[object] | Mapping[str, object]
"""Names, each perhaps followed by settings of its own, or factories; or a dict from labels to those or to settings."""

_VALIDATION_SHARE = 0.2
_TUNING_SEEDS = 3
_EVALUATIONS_OF_A_TRIAL = 20
_MOST_ROUNDS_ALL_SCORED = 200
_MOST = {"seeds": 1000, "tune": 1000}
_MOST_RUNS = 10_000
_ONE_SPLIT = (
    "All seeds share one division into clients and test rows, so that nothing is chosen on any seed's test rows. "
    "Their spread is that of training alone."
)


def plan_sweep(
    request: Request, vary: Vary, samples: int | None, seeds: int, score: str | None, target: float | None
) -> StudyPlan:
    _check_counts(seeds=seeds, samples=samples, target=target)
    axes = parse_axes(vary)
    builder = Builder()
    if not axes and seeds == 1:
        raise UsageError("Say what to sweep, as in --vary algorithm.learning_rate=0.01,0.1 or --seeds 5.")
    shared, request = _without_method_keys(request, axes)
    seed = validate(request).seed
    drawn = points(axes, samples, seed)
    _check_size(len(drawn) * seeds)
    tried = _where_taken(request, shared, drawn)
    groups = list({label_of(own): Variant(label_of(own), taken | own) for taken, own in tried}.values())
    first = request.overridden(groups[0].settings)
    if flattened(request.overrides).get("evaluation.split", "validation") != "validation" or "evaluation.split" in axes:
        raise UsageError("A sweep chooses on validation data alone. Leave evaluation.split out.")
    validating = _validating(first, builder)
    notes = list[str]()
    if "partition.validation" in validating:
        notes.append(f"{_VALIDATION_SHARE:.0%} of the training examples are set aside for validation.")
    request = request.overridden(validating)
    configs, algorithms = zip(*(builder.build(request.overridden(group.settings)) for group in groups), strict=True)
    if len(groups) > 1 and seeds > 1 and _test_rows_follow_the_seed(configs):
        request = request.overridden({"partition.split_seed": seed})
        notes.append(_ONE_SPLIT)
    if target is not None:
        request = _scoring_every_round(request, configs)
    title = (
        f"Sweep of {'methods' if 'algorithm.name' in axes else configs[0].algorithm.name} on {configs[0].data_title}"
    )
    plan = StudyPlan("sweep", title, request, groups, _seeds(seed, seeds), score, target, notes)
    return pinned(plan, builder, algorithms)


def plan_comparison(
    methods: Methods,
    request: Request,
    vary: Vary,
    tune: int | None,
    seeds: int,
    score: str | None,
    target: float | None,
) -> StudyPlan:
    _check_counts(seeds=seeds, tune=tune, target=target)
    by_label = _settings_by_label(methods)
    axes = parse_axes(vary)
    builder = Builder()
    notes = list[str]()
    _check_size(len(by_label) * (seeds + (tune or 0) * _TUNING_SEEDS))
    if axes and tune is None:
        raise UsageError("--vary needs --tune N, the number of settings that each method may try.")
    if "algorithm.name" in {*flattened(request.overrides), *axes}:
        raise UsageError("Name the methods first, as in `compare fedavg scaffold`, and leave algorithm.name out.")
    shared, request = _without_method_keys(request, {key: None for own in by_label.values() for key in own})
    settled = [taken | own for taken, own in _where_taken(request, shared, by_label.values())]
    groups = list[Variant]()
    configs = list[Config]()
    own_cohorts = dict[str, str]()
    algorithms = list[Algorithm]()
    for label, settings in zip(by_label, settled, strict=True):
        config, algorithm = builder.build(request.overridden(settings))
        if (sampler := algorithm.last_stage.sampler) is not None:
            own_cohorts[label] = sampler.name
            settings |= {"sampler.name": "default"} | ({"cohort.size": "none"} if sampler.size else {})
        elif algorithm.is_private:
            own_cohorts[label] = "for its privacy"
        groups.append(Variant(label, settings))
        configs.append(config)
        algorithms.append(algorithm)
    if len({own_cohorts.get(label) for label in by_label}) > 1:
        notes += [f"{label} draws its own cohorts ({name})." for label, name in own_cohorts.items()]
    title = f"{', '.join(by_label) if len(groups) < 6 else f'{len(groups)} methods'} on {config.data_title}"
    plan = StudyPlan("comparison", title, request, groups, _seeds(config.seed, seeds), score, target, notes)
    if tune is not None:
        spaces = [taken if axes else None for taken, _ in _where_taken(request, axes, by_label.values())]
        plan = _tuned(plan, configs, spaces, tune, builder)
    if target is not None or max(each.rounds for each in configs) <= _MOST_ROUNDS_ALL_SCORED:
        plan = dataclasses.replace(plan, request=_scoring_every_round(plan.request, configs))
    return pinned(plan, builder, algorithms)


def _tuned(
    plan: StudyPlan, configs: Sequence[Config], spaces: Sequence[dict[str, Axis] | None], count: int, builder: Builder
) -> StudyPlan:
    """`plan` with so many trials for each method: in the space that it declares, where `spaces` has None."""
    request = plan.request
    notes = list(plan.notes)
    groups = list[Variant]()
    if _test_rows_follow_the_seed(configs):
        request = request.overridden({"partition.split_seed": plan.seeds[0]})
        notes += [_ONE_SPLIT] if plan.seeds[1:] else []
    tuning = _validating(request.overridden(plan.groups[0].settings), builder)
    if _may_choose_evaluations(configs):
        tuning["evaluation.every"] = max(1, min(each.rounds for each in configs) // _EVALUATIONS_OF_A_TRIAL)
    for group, space in zip(plan.groups, spaces, strict=True):
        tuned, own_notes = with_trials(group, request.overridden(group.settings | tuning), space, count, builder)
        groups.append(tuned)
        notes += own_notes
    seeds = _seeds(plan.seeds[0], _TUNING_SEEDS)
    return dataclasses.replace(plan, request=request, groups=groups, notes=notes, tuning=tuning, tuning_seeds=seeds)


def _test_rows_follow_the_seed(configs: Sequence[Config]) -> bool:
    return any(config.partition.test and config.partition.split_seed is None for config in configs)


def _may_choose_evaluations(configs: Sequence[Config]) -> bool:
    """Patience counts evaluations, so more of them would stop a run sooner."""
    return all(config.evaluation.every is None and config.stopping.patience is None for config in configs)


def _scoring_every_round(request: Request, configs: Sequence[Config]) -> Request:
    """So that the rounds to a target are exact."""
    return request.overridden({"evaluation.every": 1}) if _may_choose_evaluations(configs) else request


def _seeds(first: int, count: int) -> list[int]:
    validate(Request({"seed": first + count - 1}, {}))
    return list(range(first, first + count))


def _check_counts(target: float | None, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            checks.count(name, count)
            if count > _MOST.get(name, count):
                raise UsageError(f"{name} must be at most {_MOST[name]:,}; got {count:,}.")
    if target is not None:
        checks.number("target", target)


def _check_size(runs: int) -> None:
    if runs > _MOST_RUNS:
        raise UsageError(f"That is {runs:,} runs, and the most is {_MOST_RUNS:,}. Ask for fewer settings or seeds.")


def _settings_by_label(methods: Methods) -> dict[str, Tables]:
    def settings_of(method: object) -> Tables:
        if isinstance(method, Mapping):
            return flattened(parse_overrides([method]))
        name, *own = shlex.split(method) or [""] if isinstance(method, str) else [as_toml("methods", method)]
        return {"algorithm.name": name, **flattened(parse_overrides(own))}

    if isinstance(methods, Mapping):
        by_label = {str(label): settings_of(method) for label, method in methods.items()}
    else:
        listed = list(map(settings_of, methods.split() if isinstance(methods, str) else methods))
        if len(by_label := {label_of(settings): settings for settings in listed}) < len(listed):
            raise UsageError('A method is named twice. Give one settings of its own, as in "fedprox algorithm.mu=1".')
    if not by_label:
        raise UsageError("Name the methods to compare, as in: fedjax-lib compare fedavg scaffold ditto")
    if any("seed" in settings for settings in by_label.values()):
        raise UsageError("Methods are compared on the same seeds. Give seed for all of them, or not at all.")
    return by_label


def _without_method_keys(request: Request, varied: Mapping[str, object]) -> tuple[Tables, Request]:
    """The overrides in sections whose factory varies, which may not suit each, and the request without them."""
    overrides = flattened(request.overrides)
    apart = {key: value for key, value in overrides.items() if f"{key.partition('.')[0]}.name" in varied}
    kept = {key: value for key, value in overrides.items() if key not in apart}
    return apart, dataclasses.replace(request, overrides={}).overridden(kept)


def _where_taken(
    request: Request, shared: Mapping[str, T], settings: Iterable[Tables]
) -> list[tuple[dict[str, T], Tables]]:
    """For each of `settings`, what its factories take of `shared` and of itself. A key that none takes is kept."""

    def takes(own: Tables, key: str) -> bool:
        section, _, last = key.partition(".")
        name = (request.settings | dict(shared) | own).get(f"{section}.name")
        if section not in catalogue.FACTORIES or not isinstance(name, str):  # Unnamed, or one of several to tune.
            return True
        return last in section_model(section, name).model_fields

    settings = list(settings)
    used = {key for own in settings for key in (*shared, *own) if takes(own, key)}

    def part(keys: Mapping[str, T], own: Tables) -> dict[str, T]:
        return {key: value for key, value in keys.items() if takes(own, key) or key not in used}

    return [(part(shared, own), part(own, own)) for own in settings]


def _validating(request: Request, builder: Builder) -> Tables:
    """The settings that score a run on validation data. A count of it keeps the shapes alike for all seeds."""
    source, data = builder.federation(request)
    if request.settings.get("partition.validation"):
        return {"evaluation.split": "validation"}
    if source.is_declared:  # A count would tell how many rows there are, and let one client's move the others'.
        return {"evaluation.split": "validation", "partition.validation": _VALIDATION_SHARE}
    count = round(_VALIDATION_SHARE * int(data.train.offsets[-1]))
    return {"evaluation.split": "validation", "partition.validation": count}
