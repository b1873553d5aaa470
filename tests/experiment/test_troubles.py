"""A run says what went wrong in it, and a blow-up is a divergence even while it is finite."""

import numpy as np
import pandas as pd
import pytest
from commands import cli, rows_of, summary_of

import fedjax_lib as fj
from fedjax_lib.experiment.running.troubles import troubles

QUIET = "execution.devices=1", "output.report=false"


def amounts(folder, wild=None):
    """A regression that a linear model learns, on 4 clients. A test row may have a `wild` input."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(120, 2)), columns=["a", "b"])
    table = table.assign(cost=table["a"] - table["b"] + rng.normal(size=120) / 10)
    table.loc[119, "a"] = wild or 0
    table[:100].to_csv(folder / "train.csv", index=False)
    table[100:].to_csv(folder / "test.csv", index=False)
    data = f"data.path={folder / 'train.csv'}", f"data.test={folder / 'test.csv'}", "data.label=cost"
    return *data, "model.name=linear", "partition.clients=4", "algorithm.learning_rate=0.1", *QUIET


def test_a_finite_blow_up_is_a_divergence(tmp_path):
    """The server overshoots, so the error grows in every round."""
    out = tmp_path / "run"
    settings = [*amounts(tmp_path), "algorithm.server_learning_rate=8"]
    message = cli("run", *settings, "rounds=5", "--out", out, status=1).stderr
    assert "Training diverged by round 5: the loss on the training data is" in message
    assert summary_of(out)["status"] == "diverged"
    assert 100 < summary_of(out)["test"]["global_loss"] < 1e6
    with pytest.raises(fj.UsageError, match="diverged"):
        fj.load(out).predict({"a": 0, "b": 0})

    with pytest.warns(UserWarning, match="Training diverged by round"):
        run = fj.resume(out, "rounds=100", quiet=True)
    assert (run.summary["status"], run.metrics["diverged"].any()) == ("diverged", False)
    assert run.summary["rounds"] < 20


@pytest.mark.slow
@pytest.mark.parametrize(("wild", "settings"), [(1e6, []), (None, ["attack.name=sign_flip", "attack.scale=20"])])
def test_a_high_loss_that_training_did_not_cause_is_no_divergence(tmp_path, wild, settings):
    run = fj.run(*amounts(tmp_path, wild), *settings, "rounds=8", out=tmp_path / "run", quiet=True)
    assert run.summary["test"]["global_loss"] > 500
    assert (run.summary["status"], run.summary["troubles"]) == ("finished", [])


def test_aborted_rounds_show_in_every_entry_point(tmp_path):
    settings = *amounts(tmp_path), "secure.name=secagg", "cohort.dropouts=0.5", "rounds=10"
    with pytest.warns(UserWarning, match="aborted in") as warned:
        run = fj.run(*settings, out=tmp_path / "run", quiet=True)
    aborted = sum(row["aborted"] == 1 for row in run.rows)
    (sentence,) = run.summary["troubles"]
    assert 0 < aborted == run.summary["aborted"] < 10
    assert f"aborted in {aborted} of 10 rounds" in sentence
    assert sentence in str(warned[-1].message)
    assert f"Warning: {sentence}" in cli("resume", run.path).stderr


@pytest.mark.slow
def test_local_dp_does_not_hide_updates_that_are_not_finite(tmp_path):
    settings = "privacy.name=local", "model.hidden=8", "algorithm.learning_rate=1e30", "cohort.steps=5"
    message = cli("run", *settings, *QUIET, "--out", tmp_path, status=1).stderr
    assert "diverged in round 1" in message
    assert "sent noise alone" in message
    assert len(rows_of(tmp_path)) == 1


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({}, None),
        ({"dropouts": 3}, None),
        ({"applied": False, "replies": 0}, None),
        ({"rejected": 2}, "2 replies were not finite, and rejected, in 1 of 2 rounds."),
        ({"applied": False, "dropouts": 3}, "1 of 2 rounds changed nothing: too few"),
        ({"applied": False, "withheld": 1.0}, "budget did not cover 1 of 2 rounds"),
        ({"not_finite": 0.1}, "In 1 of 2 rounds a client's update was not finite"),
        ({"diverged": True, "applied": False}, "diverged in round 2: no update was finite"),
        ({"personal_diverged": 0.1}, "In 1 of 2 rounds a client's own model"),
        ({"out_of_range": 0.5}, "In 1 of 2 rounds the secure sum cut"),
    ],
)
def test_each_trouble_has_one_sentence(figures, expected):
    sound = {"applied": True, "replies": 4, "rejected": 0}
    sentences = list(troubles([sound | {"round": 1}, sound | {"round": 2} | figures], None, False))
    assert [expected in sentence for sentence in sentences] == [True] * bool(expected)
