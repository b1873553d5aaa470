"""Data, heterogeneity and diagnostics from the command line."""

import json
import tomllib

import numpy as np
import pytest
from commands import assert_same_run, cli, rows_of, summary_of

OPTIMISED = True


@pytest.fixture
def table(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [f"<b>$h{index % 4}$,{dose:.2f},note {index},{dose > 0}" for index, dose in enumerate(rng.normal(size=200))]
    (tmp_path / "visits.csv").write_text("\n".join(["hospital,dose,<remark>,2024", *rows]))
    monkeypatch.chdir(tmp_path)
    return ["data.path=visits.csv", "data.label=2024", "data.client=hospital"]


def test_a_csv_goes_from_file_to_report_and_resumes_from_anywhere(table, tmp_path, monkeypatch):
    result = cli("run", *table, "rounds=5", "--out", "run", report=True)
    summary = summary_of(run := tmp_path / "run")
    assert (summary["clients"], summary["train_examples"], summary["test_examples"]) == (4, 160, 40)
    assert summary["accuracy"] > 0.9
    assert "'<remark>' is left out" in result.stderr
    assert "&lt;remark&gt;" in (run / "report.html").read_text()
    assert json.loads((run / "encoding.json").read_text())["target"] == {"classes": ["false", "true"]}
    monkeypatch.chdir(run)
    cli("resume", ".", "rounds=6")
    assert summary_of(run)["rounds"] == 6


def test_inspect_prints_and_draws(table, tmp_path):
    assert "4 clients, 1 held out" in cli("inspect", *table, "partition.held_out=1").stdout
    assert next(tmp_path.glob("runs/federation-*.png")).read_bytes().startswith(b"\x89PNG")
    figures = json.loads(cli("inspect", "partition.name=classes", "--json", "--out", "look/a.svg").stdout)
    assert figures["label_distance"]["mean"] == pytest.approx(0.8, abs=0.01)
    assert "<svg" in (tmp_path / "look/a.svg").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.label=does", "Did you mean 'dose'?"),
        ("data.path=absent.csv", "data.path is"),
        ("data.name=mnist", "not both"),
        ('data.features=["dose","<remark>"]', "'<remark>' has 200 distinct values"),
        ("partition.clients=9", "comes with 4"),
        ("model.name=char_lstm", "reads text"),
        ("shift.rotate=true", "shift.rotate: Rotation needs images"),
        ("sampler.name=poison", "Did you mean 'poisson'?"),
    ],
)
def test_mistakes(table, tmp_path, change, message):
    assert message in cli("run", *table, change, "--out", "run", status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_drifting_run_with_every_metric_resumes_to_the_same_bits(tmp_path):
    metrics = ("forgetting", "macro_f1", "gradient_dissimilarity", "client_drift")
    settings = [
        *[
            "model.name=linear",
            "partition.name=lognormal",
            "partition.alpha=1",
            "partition.held_out=0.2",
            "shift.noise=0.05",
        ],
        *["drift.name=arriving_classes", "drift.tasks=2", "drift.every=3", "sampler.name=power_of_choice"],
        *(f"metrics.{name}=true" for name in metrics),
    ]
    cli("run", *settings, "rounds=6", "--out", tmp_path / "whole")
    cli("run", *settings, "rounds=4", "--out", tmp_path / "parts")
    cli("resume", tmp_path / "parts", "rounds=6")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    rows = rows_of(tmp_path / "whole")
    assert (rows[2]["global_recall_9"], rows[2]["forgetting"] < 0.05, rows[5]["forgetting"] > 0.05) == (
        None,
        True,
        True,
    )
    assert all(rows[5][name] > 0 for name in (*metrics[2:], "global_macro_f1", "held_out_accuracy_mean"))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "settings", "model", "partition"),
    [
        pytest.param(*case, marks=pytest.mark.real_data(folder))
        for folder, *case in [
            ("qmnist", "mnist_writers", "", "mlp", "natural"),
            (
                "cifar10",
                "cifar10",
                "model.name=lenet algorithm.learning_rate=0.02 cohort.steps=30",
                "lenet",
                "dirichlet",
            ),
            ("adult", "adult", "partition.by=sensitive cohort.steps=10", "mlp", "dirichlet"),
            ("shakespeare", "shakespeare", "model.hidden=16", "char_lstm", "natural"),
            ("hapt", "har", "model.name=cnn1d algorithm.learning_rate=0.01", "cnn1d", "natural"),
            ("sentiment", "sentiment", "", "text", "natural"),
            ("nsl_kdd", "nsl_kdd", "", "mlp", "dirichlet"),
            ("medmnist", "medmnist", "partition.name=domains", "mlp", "domains"),
            ("bike_sharing", "bike_sharing", "", "mlp", "iid"),
        ]
    ],
)
def test_each_named_set_trains_with_a_model_and_a_partition_that_suit_it(tmp_path, name, settings, model, partition):
    cli("run", f"data.name={name}", *settings.split(), "rounds=4", "--out", tmp_path)
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    rows = rows_of(tmp_path)
    assert (config["model"]["name"], config["partition"]["name"]) == (model, partition)
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert "personal_loss_mean" in summary_of(tmp_path)["test"]
