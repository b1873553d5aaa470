"""Sweeps and comparisons."""

import json
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from commands import cli
from problems import compilations

import fedjax_lib as fj
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.running import executors
from fedjax_lib.experiment.studies.planning import plan_comparison, plan_sweep

SMALL = ["model.name=linear", "rounds=4", "partition.clients=6", "cohort.size=3", "cohort.batch_size=32"]
ONE = [*SMALL, "execution.devices=1", "output.report=false"]
RATES = {"algorithm.learning_rate": [0.01, 1e38, 0.5]}
SCAFFOLD = [*SMALL, "algorithm.name=scaffold", "execution.devices=2", "output.report=false"]
pytestmark = pytest.mark.xdist_group("studies")


def assert_alike(run, other):
    pd.testing.assert_frame_equal(run.metrics, other.metrics, atol=1e-5)
    assert run.config == other.config
    assert run.summary["test"] == pytest.approx(other.summary["test"], abs=1e-5)


def alone(member, out):
    return fj.run(member.path / "config.toml", out=out, quiet=True)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    with compilations() as compiled, pytest.warns(UserWarning, match="diverged"):
        study = fj.sweep(*SCAFFOLD, vary=RATES, seeds=2, out=tmp_path_factory.mktemp("sweep"), quiet=True)
    return study, compiled


def test_seeds_and_rates_share_one_program_and_a_member_equals_its_run_alone(swept, tmp_path):
    study, compiled = swept
    assert not any("play_rounds" in name for name in compiled)
    first, second = study.runs["learning_rate=0.5"]
    assert first.summary["data_sha256"] != second.summary["data_sha256"]
    assert_alike(second, alone(second, tmp_path))


def test_a_member_that_diverges_stops_alone_and_cannot_win(swept):
    study, _ = swept
    statuses = {label: {run.summary["status"] for run in runs} for label, runs in study.runs.items()}
    assert list(statuses.values()) == [{"finished"}, {"diverged"}, {"finished"}]
    assert (study.best, study.best_settings) == ("learning_rate=0.5", {"algorithm.learning_rate": 0.5})
    assert (study.path / "best.toml").read_text() == (study.runs[study.best][0].path / "config.toml").read_text()
    assert set(study.metrics.groupby("algorithm.learning_rate")["round"].max()) == {1, 4}


def test_selection_reads_validation_scores_only(swept):
    study = fj.load(swept[0].path)
    assert {run.config["evaluation"]["split"] for runs in study.runs.values() for run in runs} == {"validation"}
    for run in study.runs["learning_rate=0.01"]:
        run.summary["validation"][study.score] = 2.0
        run.summary["test"][study.score] = 0.0
    assert study.best == "learning_rate=0.01"


def test_an_interrupted_sweep_resumes_to_the_same_results(swept, tmp_path):
    def interrupt(progress):
        if progress.round == 1 and progress.path.name == "000-seed0":
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="resume"):
        fj.sweep(*SCAFFOLD, vary=RATES, seeds=2, out=tmp_path, callbacks=[interrupt], quiet=True)
    assert fj.load(tmp_path).runs["learning_rate=0.5"][0].summary == {"status": "interrupted", "rounds": 2}
    assert "as it was planned" in cli("resume", tmp_path, "rounds=9", status=2).stderr
    assert "Best by global_accuracy on validation data: learning_rate=0.5" in cli("resume", tmp_path).stdout
    pd.testing.assert_frame_equal(fj.load(tmp_path).metrics, swept[0].metrics, atol=1e-5)


@pytest.mark.slow
def test_members_side_by_side_as_on_an_accelerator(swept, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "uses_vmap", lambda: True)
    study = fj.sweep(*SCAFFOLD, vary=RATES, seeds=2, out=tmp_path, quiet=True)
    sound = [each.metrics.query("label != 'learning_rate=1e+38'") for each in (study, swept[0])]
    pd.testing.assert_frame_equal(*sound, atol=1e-5)


