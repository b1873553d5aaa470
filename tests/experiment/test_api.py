"""Runs from Python: callbacks, early stopping, code of the user's own, and prediction."""

import struct
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from commands import cli
from tensorboardX.proto.event_pb2 import Event

import fedjax_lib as fj
from fedjax_lib import datasets

SMALL = {"model.name": "linear", "partition.clients": 4, "execution.devices": 1, "output": {"report": False}}
pytestmark = pytest.mark.xdist_group("workbench")


def events_in(folder):
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        while content:
            (size,) = struct.unpack("Q", content[:8])
            yield Event.FromString(content[12 : 12 + size])
            content = content[16 + size :]


def test_callbacks_see_every_row_keep_a_state_and_stop_a_run_which_then_resumes(tmp_path):
    seen = []
    ended = []

    def stop_at_four(progress):
        seen.append(progress)
        if progress.round == 2:
            assert progress.state.round == 2
        else:
            progress.stop()

    class Ends(fj.Callback):
        def on_end(self, progress):
            ended.append(progress.round)

    settings = SMALL, "rounds=9", "evaluation.every=2", "output.tensorboard=true"
    run = fj.run(*settings, out=tmp_path, callbacks=[stop_at_four, Ends()], quiet=True)
    assert (run.summary["status"], run.summary["rounds"], ended) == ("stopped", 4, [4])
    assert [row for progress in seen for row in progress.rows] == run.rows
    assert np.isfinite(seen[0].state.params["head"]["bias"]).all()
    with pytest.raises(fj.UsageError, match="moved on"):
        _ = seen[1].state

    run = fj.resume(tmp_path, {"rounds": 6}, quiet=True)
    assert (run.summary["status"], [row["round"] for row in run.clock]) == ("finished", [2, 4, 6])
    logged = {
        e.step: v.simple_value
        for e in events_in(tmp_path / "tensorboard")
        for v in e.summary.value
        if v.tag == "train_loss"
    }
    assert logged == pytest.approx(dict(zip(run.metrics["round"], run.metrics["train_loss"], strict=True)))


def test_patience_counts_evaluations_across_a_resume_and_a_target_stops_at_once(tmp_path):
    settings = SMALL, "partition.validation=0.2", "stopping.patience=3", "stopping.min_gain=1"
    assert fj.run(*settings, "rounds=2", out=tmp_path, quiet=True).config["evaluation"]["split"] == "validation"
    for _ in range(2):
        assert "Stopped early after 4 rounds" in cli("resume", tmp_path, "rounds=50").stdout
    assert "evaluation.split cannot change" in cli("resume", tmp_path, "evaluation.split=test", status=2).stderr
    goal = 0.8 * fj.load(tmp_path).rows[-1]["global_loss"]
    run = fj.resume(tmp_path, {"stopping": {"patience": None, "target": goal, "score": "global_loss"}}, quiet=True)
    assert [loss <= goal for loss in run.metrics["global_loss"][-2:]] == [False, True]


def test_patience_never_watches_test_data(tmp_path):
    with pytest.raises(fj.UsageError, match="must watch validation data"):
        fj.run(SMALL, "stopping.patience=3", out=tmp_path, quiet=True)


