"""What a comparison tunes, and how it chooses."""

import functools
import os
import signal
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from commands import cli
from run_folders import make_run

import fedjax_lib as fj
from fedjax_lib.core.round.tuning import declaration_of
from fedjax_lib.experiment.building.federation import build_federation
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.running import executors
from fedjax_lib.experiment.stored import halving
from fedjax_lib.experiment.studies.planning import plan_comparison, plan_sweep

SMALL = ["model.name=linear", "partition.clients=6", "cohort.size=3", "execution.devices=1", "output.report=false"]
RATE = "algorithm.learning_rate"
pytestmark = pytest.mark.xdist_group("tuning")


@fj.tunable("learning_rate", pull=[0.0, 0.5, 2.0])
def declared(task, learning_rate=0.1, *, other=3.0, pull=0.5):
    return fj.averaging(task, learning_rate, fj.proximal(pull)).build("declared")


def undeclared(task, learning_rate=0.1, *, noise_scale=1.0, rho=0.05):
    return fj.averaging(task, learning_rate, fj.proximal(rho)).build("undeclared")


def own_privacy(task, learning_rate=0.1, *, z=1.0, clip=1.0):
    stage = fj.privacy.central(clip, z)
    return fj.averaging(task, learning_rate, weighting="uniform", uplink=[stage]).build("own_privacy")


@fj.tunable("rate")
def misdeclared(task, learning_rate=0.1):
    return fj.averaging(task, learning_rate).build("misdeclared")


bound = functools.partial(declared, pull=1.0)


def planned(methods, *settings, file=None, vary=(), tune=6, seeds=2):
    request = Request.parse([*[file] * bool(file), *SMALL, *settings])
    return plan_comparison(methods, request, vary, tune, seeds, None, None)


def tuned_keys(group):
    return {key.removeprefix("algorithm.") for trial in group.trials + group.refinements for key in trial}


# What is tried.


def test_every_method_declares_settings_that_it_has():
    for name in fj.algorithms.__all__:
        keys = validate(Request({"algorithm": {"name": name}}, {})).algorithm.arguments()
        declaration = declaration_of(getattr(fj.algorithms, name))
        assert declaration.keys() <= keys.keys(), name
        assert all(keys[key] > 0 for key, space in declaration.items() if space is None), name


def test_the_defaults_lead_and_own_settings_are_tried_only_at_the_chosen_rate():
    plan = planned([declared, undeclared, "fedadam", "fedavg", f"{__name__}:bound"])
    own, guessed, fedadam, fedavg, partly_bound = plan.groups
    assert [len(group.trials) + len(group.refinements) for group in plan.groups] == [6] * 5
    assert all(group.trials[0] == {} for group in plan.groups)
    assert own.trials == guessed.trials == fedadam.trials == [{}, *({RATE: rate} for rate in (0.01778, 0.1778, 0.5623))]
    assert own.refinements == [{"algorithm.pull": 0.0}, {"algorithm.pull": 2.0}]
    assert guessed.refinements == [{"algorithm.rho": 0.01077}, {"algorithm.rho": 0.2321}]
    assert tuned_keys(fedadam) == {"learning_rate", "server_learning_rate"}
    assert tuned_keys(fedavg) == tuned_keys(partly_bound) == {"learning_rate"}


def test_under_adam_the_rates_are_adams():
    (group,) = planned(["fedavg"], "algorithm.optimizer=adam").groups
    assert min(trial[RATE] for trial in group.trials[1:]) < 1e-3


def test_a_key_that_is_set_anywhere_is_not_tuned(tmp_path):
    (file := tmp_path / "set.toml").write_text("[algorithm]\nlearning_rate = 0.2\n")
    plan = planned(["fedprox", "ditto algorithm.lam=2", "moon", "feddyn"], "algorithm.alpha=0.1", file=file)
    assert list(map(tuned_keys, plan.groups)) == [{"mu"}, set(), {"mu"}, set()]
    assert "fedprox is not tuned in algorithm.learning_rate, which you set." in plan.notes
    assert any(note.startswith("feddyn had nothing to try") for note in plan.notes)

    plan = planned(["fedavg", f"scaffold {RATE}=0.4"], file=file, vary=[f"{RATE}=0.1,0.2,0.3"], tune=3)
    assert [group.trials for group in plan.groups] == [[{}, {RATE: 0.1}, {RATE: 0.3}], []]


