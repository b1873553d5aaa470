"""Several labels, masks, tokens and dicts of inputs from a config, and the scores that lead."""

import numpy as np
import pandas as pd
import pytest
from commands import cli
from sklearn import metrics

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.scores import defined, main_score_among

QUICK = "output.report=false", "execution.devices=1", "partition.name=iid", "partition.clients=2"


def run_on(tmp_path, arrays, *settings):
    """Tests on the last quarter of each array."""
    cut = 3 * len(arrays["y"]) // 4
    np.savez(tmp_path / "train.npz", **{name: array[:cut] for name, array in arrays.items()})
    np.savez(tmp_path / "test.npz", **{name: array[cut:] for name, array in arrays.items()})
    paths = f"data.path={tmp_path / 'train.npz'}", f"data.test={tmp_path / 'test.npz'}"
    fj.run(*paths, *QUICK, *settings, out=tmp_path / "run", quiet=True)
    return fj.load(tmp_path / "run"), {name: array[cut:] for name, array in arrays.items()}


def visits(rows, seed, threshold=3.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(60, 10, rows), "lactate": rng.normal(2, 0.5, rows)})
    risk = (frame.age - 60) / 10 + (frame.lactate - 2) * 2 + 0.7 * rng.normal(size=rows)
    return frame.assign(outcome=np.where(risk > threshold, "died", "survived"))


def test_hospitals_workbooks_with_a_rare_outcome_go_to_a_report_with_auc(tmp_path):
    (folder := tmp_path / "hospitals").mkdir()
    for seed, name in enumerate(["East", "St Mary", "West", "test"]):
        visits(400, seed).to_excel(folder / f"{name}.xlsx", index=False)
    out = tmp_path / "run"
    result = cli("run", f"data.path={folder}", "data.label=outcome", "rounds=3", "--out", out, report=True)
    run = fj.load(out)
    test = visits(400, 3)
    died = test.outcome == "died"
    risk = run.probabilities(test)["died"]
    auc = metrics.roc_auc_score(died, risk)
    assert died.mean() < 0.05
    assert auc > 0.9
    assert run.summary["test"]["global_auc"] == run.rows[-1]["global_auc"] == pytest.approx(auc, abs=2e-3)
    assert run.rows[-1]["global_average_precision"] == pytest.approx(metrics.average_precision_score(died, risk), 2e-3)
    assert len(run.clients["test"]["auc"]) == 3
    assert f"global AUC {auc:.3f}, average precision for 'died'" in " ".join((result.stdout + result.stderr).split())
    assert "AUC" in (out / "report.html").read_text().partition('<dl class="headlines">')[2].partition("</div>")[0]


@pytest.mark.slow
def test_a_sweep_and_its_stopping_go_by_auc_where_the_outcome_is_rare(tmp_path):
    visits(1500, 0).to_csv(path := tmp_path / "visits.csv", index=False)
    settings = f"data.path={path}", "data.label=outcome", "model.name=linear", "rounds=5", "stopping.target=0.9"
    study = fj.sweep(*settings, *QUICK, vary={"algorithm.learning_rate": [1e-6, 0.1]}, out=tmp_path / "s", quiet=True)
    assert (study.score, study.best_settings) == ("global_auc", {"algorithm.learning_rate": 0.1})
    assert study.runs[study.best][0].summary["status"] == "stopped"


def test_the_loss_leads_where_one_class_leaves_no_auc():
    scores = {"global_auc": None, "global_accuracy": 1.0, "global_loss": 0.1}
    assert main_score_among(defined(scores), False, "auc") == "global_loss"


@pytest.mark.parametrize(
    ("threshold", "is_private", "main"), [(0, False, None), (3, False, "auc"), (0, True, "auc"), (3, True, "auc")]
)
def test_label_counts_choose_the_score_unless_they_are_private(tmp_path, threshold, is_private, main):
    visits(300, 0, threshold).to_csv(path := tmp_path / "visits.csv", index=False)
    tables = {"data": {"path": str(path), "label": "outcome"}}
    if is_private:
        tables["data"] |= {"ranges": {"age": [0, 100]}, "categories": {"outcome": ["survived", "died"]}}
        tables["algorithm"] = {"name": "dp_fedavg", "noise_multiplier": 1.0}
    keys = assemble(validate(Request({}, tables, is_new=True))).config.metrics
    assert (keys.main, keys.extras()) == (main, ["auc", "average_precision"] if main else [])


