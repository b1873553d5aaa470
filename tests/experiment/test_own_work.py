"""Epochs, steps and rates that differ by client, and the methods that take an uplink in a round of their own."""

import numpy as np
import pytest
from commands import cli, rows_of, summary_of

import fedjax_lib as fj

SMALL = ["model.name=linear", "partition.name=iid", "partition.clients=3", "execution.devices=1", "rounds=1"]
pytestmark = pytest.mark.xdist_group("own_work")


@pytest.mark.parametrize(("work", "steps"), [("cohort.steps=3,1,2", [3, 1, 2]), ("cohort.epochs=2,1,4", [2, 1, 4])])
def test_each_client_does_its_own_work_at_its_own_rate(tmp_path, work, steps):
    keys = work, "algorithm.learning_rate=0.1,0,0.2", "cohort.batch_size=full", "output.members=true"
    cli("run", *SMALL, *keys, "--out", tmp_path)
    members = fj.resume(tmp_path, "rounds=2", quiet=True).members.sort_values(["round", "client"])
    assert members["steps"].tolist() == steps * 2
    assert (members["update_norm"] > 0).tolist() == [True, False, True] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("cohort.epochs=1,2", "cohort.epochs must be one number, or one for each of the 3 clients"),
        ("cohort.steps=[]", "cohort.steps must be one number"),
        ("cohort.steps=1,0,1", "cohort.steps must be"),
        ("cohort.epochs=1,1,20000", "cohort.epochs must be at most"),
        ("algorithm.learning_rate=0.1,0.2", "sweep --vary algorithm.learning_rate"),
        ("algorithm.learning_rate=0.1,-1,0.1", "algorithm.learning_rate must"),
        ("algorithm.learning_rate=0.1,0.2,0.3 schedule.name=cosine", "schedule scales one algorithm.learning_rate"),
        ("algorithm.learning_rate=0.1,0.2,0.3 algorithm.name=qffl", "algorithm.learning_rate must be one for all"),
    ],
)
def test_work_that_does_not_fit_is_refused_by_its_key(tmp_path, keys, message):
    result = cli("run", *SMALL, *keys.split(), "--out", tmp_path / "run", status=2)
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "run").exists()


def test_a_list_too_long_to_be_read_again_is_refused(tmp_path):
    with pytest.raises(fj.UsageError, match=r"cohort\.steps must list at most 50,000"):
        fj.run({"cohort.steps": np.ones(50_001, int)}, out=tmp_path / "run")


@pytest.mark.slow
def test_tuning_leaves_a_list_of_rates_alone(tmp_path):
    keys = "algorithm.learning_rate=0.1,0.2,0.3", "cohort.steps=1,2,3", "partition.validation=90"
    study = fj.compare(["fedprox"], *SMALL, *keys, seeds=1, tune=3, out=tmp_path, quiet=True)
    assert "fedprox is not tuned in algorithm.learning_rate, which you set." in study.notes
    assert study.runs["fedprox"][0].config["algorithm"]["learning_rate"] == [0.1, 0.2, 0.3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pfedhn", "pfedhn_pc"])
def test_a_hypernetworks_replies_are_compressed(tmp_path, name):
    keys = "model.name=mlp", "model.hidden=8", "cohort.steps=1", "compression.name=quantise"
    cli("run", *SMALL, *keys, f"algorithm.name={name}", "--out", tmp_path)
    (row,) = rows_of(tmp_path)
    assert 0 < row["bytes_up"] < row["bytes_down"] / 3


def test_local_sgd_is_private(tmp_path):
    keys = "algorithm.name=local_sgd", "cohort.steps=2", "privacy.name=central", "privacy.noise_multiplier=1"
    cli("run", *SMALL, *keys, "--out", tmp_path)
    assert summary_of(tmp_path)["private"]
    assert 0 < summary_of(tmp_path)["epsilon"] < 100