def test_a_recipes_values_are_defaults_to_beat():
    request = Request.parse(["fedprox", "data.name=digits", *SMALL])
    assert "learning_rate" in request.base["algorithm"]
    (group,) = plan_comparison(["fedavg"], request, (), 3, 1, None, None).groups
    assert (group.trials[0], tuned_keys(group)) == ({}, {"learning_rate"})


@pytest.mark.parametrize("budget", ["", "target_epsilon = 2", "noise_multiplier = 2"])
def test_the_clip_is_tuned_and_the_guarantee_is_not(budget, tmp_path):
    (file := tmp_path / "dp.toml").write_text(f'[algorithm]\nname = "dp_fedavg"\n{budget}\n')
    plan = planned(["dp_fedavg", "fedavg privacy.name=central", own_privacy], file=file, tune=4)
    assert list(map(tuned_keys, plan.groups)) == [{"learning_rate", key} for key in ("clip", "privacy.clip", "clip")]


@pytest.mark.parametrize(
    ("method", "vary", "message"),
    [
        ("dp_fedavg", "algorithm.noise_multiplier=1,2", "how private"),
        ("dp_fedavg", "algorithm.delta=1e-5,1e-3", "how private"),
        ("dp_fedavg", "rounds=5,50", "how private"),
        ("fedavg privacy.name=local", "privacy.target_epsilon=1,8", "how private"),
        ("fedavg", "privacy.name=none,central", "how private"),
        ("fedavg", "partition.alpha=0.1,10", "the problem"),
        (misdeclared, (), "Unknown setting 'rate'"),
    ],
)
def test_what_may_not_be_tuned_is_refused(method, vary, message):
    with pytest.raises(fj.UsageError, match=message):
        planned([method], vary=vary)


def test_no_choice_is_made_on_any_seeds_test_rows(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(200, dtype=np.float32)[:, None], y=np.arange(200) % 2)
    settings = [f"data.path={tmp_path / 'rows.npz'}", "partition.name=iid"]

    def rows_of(plan, split):
        configs = (validate(plan.request.overridden({"seed": seed})) for seed in plan.seeds)
        return {float(x) for config in configs for x in build_federation(config)[1].split(split).examples["x"].ravel()}

    comparison = planned(["fedavg"], *settings, seeds=3)
    sweep = plan_sweep(Request.parse([*SMALL, *settings]), {RATE: [0.1, 1]}, None, 3, None, None)
    for chooser, scorer in ((comparison.search(0, 0, [{}]), comparison), (sweep, sweep)):
        chosen_on = rows_of(chooser, "validation")
        scored_on = rows_of(scorer, "test")
        assert min(len(chosen_on), len(scored_on)) > 20
        assert not chosen_on & scored_on
    # Where nothing is chosen, each seed still draws its own.
    assert len(rows_of(planned(["fedavg"], *settings, seeds=3, tune=None), "test")) > 80


def test_a_comparison_evaluates_every_round_unless_told_otherwise():
    def every(*settings, target=None):
        plan = plan_comparison(["fedavg"], Request.parse([*SMALL, *settings]), (), None, 2, None, target)
        return validate(plan.request).evaluation.every

    assert [every("rounds=30"), every("rounds=900", target=0.9), every("evaluation.every=10")] == [1, 1, 10]


# How it is chosen.


@pytest.fixture
def trial(tmp_path):
    paths = (tmp_path / str(index) for index in range(100))
    return lambda *curves, **options: [make_run(next(paths), curve, split="validation", **options) for curve in curves]


def test_one_lucky_seed_or_evaluation_does_not_win(trial):
    steady = trial([0.8] * 8, [0.8] * 8)
    lucky_seed = trial([0.9] * 8, [0.6] * 8)
    lucky_end = trial(*[[0.7] * 7 + [0.9]] * 2)
    flaky = trial([0.99] * 8) + trial([0.99] * 8, status="diverged")
    assert halving.winner([lucky_seed, lucky_end, flaky, steady], [8], None) == 3
    assert halving.winner([lucky_seed, steady], [8], "global_loss") == 1
    assert halving.winner([flaky], [8], None) is None


def test_clients_count_by_their_validation_examples(trial):
    by_mean, by_pool = (trial([mean], each={"personal_accuracy_pooled": 1 - mean}) for mean in (0.6, 0.4))
    assert halving.winner([by_mean, by_pool], [1], None) == 1