OWN_CODE = """
from __future__ import annotations

import numpy as np
from flax import nnx

import fedjax_lib as fj
from fedjax_lib import datasets

calls = []


def blobs(spread=1.0):
    y = np.arange(60) % 3
    x = (4 * np.eye(3)[y] + spread * np.random.default_rng(0).normal(size=(60, 3))).astype(np.float32)
    return datasets.from_clients([{"x": x[:20], "y": y[:20]}, {"x": x[20:], "y": y[20:]}])


class Net(nnx.Module):
    def __init__(self, outputs, width: int = 2, *, rngs):
        self.body, self.head = nnx.Linear(3, width, rngs=rngs), nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x))


def damped(task, learning_rate=0.1, damping=0.5, **options):
    return fj.averaging(task, learning_rate * damping, **options).build("damped")


def count(progress):
    calls.append(progress.round)
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    (tmp_path / "my_lab.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_lab", None)


def test_a_config_names_the_users_own_data_model_method_and_callback(own_code):
    names = (
        "data.name=my_lab:blobs",
        "model.name=my_lab:Net",
        "algorithm.name=my_lab:damped",
        "output.callbacks=my_lab:count",
    )
    settings = "data.spread=0.1", "model.width=5", "algorithm.damping=1", "algorithm.momentum=0.5", "rounds=3"
    cli("run", *names, *settings, "execution.devices=1", "--out", "run")
    run = fj.load("run")
    lab = sys.modules["my_lab"]
    assert (run.summary["accuracy"], run.summary["clients"], lab.calls) == (1, 2, [1, 2, 3])
    assert run.model()["body"]["kernel"][...].shape == (3, 5)
    assert run.predict(4 * np.eye(3)).tolist() == [0, 1, 2]
    with pytest.raises(fj.UsageError, match=r"my_lab:damped takes: .*damping"):
        fj.run({"algorithm.name": lab.damped, "algorithm.mu": 1})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.name=my_labs:Net", "no module 'my_labs'"),
        ("model.name=my_lab:Nett", "no function or class 'Nett'"),
        ("data.name=os:getcwd", "must return a Source"),
        ("output.callbacks=count", "package.module:name"),
        ({"model.name": lambda outputs: None}, "top level of a module"),
    ],
)
def test_a_mistaken_reference_is_explained(own_code, setting, message):
    with pytest.raises(fj.UsageError, match=message):
        fj.run(setting, quiet=True)


def visits(rows=120):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(50, 9, rows).round(1), "ward": rng.choice(["007", "b"], rows)})
    table["site"] = np.resize(["north", "south"], rows)
    table["outcome"] = np.where((table["age"] > 50) == (table["site"] == "north"), "stay", "home")
    table["cost"] = 1000 + 20 * table["age"]
    return table


def trained(tmp_path, label, *settings):
    visits().to_csv(tmp_path / "visits.csv", index=False)
    data = {
        "path": tmp_path / "visits.csv",
        "label": label,
        "client": "site",
        "features": ["age", "ward"],
        "categorical": "ward",
    }
    return fj.run(
        {"data": data},
        "model.name=linear",
        "rounds=10",
        "execution.devices=1",
        "output.report=false",
        *settings,
        out=tmp_path / "run",
        quiet=True,
    )


def test_personal_models_predict_by_the_clients_name(tmp_path):
    run = trained(tmp_path, "outcome", "algorithm.name=ditto", "algorithm.lam=0.01")
    new = [{"ward": "007", "AGE": 70, "note": "passed over"}, {"ward": "b", "AGE": 30}]
    assert run.predict(new, "north").tolist() == ["stay", "home"] == run.predict(new, 1).tolist()[::-1]
    logits = run.module.apply(run.model("north"), run.inputs(new))
    np.testing.assert_allclose(run.probabilities(new, "north")[["home", "stay"]], jax.nn.softmax(logits), atol=1e-6)
    with pytest.raises(fj.UsageError, match="Did you mean 'north'"):
        run.model("nort")
    assert (run.clients["names"], np.sum(run.clients["label_counts"])) == (
        ["north", "south"],
        run.summary["train_examples"],
    )
    assert np.mean(run.clients["test"]["accuracy"]) == pytest.approx(run.summary["test"]["personal_accuracy_mean"])


def test_the_global_model_predicts_amounts_without_the_training_file(tmp_path):
    trained(tmp_path, "cost")
    (tmp_path / "visits.csv").unlink()
    (tmp_path / "new.csv").write_text("ward;age\n007;60,5\nb;40,25\n")
    run = fj.load(tmp_path / "run")
    np.testing.assert_allclose(run.predict(tmp_path / "new.csv"), [2210, 1805], atol=2)
    assert type(run.model()) is type(run.model()["params"]) is dict


def test_new_rows_are_encoded_as_the_training_rows_were():
    table = visits().assign(seen=lambda table: table["age"] > 45)
    source = datasets.from_frame(table, "outcome", categorical="ward")
    encoding = datasets.Encoding.from_json(source.encoding.to_json())
    np.testing.assert_array_equal(encoding.transform(table[::-1]), source.train["x"][::-1])
    row = table.iloc[0].to_dict() | {"seen": str(table["seen"][0]).upper()}
    np.testing.assert_array_equal(encoding.transform(row), source.train["x"][:1])
    with pytest.warns(UserWarning, match="'age' has no number in 1 of 1 rows"):
        filled = encoding.transform(row | {"age": None})
    np.testing.assert_array_equal(filled, encoding.transform(row | {"age": table["age"].median()}))
    with pytest.warns(UserWarning, match="'ward' has '7'"):
        assert not encoding.transform(row | {"ward": "7"})[0, encoding.columns()["ward"]].any()
    with pytest.raises(fj.UsageError, match="'old' is not a number"):
        encoding.transform(row | {"age": "old"})
    with pytest.raises(fj.UsageError, match="lacks the column 'age'"):
        encoding.transform(table.drop(columns="age"))

    texts = ["A good film", "a bad film!", "Good, good"]
    source = datasets.from_arrays(texts, [0, 1, 0])
    np.testing.assert_array_equal(source.encoding.transform(texts), source.train["x"])