@pytest.mark.slow
def test_seeds_whose_largest_client_shapes_the_round_do_not_share_a_program(tmp_path):
    """Every worker of local SGD takes as many steps as the largest client needs."""
    study = fj.sweep(
        *ONE,
        "algorithm.name=local_sgd",
        "cohort.size=6",
        "cohort.batch_size=8",
        seeds=2,
        out=tmp_path / "sweep",
        quiet=True,
    )
    ((first, second),) = study.runs.values()
    assert first.rows[0]["steps"] != second.rows[0]["steps"]
    assert_alike(first, alone(first, tmp_path / "alone"))


def test_groups_fit_memory(tmp_path, monkeypatch):
    """Data and state take 0.5 MB a seed, and a group is full once it has an eighth of the memory."""
    sizes = []
    monkeypatch.setattr("fedjax_lib.experiment.studies.scheduling.device_memory", lambda mesh: 6e6)
    monkeypatch.setattr(
        "fedjax_lib.experiment.studies.scheduling.executors_for", lambda each, _: sizes.append(len(each)) or ()
    )
    assert fj.sweep(*ONE, seeds=5, out=tmp_path, quiet=True).best is None
    assert sizes == [2, 2, 1]


@pytest.mark.slow
def test_a_refused_setting_does_not_hold_up_the_others(tmp_path):
    message = cli("sweep", *ONE, "--vary", "cohort.quorum=9,1", "--out", tmp_path, status=2).stderr
    assert "A quorum of 9" in message
    assert fj.load(tmp_path).best == "cohort.quorum=1"


@pytest.mark.slow
def test_a_tuned_comparison_from_the_command_line(tmp_path):
    out = tmp_path / "comparison"
    settings = [*SMALL, "execution.devices=1", "algorithm.mu=0"]
    tuning = ["--tune", 2, "--vary", "algorithm.learning_rate=0.001,0.5", "--target", 0.5]
    printed = cli("compare", "fedavg", "fedprox", *settings, "--seeds", 2, *tuning, "--out", out).stdout
    study = fj.load(out)
    assert "Tuning fedprox, among 3 on validation data, chose learning_rate=0.5." in printed
    assert {"table.csv", "table.md", "table.tex", "report.html"} <= {file.name for file in out.iterdir()}
    # Without its term FedProx is FedAvg, so only other partitions, first models or cohorts could part them.
    for plain, proximal in zip(*study.runs.values(), strict=True):
        assert plain.summary["validation_examples"] == 0
        pd.testing.assert_frame_equal(plain.metrics, proximal.metrics)
    accuracies = [run.summary["accuracy"] for run in study.runs["fedavg"]]
    assert accuracies[0] != accuracies[1]
    assert f"{100 * np.mean(accuracies):.1f} ± {100 * np.std(accuracies, ddof=1):.1f}" in printed
    with pytest.raises(fj.UsageError, match="nothing may be chosen"):
        _ = study.best

    cli("report", out, study.runs["fedavg"][0].path, "--out", tmp_path / "report")
    assert len(pd.read_csv(tmp_path / "report" / "table.csv")) == 2
    assert "another run's report" in cli("report", out / "runs", "--out", out, status=2).stderr


def comparison(methods, *settings, vary=(), tune=None):
    return plan_comparison(methods, Request.parse([*ONE, *settings]), vary, tune, 2, None, None)


def test_each_method_gets_the_keys_that_it_takes_and_the_same_budget():
    plan = comparison(["fedavg", "fedprox", "ditto algorithm.lam=2", "apfl", "cfl"], "algorithm.mu=0.5", tune=5)
    assert [group.label for group in plan.groups] == ["fedavg", "fedprox", "ditto lam=2", "apfl", "cfl"]
    assert ["algorithm.mu" in group.settings for group in plan.groups] == [False, True, False, False, False]
    assert {len(group.trials) + len(group.refinements) for group in plan.groups} == {5}
    assert [bool(group.refinements) for group in plan.groups] == [False, False, False, True, True]
    assert (plan.groups[-1].settings["cohort.size"], plan.notes[0]) == ("none", "cfl draws its own cohorts (everyone).")