def test_the_worse_half_leaves_but_never_the_defaults(trial):
    slow_defaults = trial([0.1] * 4 + [0.9] * 4)
    dropped = trial([0.2] * 2, status="interrupted")
    fades = trial([0.6] * 8)
    dies = trial([0.7] * 3, status="diverged")
    trials = [slow_defaults, dropped, fades, dies]
    assert halving.survivors(trials, [2], None) == [0, 2, 3]  # What came after that round changes nothing.
    assert halving.survivors(trials, [2, 4], None) == [0, 2]
    assert halving.winner(trials, [2, 4, 8], None) == 0


def test_trials_are_judged_at_evaluations_and_within_their_last_stage():
    assert halving.rungs_for(100, 10, 0) == [30, 50, 100]
    assert halving.rungs_for(100, 1, 60) == [70, 80, 100]
    assert halving.rungs_for(12, 1, 0) == [6, 12]
    assert halving.rungs_for(100, 100, 0) == [100]


def tuned(out, **options):
    settings = [*SMALL, "rounds=12", "cohort.batch_size=32"]
    return fj.compare(["fedavg"], *settings, tune=4, seeds=1, out=out, quiet=True, **options)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    ends = []

    class Ends(fj.Callback):
        def on_end(self, progress):
            ends.append(progress.path)

    with mock.patch.object(executors, "BatchedExecutor", wraps=executors.BatchedExecutor) as together:
        study = tuned(tmp_path_factory.mktemp("tuned"), callbacks=[Ends()])
    return study, fj.load(study.path / "tuning/000-fedavg-seed0"), together.call_count, ends


def test_a_search_halves_within_one_program(searched):
    study, search, programs, ends = searched
    played = {label: [len(run.rows) for run in runs] for label, runs in search.runs.items()}
    assert played == {
        "the defaults": [12] * 3,
        "learning_rate=0.01778": [6] * 3,
        "learning_rate=0.1778": [12] * 3,
        "learning_rate=0.5623": [12] * 3,
    }
    assert programs == 1
    assert len(ends) == len(set(ends)) == 13
    assert "Tuning fedavg, among 4 on validation data, chose learning_rate=0.5623." in study.notes
    assert study.runs["fedavg"][0].config["algorithm"]["learning_rate"] == 0.5623


@pytest.mark.slow
def test_an_interrupted_search_resumes_to_the_same_choice(searched, tmp_path):
    def interrupt(progress):
        if progress.round == 8 and progress.path.name == "000-seed0":
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tuned(tmp_path, callbacks=[interrupt])
    assert fj.resume(tmp_path, quiet=True).notes == searched[0].notes
    pd.testing.assert_frame_equal(fj.load(tmp_path / "tuning/000-fedavg-seed0").metrics, searched[1].metrics, atol=1e-5)


@pytest.mark.slow
def test_a_search_that_does_not_fit_memory_halves_alike(searched, tmp_path, monkeypatch):
    monkeypatch.setattr("fedjax_lib.experiment.studies.scheduling._LARGEST_BATCH", 6)
    tuned(tmp_path)
    pd.testing.assert_frame_equal(fj.load(tmp_path / "tuning/000-fedavg-seed0").metrics, searched[1].metrics, atol=1e-5)


@pytest.mark.slow
def test_a_tuned_private_comparison_keeps_its_epsilon_and_says_what_that_leaves_out(tmp_path):
    (file := tmp_path / "dp.toml").write_text('rounds = 4\n[algorithm]\nname = "dp_fedavg"\ntarget_epsilon = 2\n')
    printed = cli("compare", "dp_fedavg", file, *SMALL, "--tune", 4, "--seeds", 1, "--out", tmp_path / "out").stdout
    runs = [fj.load(summary.parent) for summary in tmp_path.rglob("summary.json")]
    assert len(runs) == 3 * (3 + 2) + 1
    assert all(1.9 < run.summary["epsilon"] <= 2 for run in runs)
    assert {run.config["algorithm"].get("clip") for run in runs} == {0.08, 0.1732}
    assert "no epsilon here covers that" in printed
    first, second = (fj.load(tmp_path / f"out/tuning/000-dp_fedavg-seed0{end}") for end in ("", "-refined"))
    assert next(iter(second.runs)) == first.best
