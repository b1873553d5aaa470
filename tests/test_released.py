"""What was released keeps working: the interface, and the folders in tests/released, which are never edited."""

import json
import shutil
from pathlib import Path

import interface
import numpy as np
import pytest
from commands import cli

import fedjax_lib as fj

RELEASED = Path(__file__).parent / "released"
FORMATS = sorted(path.name for path in RELEASED.glob("format-*"))


@pytest.fixture(scope="module")
def current():
    return interface.current()


def test_no_pinned_name_parameter_key_or_flag_has_disappeared(current):
    assert list(interface.breaks(interface.recorded(), current)) == []


def test_what_the_manual_shows_exists_and_is_pinned(current):
    recorded, codes = interface.recorded(), interface.code_of_manual()
    assert interface.unknown(current, codes) == set()
    assert interface.wanted(recorded, current, codes) == recorded, "Something new is shown. Run `make interface`."


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("fj.simulate(algorithm)", {"fj.simulate"}),
        ("fj.datasets.iid(3)", {"fj.datasets.iid"}),
        ("run_pilots", {"fj.algorithms.networks.run_pilots"}),
        ("fj.Local", {"fj.Local"}),
        ("fj.Faults(dropouts=0.1)", {"fj.Faults", "fj.Faults()"}),
        ("x = inbox.cohort.server_key(1)", {"fj.Inbox.cohort", "fj.Cohort.server_key"}),
        ("optax.scale(1)", set()),
    ],
)
def test_what_counts_as_shown(current, code, names):
    assert interface.shown(current, [code]) - interface.shown(current, []) == names


def test_a_shown_name_that_does_not_exist_is_found(current):
    codes = ["fj.simulated()", "fj.datasets.idd", "privacy.name=local privacy.clip=1", "fj.trees.add", "samplers.py"]
    assert interface.unknown(current, codes) == {"fj.simulated", "datasets.idd"}


@pytest.mark.parametrize(
    ("after", "is_break"),
    [
        ("a b=1 c=2 * d e=3 f=4", False),
        ("a=0 b=1 d * e=3", False),
        (None, True),
        ("b=1 a * d e=3", True),
        ("a * b=1 d e=3", True),
        ("a b=2 * d e=3", True),
        ("a b * d e=3", True),
        ("a b=1 * d", True),
        ("a b=1 * d e=3 f", True),
    ],
)
def test_what_counts_as_a_break(after, is_break):
    new = {} if after is None else {"f": after.split()}
    assert any(interface.breaks({"f": ["a", "b=1", "*", "d", "e=3"]}, new)) == is_break


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of the stored folders, and gives the results that they came to when they were stored."""
    monkeypatch.chdir(shutil.copytree(RELEASED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_predicts_and_resumes(stored):
    run = fj.load("run")
    before = run.rows
    for client, expected in ((None, stored["global"]), ("B", stored["personal"])):
        np.testing.assert_allclose(run.probabilities("visits.csv", client)[:3], expected, atol=1e-5)
    assert "from round 3" in cli("resume", "run", "rounds=6").stderr
    resumed = fj.load("run")
    assert resumed.rows[:3] == before
    assert {name: resumed.summary["test"][name] for name in stored["test"]} == pytest.approx(stored["test"], abs=1e-4)


def test_a_stored_sweep_resumes(stored):
    study = fj.resume("sweep", quiet=True)
    assert study.table[study.score].to_dict() == pytest.approx(stored["sweep"], abs=1e-4)


def test_a_run_that_was_stored_without_a_reader_keeps_the_first(tmp_path):
    """The later reader would join the wards and the labels, leave out two columns and test on one of the files."""
    rows = [f"{row},{60 + row % 3} kg,2024-01-0{1 + row % 2},{'Aa'[row % 2]},{'YyN'[row % 3]}" for row in range(30)]
    (folder := tmp_path / "sites").mkdir()
    for name in ("east.csv", "east_test.csv"):
        (folder / name).write_text("\n".join(["VisitId,weight,seen,ward,label", *rows]))
    settings = f"data.path={folder}", "data.reader=1", "output.report=false"
    whole = fj.run(*settings, "rounds=2", out=tmp_path / "whole", quiet=True)
    fj.run(*settings, "rounds=1", out=tmp_path / "run", quiet=True)
    (tmp_path / "run/origin.json").unlink()
    (config := tmp_path / "run/config.toml").write_text(config.read_text().replace("reader = 1\n", ""))
    resumed = fj.resume(tmp_path / "run", "rounds=2", quiet=True)
    assert resumed.summary["test"] == whole.summary["test"]
    assert [len(span) for span in resumed.encoding.columns().values()] == [1, 3, 2, 2]
    assert list(resumed.probabilities(folder / "east.csv").columns) == ["N", "Y", "y"]
