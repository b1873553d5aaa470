"""What a run decides for speed: its fastest candidate, and which settings it compiles in."""

import math
import tomllib

import numpy as np
import pytest
from commands import assert_same_run, cli, rows_of

from fedjax_lib.core.base.compiling import Program
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.running import autotuning

pytestmark = pytest.mark.xdist_group("speed_settings")


def config_of(*words):
    return validate(Request.parse(["partition.name=iid", "partition.clients=4", "execution.devices=1", *words]))


def execution_of(path):
    keys = tomllib.loads((path / "config.toml").read_text())["execution"]
    return keys["convolution"], keys["chunk_width"]


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The candidates that were timed, by a clock on which patches win and one client at a time does not fit."""
    seen = []
    seconds = {("auto", 4): 2.0, ("patches", 4): 1.0, ("auto", 1): math.inf}

    def clock(experiment):
        seen.append((experiment.config.execution.convolution, experiment.config.execution.chunk_width))
        return seconds[seen[-1]]

    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    monkeypatch.setenv("FEDJAX_LIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(autotuning, "seconds_a_round", clock)
    return seen


def chosen(*words):
    config = config_of("model.name=cnn", *words)
    keys = autotuning.autotuned(assemble(config), config, print).config.execution
    return keys.convolution, keys.chunk_width


def test_a_long_run_times_its_candidates_once(timed, tmp_path):
    assert (chosen("rounds=30"), timed) == (("auto", 4), [("auto", 4)])
    assert (chosen("rounds=100"), timed[1:]) == (("patches", 4), [("patches", 4), ("auto", 1)])
    timed.clear()
    assert chosen("rounds=500", "seed=3", "algorithm.learning_rate=0.3") == ("patches", 4)
    assert timed == [("auto", 1)]  # It may fit another time.
    assert chosen("rounds=30") == ("auto", 4)  # So a command gives the same bits whatever ran before it.

    (next((tmp_path / "cache" / "timings").iterdir())).write_text('{"convolution=')
    assert chosen("rounds=100") == ("patches", 4)


@pytest.mark.parametrize("setting", ["execution.chunk_width=2", "execution.autotune=false", "rounds=5"])
def test_nothing_is_timed_where_the_user_has_chosen_or_the_run_is_short(timed, setting):
    assert (chosen(setting)[0], timed) == ("auto", [])


def test_a_cpu_is_tuned_only_on_request(timed, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "cpu")
    assert (chosen("rounds=1000")[0], timed) == ("auto", [])


@pytest.mark.slow
def test_a_run_resumes_with_the_winner_of_real_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    monkeypatch.setenv("FEDJAX_LIB_CACHE", str(tmp_path / "cache"))
    words = ["model.name=cnn", "cohort.size=2", "cohort.steps=1", "execution.devices=1", "execution.autotune=true"]
    assert "fastest of 3" in cli("run", *words, "rounds=2", "--out", tmp_path / "halves").output
    winner = execution_of(tmp_path / "halves")
    assert winner in [("auto", 2), ("patches", 2), ("auto", 1)]

    monkeypatch.delattr(autotuning, "seconds_a_round")
    cli("run", *words, "rounds=4", "--out", tmp_path / "whole")
    monkeypatch.setenv("FEDJAX_LIB_CACHE", str(tmp_path / "empty"))
    cli("resume", tmp_path / "halves", "rounds=4")
    assert execution_of(tmp_path / "halves") == execution_of(tmp_path / "whole") == winner
    assert_same_run(tmp_path / "halves", tmp_path / "whole")


@pytest.mark.parametrize(
    ("method", "key"),
    [("fedprox", "algorithm.mu"), ("ditto", "finetune.learning_rate"), ("dp_fedavg", "algorithm.clip")],
)
def test_other_values_of_real_settings_share_their_programs(method, key, monkeypatch):
    def programs_and_result(value, rounds):
        words = [
            f"algorithm.name={method}",
            "model.name=linear",
            f"{key}={value}",
            f"algorithm.learning_rate={value}",
            f"rounds={rounds}",
        ]
        experiment = assemble(config_of(*words, *["finetune.steps=1"] * key.startswith("finetune")))
        texts = []
        state = experiment.init()
        call = Program.__call__

        def noting(program, *arguments):
            texts.append(program.lower(*arguments).as_text())
            return call(program, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Program, "__call__", noting)
            state, history = experiment.play(state, rounds)
            experiment.evaluate(state, "test")
        return texts, history["train_loss"][0]

    programs, loss = programs_and_result(0.1, 2)
    others, other_loss = programs_and_result(0.3, 3)
    assert len(programs) == 2
    assert programs == others
    assert not np.isclose(loss, other_loss)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.real_data("cifar10")
def test_cifar10_trains_alike_on_both_code_paths(tmp_path, monkeypatch):
    for path in ("cpu", "accelerator"):
        monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", path)
        cli("run", "cifar10", "rounds=2", "cohort.size=2", "cohort.steps=3", "--out", tmp_path / path)
    for row, expected in zip(rows_of(tmp_path / "accelerator"), rows_of(tmp_path / "cpu"), strict=True):
        assert row == pytest.approx(expected, abs=2e-3)