def test_a_regression_is_scored_in_its_own_units(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    run, test = run_on(tmp_path, {"x": x, "y": 5000 + 300 * x[:, 0] ** 3}, "model.name=linear", "rounds=2")
    pair = test["y"], run.predict(test["x"])
    expected = metrics.root_mean_squared_error(*pair), metrics.mean_absolute_error(*pair), metrics.r2_score(*pair)
    assert [run.summary["test"][f"global_{name}"] for name in ("rmse", "mae", "r2")] == pytest.approx(expected, 1e-3)
    assert run.summary["main_metric"] == "rmse"


def test_several_label_columns_with_weights(tmp_path):
    frame = visits(300, 0).drop(columns="outcome")
    frame = frame.assign(old=np.where(frame.age > 60, "Yes", "no"), septic=(frame.lactate > 2) * 1, w=1000 * frame.age)
    frame.to_csv(path := tmp_path / "visits.csv", index=False)
    settings = "data.label=old,septic", "data.example_weight=w", "task.class_weight.septic=2", "model.name=linear"
    run = fj.run(f"data.path={path}", *settings, *QUICK, "rounds=8", out=tmp_path / "run", quiet=True)
    assert list(run.encoding.columns()) == ["age", "lactate"]
    assert list(run.probabilities(frame).columns) == ["old", "septic"]
    right = np.stack([frame.old == "Yes", frame.septic], axis=1)
    predicted = run.predict(frame)
    assert (predicted == right).mean() > 0.85
    assert predicted[:, 1].mean() > right[:, 1].mean() + 0.03
    weights = datasets.from_frame(frame, ["old", "septic"], example_weight="w").train["example_weight"]
    np.testing.assert_allclose(weights, frame.age / frame.age.mean(), 1e-5)


@pytest.mark.slow
def test_masks_with_unlabelled_pixels(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (80, 5, 6), np.uint8)
    y = np.where(rng.random(x.shape) < 0.2, 255, x > 127).astype(np.uint8)
    run, test = run_on(tmp_path, {"x": x, "y": y}, "rounds=10", "evaluation.every=10")
    accuracy = (run.predict(test["x"]) == test["y"])[test["y"] != 255].mean()
    assert run.summary["test"]["global_accuracy"] == pytest.approx(accuracy, abs=1e-5)
    assert accuracy > 0.8
    assert run.summary["main_metric"] == "macro_f1"


def test_token_ids_with_token_targets(tmp_path):
    rng = np.random.default_rng(0)
    ids = 1 + (rng.integers(0, 5, (80, 1)) + np.arange(7)) % 5
    ids[::2, 5:] = 0
    run, test = run_on(tmp_path, {"x": ids[:, :-1], "y": ids[:, 1:]}, "model.hidden=16", "rounds=15")
    accuracy = (run.predict(test["x"]) == test["y"])[test["y"] != 0].mean()
    assert run.summary["test"]["global_accuracy"] == pytest.approx(accuracy, abs=1e-5)
    assert accuracy > 0.8


def test_a_dict_of_inputs_with_one_hot_labels(tmp_path):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 2, (200, 1)) * 5 + rng.integers(0, 5, (200, 4))
    dose = rng.normal(500, 100, 200)
    arrays = {"tokens": tokens, "dose": dose, "y": np.eye(4)[2 * (tokens[:, 0] > 4) + (dose > 500)]}
    run, test = run_on(tmp_path, arrays, "data.features=tokens,dose", "rounds=15")
    accuracy = np.mean(run.predict(test) == test["y"].argmax(axis=1))
    assert run.summary["test"]["global_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.8


def tagged_clients():
    x = np.random.default_rng(0).normal(size=(2, 60, 3)).astype(np.float32)
    return datasets.from_clients([{"x": {"a": own[:, :1], "b": own[:, 1:]}, "y": (own > 0) * 1} for own in x])


def test_a_ready_federation_gets_the_task_of_its_labels(tmp_path):
    settings = f"data.name={__name__}:tagged_clients", "output.report=false", "rounds=10"
    run = fj.run(*settings, out=tmp_path / "run", quiet=True)
    assert run.predict({"a": [[2.0]], "b": [[-2.0, 2.0]]}).tolist() == [[1, 0, 1]]


def clients_with(targets):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3)).astype(np.float32)
    y = {
        "count": rng.poisson(np.exp(4 + x[:, 0])),
        "counts": rng.poisson(3, (100, 2)),
        "classes": np.arange(100) % 50,
        "one-hot": np.eye(2)[rng.integers(0, 2, 100)],
        "unknown": rng.integers(-1, 2, (100, 2)),
    }[targets]
    return datasets.from_clients([{"x": x, "y": y}])


@pytest.mark.parametrize(
    ("targets", "keys", "kind"),
    [
        ("count", {}, "regression"),
        ("count", {"kind": "classification"}, "classification"),
        ("counts", {}, "regression"),
        ("classes", {}, "classification"),
        ("classes", {"kind": "regression"}, "regression"),
        ("unknown", {"ignore": -1}, "multilabel"),
    ],
)
def test_a_ready_federations_whole_numbers(targets, keys, kind):
    tables = {"data": {"name": f"{__name__}:clients_with", "targets": targets}, "task": keys}
    task = assemble(validate(Request({}, tables, is_new=True))).algorithm.task
    assert (task.kind, task.pad_id) == (kind, keys.get("ignore"))


def own_task():
    return fj.Task(lambda key, batch: np.zeros(2), lambda w, batch, key: ((batch["y"] - w) ** 2).sum(1))


def test_a_task_of_ones_own_gets_its_labels_as_they_are():
    tables = {
        "data": {"name": f"{__name__}:clients_with", "targets": "one-hot"},
        "model": {"name": f"{__name__}:own_task"},
    }
    assert assemble(validate(Request({}, tables, is_new=True))).data.example["y"].shape == (1, 2)


@pytest.mark.parametrize("model", ["linear", "unet"])
def test_pictures_as_targets(tmp_path, model):
    x = np.random.default_rng(0).integers(0, 256, (16, 2, 2, 3), np.uint8)
    narrow = ["model.channels=4"] * (model == "unet")
    run, test = run_on(tmp_path, {"x": x, "y": x}, f"model.name={model}", *narrow, "rounds=1")
    error = np.abs(run.predict(test["x"]) - test["y"]).mean()
    assert run.summary["test"]["global_mae"] == pytest.approx(error, 1e-3)


def test_a_run_says_why_it_has_no_auc(tmp_path):
    arrays = {"x": np.linspace(-1, 1, 40), "y": np.arange(40) < 3}
    with pytest.warns(UserWarning, match="no AUC"):
        run, _ = run_on(tmp_path, arrays, "model.name=linear", "rounds=1", "task.positive=False")
    assert (run.summary["test"]["global_auc"], run.summary["positive_class"]) == (None, "False")
