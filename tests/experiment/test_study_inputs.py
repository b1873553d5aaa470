"""A study is played on the data and the code that it began with, or not at all."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from commands import cli

import fedjax_lib as fj

METHOD = """
import fedjax_lib as fj

def own(task, learning_rate=0.1):
    return fj.averaging(task, learning_rate).build("own")
"""
SETTINGS = ["data.path=rows.csv", "data.client=site", "model.name=linear", "rounds=2", "execution.devices=1"]
pytestmark = pytest.mark.xdist_group("study_inputs")


def write_rows(path, seed):
    x = np.random.default_rng(seed).normal(size=60)
    pd.DataFrame({"x": x, "site": list("ABC") * 20, "label": np.where(x > 0, "yes", "no")}).to_csv(path, index=False)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        write_rows("rows.csv", 0)
        (folder / "study_method.py").write_text(METHOD)
        methods = ["fedavg", "study_method:own"]
        yield fj.compare(methods, *SETTINGS, "output.report=false", seeds=1, out="study", quiet=True)
    del sys.modules["study_method"]


@pytest.fixture
def halfway(played, tmp_path, monkeypatch):
    """A copy of the study before its second method began. The working folder is another, with other rows."""
    shutil.copytree(played.path, tmp_path / "study", ignore=shutil.ignore_patterns("001-*"))
    monkeypatch.chdir(tmp_path)
    write_rows("rows.csv", 1)
    yield tmp_path / "study"
    write_rows(played.path.parent / "rows.csv", 0)
    (played.path.parent / "study_method.py").write_text(METHOD)


def test_a_study_resumes_from_any_folder_on_its_own_file(played, halfway):
    pd.testing.assert_frame_equal(fj.resume(halfway, quiet=True).metrics, played.metrics)


@pytest.mark.parametrize("known_from", ["the plan", "an ended run", "a checkpoint"])
def test_changed_data_is_refused_before_anything_is_played(played, halfway, known_from):
    if known_from == "the plan":
        shutil.rmtree(halfway / "runs")
    else:
        stored = json.loads((halfway / "study.json").read_text())
        stored["groups"] = [{key: group[key] for key in ("label", "settings", "trials")} for group in stored["groups"]]
        (halfway / "study.json").write_text(json.dumps(stored))
    if known_from == "a checkpoint":
        next(halfway.glob("runs/000-*/summary.json")).unlink()
    write_rows(played.path.parent / "rows.csv", 2)
    assert "rows.csv has changed" in cli("resume", halfway, status=2).stderr
    assert not list(halfway.glob("runs/001-*"))
    assert len(fj.resume(played.path, quiet=True).runs) == 2  # One that is over needs no data.


def test_changed_code_is_refused(played, halfway):
    (played.path.parent / "study_method.py").write_text(METHOD.replace("task, learning_rate)", "task, 0.001)"))
    assert "study_method:own has changed" in cli("resume", halfway, status=2).stderr
    assert not list(halfway.glob("runs/001-*"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda stored: "[" * 200_000,
        lambda stored: json.dumps(stored).replace('"base": {}', '"base": ' + '{"a":' * 900 + "1" + "}" * 900),
        lambda stored: json.dumps(stored | {"seeds": 3}),
        lambda stored: json.dumps(stored | {"seeds": []}),
        lambda stored: json.dumps(stored | {"seeds": list(range(200_000))}),
        lambda stored: json.dumps([stored]),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(halfway, edit):
    (halfway / "study.json").write_text(edit(json.loads((halfway / "study.json").read_text())))
    for command in ("resume", "report"):
        assert "Was it edited?" in cli(command, halfway, status=2).stderr
