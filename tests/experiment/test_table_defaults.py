"""What a command does with a table when nothing is tuned: it learns, and under privacy it fits nothing."""

import json
import shlex
import tomllib

import numpy as np
import pytest
from commands import assert_same_run, cli, summary_of

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.building.federation import build_federation
from fedjax_lib.experiment.building.methods import build_algorithm
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import to_toml, validate
from fedjax_lib.experiment.studies.planning import plan_sweep

PRIVATE = ["algorithm.name=dp_fedavg", "algorithm.noise_multiplier=0.01", "model.name=linear"]
DECLARED = ["data.ranges.c*=-4,4", "data.ranges.y=-40,40"]


def write_table(path, kind="correlated"):
    rng = np.random.default_rng(0)
    site = np.arange(600) % 6
    common = rng.normal(size=(600, 1))
    own = rng.normal(size=(600, 12))
    x = {
        "correlated": common + 0.2 * own,
        "independent": own,
        "heavy tails": np.exp(common + own),
        "outliers": own * np.where(np.arange(600) % 200, 1, 30)[:, None],
        "one odd site": own + 8 * (site == 0)[:, None],
    }[kind]
    header = ",".join([*(f"c{index}" for index in range(12)), "y", "site"])
    np.savetxt(path, np.c_[x, x.sum(axis=1) + rng.normal(size=600), site], "%.3f", ",", header=header, comments="")
    return [f"data.path={path}", "data.label=y", "data.client=site", "execution.devices=1"]


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv")


def settled(*arguments, request=None):
    config = validate(request or Request.parse(arguments))
    build_algorithm(config, *build_federation(config))
    return config


def unexplained(*arguments):
    """The test loss after 100 rounds, over that of the mean."""
    experiment = assemble(validate(Request.parse(arguments)))
    scores = experiment.evaluate(experiment.play(experiment.init(), 100)[0], "test")
    return scores.get("personal_loss_pooled", scores.get("global_loss")) / np.var(experiment.data.test.examples["y"])


def test_a_linear_model_learns_correlated_columns(table):
    assert unexplained(*table, "model.name=linear") < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("kind", ["heavy tails", "outliers", "one odd site"])
def test_the_defaults_learn(tmp_path, kind, model):
    assert unexplained(*write_table(tmp_path / "table.csv", kind), f"model.name={model}") < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["scaffold", "pfedme", "local"])
def test_other_methods_learn(table, method):
    assert unexplained(*table, "model.name=linear", f"algorithm.name={method}") < 0.1


def test_the_step_size_is_stable_and_the_same_for_every_seed(table):
    x = build_federation(validate(Request.parse(table)))[1].train.examples["x"]
    limit = 1 / np.linalg.eigvalsh(x.T @ x / len(x)).max()
    (rate,) = {settled(*table, "model.name=linear", f"seed={seed}").algorithm.learning_rate for seed in range(3)}
    assert limit / 10 < rate < limit / 2
    assert settled("fedprox", *table, "model.name=linear", "partition.name=iid").algorithm.learning_rate == rate


def test_what_a_user_set_or_a_run_stored_is_kept(table, tmp_path):
    own = settled(*table, "algorithm.learning_rate=0.1").algorithm
    assert (own.learning_rate, own.clip_norm) == (0.1, None)
    assert settled(*table, "algorithm.clip_norm=none").algorithm.clip_norm is None
    (tmp_path / "fedprox.toml").write_text("[algorithm]\nlearning_rate = 0.3\n")
    assert settled(tmp_path / "fedprox.toml", *table).algorithm.learning_rate == 0.3
    stored = tomllib.loads(to_toml(validate(Request.parse([*table, *PRIVATE]))))
    assert settled(request=Request(stored, {})).algorithm.learning_rate == 0.1


@pytest.mark.filterwarnings("ignore:Column")
def test_a_private_run_reads_no_row_for_its_step_size(table, tmp_path):
    other = write_table(tmp_path / "other.csv", "independent")
    assert settled(*table, *PRIVATE, *DECLARED).algorithm == settled(*other, *PRIVATE, *DECLARED).algorithm
    assert settled(*table, "model.name=linear").algorithm != settled(*other, "model.name=linear").algorithm


@pytest.mark.parametrize("private", [PRIVATE, ["algorithm.name=fedprox", "privacy.name=local"]])
def test_a_private_command_says_what_to_declare(table, tmp_path, private):
    refusal = cli("run", *table, *private, "--out", tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()
    (blanks,) = [line for line in refusal.splitlines() if "LOW,HIGH" in line]
    config = settled(*table, *private, *shlex.split(blanks.replace("LOW,HIGH", "-99,99")))
    assert list(config.data.ranges) == [*(f"c{index}" for index in range(12)), "y"]


def test_a_private_sweep_sets_aside_a_share_and_not_a_count(table):
    with pytest.raises(fj.UsageError, match="give a share"):
        settled(*table, *PRIVATE, *DECLARED, "partition.validation=50")
    plan = plan_sweep(Request.parse([*table, *PRIVATE, *DECLARED]), ["algorithm.clip=0.1,1"], None, 1, None, None)
    assert validate(plan.request).partition.validation == 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["central", "local"])
def test_the_default_bound_keeps_the_noise_from_wrecking_a_deep_model(table, kind):
    private = [*table, *DECLARED, "algorithm.name=dp_fedavg", f"algorithm.privacy={kind}"]
    assert unexplained(*private) < 2
    assert assemble(validate(Request.parse([*private, "algorithm.clip=1"]))).config.algorithm.clip == 1


def test_declared_rows_without_clients_are_dealt_whatever_their_labels(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Age (years),ill\n" + "30,no\n60,yes\n" * 50)
    declared = [f"data.path={path}", "data.label=ill", "data.ranges.Age (years)=0,99", "data.categories.ill=no,yes"]
    assert settled(*declared, *PRIVATE).partition.name == "iid"
    refusal = cli("compare", "fedavg", *declared, "partition.clients=101", "--out", tmp_path / "study", status=2)
    assert "100 examples cannot give" in refusal.stderr  # So it took the name with a space for a setting.


def ready():
    return datasets.from_clients([{"x": np.ones((4, 2), np.float32), "y": np.arange(4)}] * 2)


def test_a_private_run_counts_no_classes():
    with pytest.raises(fj.UsageError, match="in place of the ready federation"):
        settled({"data.name": ready}, *PRIVATE)


@pytest.mark.slow
def test_a_declared_private_run_learns_resumes_and_predicts(table, tmp_path):
    settings = [*table, *PRIVATE, *DECLARED, "repeatable=true"]
    cli("run", *settings, "rounds=40", "--out", whole := tmp_path / "whole")
    cli("run", *settings, "rounds=20", "algorithm.horizon=40", "--out", cut := tmp_path / "cut")
    cli("resume", cut, "rounds=40")
    assert_same_run(cut, whole)
    assert summary_of(whole)["test"]["global_loss"] < 0.03
    assert json.loads((whole / "encoding.json").read_text())["inputs"]["columns"][0]["range"] == [-4, 4]
    assert fj.load(whole).predict([{f"c{index}": 1.0 for index in range(12)}]) == pytest.approx(12, abs=3)


def test_a_run_stored_before_a_key_keeps_its_data(tmp_path):
    for data, key in [({"path": str(tmp_path / "a.npz")}, "scale_arrays"), ({"name": "har"}, "whole_bouts")]:
        assert getattr(validate(Request.parse([{"data": data}])).data, key)
        assert not getattr(validate(Request({"data": data}, {})).data, key)
