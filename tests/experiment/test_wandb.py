"""Weights & Biases, offline: what it would upload is read from the log that it keeps."""

import json
import struct
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import fedjax_lib as fj

SMALL = {"model.name": "linear", "partition.clients": 4, "execution.devices": 1, "rounds": 3, "output.report": False}
BLOCK = 2**15
pytestmark = pytest.mark.xdist_group("wandb")


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


def records_in(file):
    """The log has LevelDB's layout: blocks of chunks, each after a checksum, a length and its place in a record."""
    content = file.read_bytes()
    at = 7
    parts = b""
    while at < len(content):
        if (room := -at % BLOCK) < 7:
            at += room
        _, length, place = struct.unpack_from("<IHB", content, at)
        parts += content[at + 7 : at + 7 + length]
        at += 7 + length
        if place in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def logs_of(run):
    wandb.teardown()  # Closes the files.
    return [list(records_in(file)) for file in sorted(run.path.glob("wandb/offline-run-*/*.wandb"))]


def history_of(log):
    rows = {}
    for history in (record.history for record in log if record.HasField("history")):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
        rows[history.step.num] = {name: value for name, value in row.items() if not name.startswith("_")}
    return rows


def header_of(log):
    return next(record.run for record in log if record.HasField("run"))


def figures_of(run):
    return {row["round"]: {name: row[name] for name in row if name != "round"} for row in run.rows}


def test_a_run_sends_its_config_and_every_row_and_resumes_under_the_same_id(tmp_path):
    run = fj.run(SMALL, "output.wandb=true", "evaluation.every=2", out=tmp_path, quiet=True)
    (first,) = logs_of(run)
    assert history_of(first) == figures_of(run)
    config = {item.key: json.loads(item.value_json) for item in header_of(first).config.update}
    assert config["algorithm"] == run.config["algorithm"]

    (tmp_path / "wandb").rename(tmp_path / "synced")
    run = fj.resume(tmp_path, "rounds=5", quiet=True)
    (second,) = logs_of(run)
    assert header_of(second).run_id == header_of(first).run_id
    assert history_of(second) == figures_of(run)


def test_rounds_that_the_server_has_are_not_sent_again(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb.Run, "step", 3)
    (log,) = logs_of(fj.run(SMALL, "output.wandb=true", out=tmp_path, quiet=True))
    assert list(history_of(log)) == [3]


def test_each_run_of_a_sweep_has_its_own(tmp_path):
    options = {"vary": {"algorithm.learning_rate": [0.01, 0.1]}, "callbacks": [fj.WandB(project="rates")]}
    study = fj.sweep(SMALL, "output.wandb=true", out=tmp_path / "sweep", quiet=True, **options)
    ids = set()
    for (run,) in study.runs.values():
        (log,) = logs_of(run)
        assert history_of(log) == figures_of(run)
        assert (header_of(log).project, header_of(log).run_group) == ("rates", "sweep")
        ids.add(header_of(log).run_id)
    assert len(ids) == 2


def test_a_private_run_sends_only_what_its_report_shows_and_only_at_its_end(tmp_path):
    def nothing_yet(progress):
        assert not (progress.path / "wandb").exists()

    private = "privacy.name=central", "privacy.noise_multiplier=1.0"
    run = fj.run(SMALL, *private, out=tmp_path, callbacks=[fj.WandB(), nothing_yet], quiet=True)
    (log,) = logs_of(run)
    sent = set().union(*history_of(log).values())
    assert {"epsilon", "global_accuracy"} <= sent
    assert {"train_loss", "replies", "steps", "bytes_up", "bytes_down"} <= run.rows[0].keys() - sent
    assert {record.WhichOneof("record_type") for record in log}.isdisjoint({"stats", "output", "output_raw"})


def test_a_missing_extra_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(fj.UsageError, match=r"fedjax-lib\[wandb\]"):
        fj.run(SMALL, "output.wandb=true", out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_what_wandb_refuses_is_a_usage_error(tmp_path):
    with pytest.raises(fj.UsageError, match="sets id itself"):
        fj.WandB(id="mine")
    with pytest.raises(fj.UsageError, match="Weights & Biases refused the run"):
        fj.run(SMALL, out=tmp_path, callbacks=[fj.WandB(project="a/b")], quiet=True)
