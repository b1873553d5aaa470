"""The declarations of benchmarks/papers are valid, and its command plays, stores and resumes them."""

import importlib
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from manual import ROOT

import fedjax_lib as fj
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate

PAPERS = ROOT / "benchmarks" / "papers"
sys.path.append(str(PAPERS))
import reproduce  # noqa: E402
import scores  # noqa: E402
from declarations import REPRODUCTIONS  # noqa: E402
from reproduction import Reproduction, rates  # noqa: E402

SMALL = ["rounds=2", "model.name=linear"]


def printed(capsys, *arguments):
    """The cells of the table that the command prints, by label."""
    reproduce.main(list(map(str, arguments)))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return {label: cells for label, *cells in (line[2:-2].split(" | ") for line in lines[1:])}


def stored_run(accuracies, status="finished"):
    rows = [{"round": index + 1, "seconds": 2.0, "global_accuracy": each} for index, each in enumerate(accuracies)]
    return SimpleNamespace(rows=rows, summary={"status": status})


@pytest.mark.parametrize("name", REPRODUCTIONS)
def test_every_row_and_every_value_to_tune_is_valid(name):
    reproduction = REPRODUCTIONS[name]
    assert set(reproduction.own_grids) <= set(reproduction.labels)
    configs = set()
    for label in reproduction.labels:
        recipe, settings = reproduction.config(label)
        words = [*recipe, *map("=".join, settings.items())]
        configs.add(validate(Request.parse(words)).model_dump_json(serialize_as_any=True))
        grid = reproduction.grid_of(label)
        assert grid or reproduction.is_tuned
        for key, values in grid.items():
            for value in (min(values), max(values)):
                validate(Request.parse([*words, {key: value}]))
    assert len(configs) == len(reproduction.labels), "Two rows are the same run."


@pytest.mark.parametrize("script", sorted(path.stem for path in PAPERS.glob("*.py")))
def test_every_script_finds_what_it_imports(script):
    assert importlib.import_module(script).__file__ == str(PAPERS / f"{script}.py")


def test_the_command_lists_all_reproductions(capsys):
    reproduce.main([])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(REPRODUCTIONS)


@pytest.mark.parametrize(
    "arguments", [["compresion"], ["compression", "--rows", "third"], ["compression", "--rows", "half", "rounds=2"]]
)
def test_an_unknown_name_or_row_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        reproduce.main(arguments)
    assert "compres" in capsys.readouterr().err


def test_a_row_is_the_run_of_its_recipe_and_is_played_once(tmp_path, capsys):
    command = ["compression", *SMALL, "--seeds", 1, "--out", tmp_path / "stored", "--rows", "half"]
    table = printed(capsys, *command)
    settings = [*SMALL, "compression.name=half", "execution.devices=1", "output.report=false"]
    alone = fj.run("fedavg", *settings, out=tmp_path / "alone", quiet=True)
    assert table == {"half": [f"{100 * alone.summary['accuracy']:.1f}", f"{5 * 650 * 2:,}"]}

    (summary,) = tmp_path.glob("stored/**/summary.json")
    written = summary.stat().st_mtime_ns
    assert printed(capsys, *command) == table
    assert summary.stat().st_mtime_ns == written
    summary.unlink()
    assert printed(capsys, *command) == table
    assert printed(capsys, "rounds=3", *(word for word in command if word != "rounds=2")) != table


def test_tuning_replaces_a_chosen_value_and_measures_no_trial(tmp_path, capsys, monkeypatch):
    reproduction = Reproduction(
        "",
        rows={"stuck": "fedavg algorithm.learning_rate=1e-9"},
        scores=["rounds_seen"],
        seeds=1,
        grid=rates(1e-9, 0.5),
        measure=lambda progress: {"rounds_seen": progress.state.round},
    )
    monkeypatch.setitem(REPRODUCTIONS, "own", reproduction)
    assert printed(capsys, "own", *SMALL, "--tune", "--out", tmp_path) == {"stuck": ["2.000"]}
    (measured,) = tmp_path.rglob(scores.MEASURED)
    assert fj.load(measured.parent).config["algorithm"]["learning_rate"] == 0.5


def test_scores_are_read_from_the_rounds_that_have_them():
    run = stored_run([None, 0.5, None, 0.9, None, 0.7])
    assert scores.at("global_accuracy", 4).read(run) == 0.9
    assert math.isnan(scores.at("global_accuracy", 3).read(run))
    assert scores.mean("global_accuracy", last=0.5).read(run) == pytest.approx(0.8)
    assert scores.until("global_accuracy", 0.9).read(run) == 4
    assert scores.until("global_accuracy", 0.9, cost="seconds").read(run) == 8
    assert scores.until("global_accuracy", 0.95).read(run) == np.inf


def test_a_table_hides_no_seed_that_failed():
    runs = {"a": [stored_run([0.5]), stored_run([0.7]), stored_run([0.1], "diverged")]}
    columns = [scores.at("global_accuracy", 1), scores.until("global_accuracy", 0.6)]
    assert scores.table(runs, columns).endswith("| a (1 of 3 seeds did not finish) | 60.0 ± 14.1 | never, 1 |")