@pytest.mark.slow
def test_a_stored_comparison_whose_seeds_tune_by_themselves_resumes_so(tmp_path):
    trials = [{"algorithm.learning_rate": rate} for rate in (0.001, 0.5)]
    stored = {
        "format": 1,
        "kind": "comparison",
        "title": "fedavg on digits",
        "request": {"base": {}, "overrides": Request.parse([*ONE, "partition.test=0.1"]).overrides, "name": "run"},
        "groups": [{"label": "fedavg", "settings": {"algorithm.name": "fedavg"}, "trials": trials}],
        "seeds": [0, 1],
        "tuning": {"evaluation.split": "validation", "partition.validation": 200},
        "tunes_each_seed": True,
    }
    (tmp_path / "study.json").write_text(json.dumps(stored))
    study = fj.resume(tmp_path, quiet=True)
    assert study.notes[1] == "Tuning fedavg for seed 1, among 2 on validation data, chose learning_rate=0.5."
    assert [run.config["algorithm"]["learning_rate"] for run in study.runs["fedavg"]] == [0.5, 0.5]
    assert len(list(tmp_path.glob("tuning/*/runs/*"))) == 4


def test_troubles_reach_the_terminal_and_python_and_an_edited_best_config_stays(swept, tmp_path):
    out = shutil.copytree(swept[0].path, tmp_path / "sweep")
    summary = out / "runs/002-seed1/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"troubles": ["3 of 4 rounds were aborted."]}))
    (out / "best.toml").write_text("rounds = 500")
    line = "learning_rate=0.5, seed 1: 3 of 4 rounds were aborted."
    assert line in cli("resume", out).stdout
    with pytest.warns(UserWarning, match=f"(?s)1e.38, seed 0: Training diverged in round 1.*{line}"):
        fj.resume(out, quiet=True)
    assert (out / "best.toml").read_text() == "rounds = 500"


def test_a_sweep_over_methods_varies_a_key_only_where_it_is_taken():
    plan = plan_sweep(Request.parse(ONE), ["algorithm.name=fedavg,fedprox", "algorithm.mu=0.1,1"], None, 1, None, None)
    assert [group.label for group in plan.groups] == ["fedavg", "fedprox mu=0.1", "fedprox mu=1"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep", "Say what to sweep"),
        ("sweep --vary algorithm.learning_rate=0.1,-1", "algorithm.learning_rate must be"),
        ("sweep --vary algorithm.learning_rat=0.1,1", "Did you mean"),
        ("sweep algorithm.learning_rate=0.1,1 --seeds 2", "--vary algorithm.learning_rate="),
        ("sweep evaluation.split=test --seeds 2", "validation data alone"),
        ("sweep --seeds 0", "seeds must be"),
        ("sweep --seeds 1000000", "seeds must be at most 1,000"),
        ("compare fedavg --tune 1000000000", "tune must be at most 1,000"),
        ("compare fedavg scaffold ditto fedprox --tune 1000", "12,012 runs"),
        ("compare fedavg seed=4294967295", "seed must be"),
        ("sweep --vary algorithm.learning_rate=log:0.01:1:5000 --seeds 900", "4,500,000 runs"),
        ("sweep --vary algorithm.learning_rate=log:0.01:1 --samples 1000000000", "the most is 10,000"),
        ("sweep --vary cohort.size=50,60", "cohort.size is 50"),
        ("compare fedavg fedavg", "named twice"),
        ("compare fedavg scafold", "Did you mean 'scaffold'"),
        ("compare fedavg scaffold algorithm.mu=1", "Unknown key 'algorithm.mu'"),
        ("compare fedavg --vary algorithm.learning_rate=1,2", "--tune"),
        ("compare rounds=3", "Name the methods"),
        ("report nowhere", "holds no run"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_no_folder(command, message, tmp_path):
    assert message in cli(*command.split(), "--out", tmp_path / "out", status=2).stderr
    assert not list(tmp_path.iterdir())
