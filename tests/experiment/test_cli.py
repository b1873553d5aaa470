"""The command line as users meet it, in this process where that is enough and in real ones where it is not."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib

import orbax.checkpoint as ocp
import pytest
from commands import assert_same_run, cli, rows_of, summary_of

from fedjax_lib.experiment.stored import folder

# Adam, a schedule, client state, dropout and faults: everything that a checkpoint could forget.
STATEFUL = [
    "algorithm.name=scaffold", "algorithm.server_optimizer=adam", "algorithm.server_learning_rate=0.01",
    "algorithm.learning_rate_decay=0.99", "model.hidden=8", "model.dropout=0.1", "cohort.dropouts=0.2",
    "checkpoint.every=3", "execution.devices=2", "output.report=false",
]  # fmt: skip
COMMAND = [sys.executable, "-P", "-m", "fedjax_lib"]
OPTIMISED = True
pytestmark = pytest.mark.xdist_group("cli")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    cli("run", *STATEFUL, "rounds=8", "--out", path)
    return path


def test_the_default_run_learns_and_fills_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli("run", report=True).stdout
    (path,) = (tmp_path / "runs").iterdir()
    summary = summary_of(path)
    config = tomllib.loads((path / "config.toml").read_text())
    assert summary["accuracy"] >= 0.9
    assert f"{summary['accuracy']:.1%}" in output
    assert [summary[name] for name in ("rounds", "clients", "train_examples", "test_examples")] == [100, 20, 1437, 360]
    assert [row["round"] for row in rows_of(path)] == list(range(1, 101))
    assert (config["partition"]["name"], config["cohort"]["size"], config["execution"]["chunk_width"]) == (
        "dirichlet",
        10,
        1,
    )
    assert sorted(entry.name for entry in (path / "checkpoints").iterdir()) == ["100", "50"]
    report = (path / "report.html").read_text()
    assert report.count("<svg") >= 4
    assert "src=" not in report


@pytest.mark.slow
@pytest.mark.real_data("mnist")
def test_fedavg_reaches_97_percent_on_mnist(tmp_path):
    cli("run", "fedavg_mnist_iid", "evaluation.every=100", "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] >= 0.97


@pytest.mark.slow
@pytest.mark.real_data("fashion_mnist")
def test_a_cnn_with_batch_norm_and_augmentation_learns_fashion_mnist(tmp_path):
    settings = "data.name=fashion_mnist model.name=cnn model.channels=4,8 model.hidden=16 model.norm=batch"
    settings += " augment.flip=true augment.crop=1 partition.name=iid cohort.size=2 cohort.steps=50 rounds=3"
    cli("run", *settings.split(), "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] > 0.55


def test_a_longer_resume_and_a_rerun_of_the_saved_config_give_the_same_bits(unbroken, tmp_path):
    cli("run", unbroken / "config.toml", "rounds=4", "--out", tmp_path)
    cli("resume", tmp_path, "rounds=8")
    assert_same_run(tmp_path, unbroken)
    assert (tmp_path / "config.toml").read_text() == (unbroken / "config.toml").read_text()


def test_a_half_written_checkpoint_and_metrics_line_are_passed_over(unbroken, tmp_path):
    path = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(path / "checkpoints" / "8" / "d")
    (path / "checkpoints" / "8" / "manifest.ocdbt").write_bytes(b"cut")
    (path / "checkpoints" / "9.orbax-checkpoint-tmp").mkdir()
    with (path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 9, "appl')
    assert "from round 6" in cli("resume", path).stderr
    assert_same_run(path, unbroken)


@pytest.mark.parametrize("where", ["checkpoint", "metrics", "summary"])
def test_a_full_disk_stops_the_run_and_loses_nothing(unbroken, tmp_path, monkeypatch, where):
    owner, name, error = {
        "checkpoint": (ocp.StandardCheckpointer, "save", ValueError("RESOURCE_EXHAUSTED: No space left on device")),
        "metrics": (folder.RunFolder, "append_metrics", OSError(errno.ENOSPC, "No space left on device")),
        "summary": (folder.RunFolder, "write_summary", OSError(errno.ENOSPC, "No space left on device")),
    }[where]
    original = getattr(owner, name)
    calls = []

    def fill_up(*arguments, **options):
        calls.append(name)
        if len(calls) == {"checkpoint": 2, "metrics": 5, "summary": 1}[where]:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, fill_up)
    message = cli("run", *STATEFUL, "rounds=8", "--out", tmp_path, status=1).stderr
    assert "No space left" in message
    assert f"fedjax-lib resume {tmp_path}" in message
    cli("resume", tmp_path)
    assert_same_run(tmp_path, unbroken)


def stop_when(condition, number, *arguments):
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 240
    while not condition() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)
    process.send_signal(number)
    return process.communicate()[1], process.returncode


@pytest.mark.slow
def test_real_processes_survive_kill_and_ctrl_c(tmp_path):
    path = tmp_path / "run"
    whole = tmp_path / "whole"
    arguments = [*STATEFUL, "rounds=60"]

    def lines():
        return (path / "metrics.jsonl").read_text().count("\n") if (path / "metrics.jsonl").exists() else 0

    def saving():
        return lines() > 5 and any("tmp" in name for name in os.listdir(path / "checkpoints"))  # noqa: PTH208

    assert stop_when((path / "request.json").exists, signal.SIGKILL, "run", *arguments, "--out", path)[1] == -9
    assert stop_when(saving, signal.SIGKILL, "resume", path)[1] == -9
    reached = lines()
    message, status = stop_when(lambda: lines() > reached, signal.SIGINT, "resume", path)
    assert status == 130
    assert f"saved at round {lines()}. Continue with: fedjax-lib resume {path}" in message
    assert (path / "checkpoints" / str(lines())).is_dir()
    for command in (["resume", path], ["run", *arguments, "--out", whole]):
        subprocess.run([*COMMAND, *command], check=True)
    assert_same_run(path, whole)


@pytest.mark.slow
def test_a_run_resumes_on_another_device_count(unbroken, tmp_path):
    cli("run", unbroken / "config.toml", "rounds=4", "--out", tmp_path)
    cli("resume", tmp_path, "rounds=8", "execution.devices=1")
    assert summary_of(tmp_path)["test"] == pytest.approx(summary_of(unbroken)["test"], abs=1e-4)


@pytest.mark.slow
def test_a_run_streamed_from_the_host_resumes_exactly_and_agrees_with_the_devices(unbroken, tmp_path):
    for name, rounds in (("whole", 8), ("halves", 4)):
        cli("run", *STATEFUL, "execution.storage=host", f"rounds={rounds}", "--out", tmp_path / name)
    cli("resume", tmp_path / "halves", "rounds=8")
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    assert summary_of(tmp_path / "whole")["test"] == pytest.approx(summary_of(unbroken)["test"], abs=1e-4)


def two_processes(*arguments, devices):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2", "--process-id"]
    options = {"env": {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*COMMAND, *arguments, *cluster, rank], **options) for rank in "01"]
    try:
        return [(process.communicate(timeout=240)[0].count("Finished"), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_processes_agree_with_one_and_their_run_resumes_on_other_devices(unbroken, tmp_path):
    """The 20 clients' table is padded to 24 rows on 6 devices, and to none on 2 or 1."""
    assert two_processes("run", *STATEFUL, "rounds=3", "--out", tmp_path, devices=3) == [(1, 0), (0, 0)]
    assert tomllib.loads((tmp_path / "config.toml").read_text())["execution"]["devices"] == 6
    assert {"ocdbt.process_0", "ocdbt.process_1"} <= {entry.name for entry in (tmp_path / "checkpoints/3").iterdir()}
    assert two_processes("run", "--out", tmp_path, devices=1) == [(0, 2), (0, 2)]
    assert two_processes("resume", tmp_path, "rounds=6", devices=1) == [(1, 0), (0, 0)]
    cli("resume", tmp_path, "rounds=8", "execution.devices=1", "execution.storage=replicated")
    for row, expected in zip(rows_of(tmp_path), rows_of(unbroken), strict=True):
        assert row == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_two_processes_send_each_other_the_examples_of_a_balanced_cohort(tmp_path):
    stateless = ["model.name=linear", "cohort.size=6", "rounds=4", "output.report=false"]
    assert two_processes("run", *stateless, "--out", tmp_path / "two", devices=2) == [(1, 0), (0, 0)]
    cli("run", *stateless, "execution.devices=1", "--out", tmp_path / "one")
    for row, expected in zip(rows_of(tmp_path / "two"), rows_of(tmp_path / "one"), strict=True):
        assert row == pytest.approx(expected, abs=1e-4)


def test_divergence_stops_the_run_and_says_so(tmp_path):
    result = cli("run", *STATEFUL, "algorithm.learning_rate=1e30", "cohort.steps=5", "--out", tmp_path, status=1)
    assert "diverged in round 1" in result.stderr
    assert (summary_of(tmp_path)["status"], len(rows_of(tmp_path))) == ("diverged", 1)


def test_a_folder_is_never_overwritten_or_changed_by_a_refused_resume(unbroken, tmp_path):
    def contents():
        return {file: file.read_bytes() for file in unbroken.rglob("*") if file.is_file()}

    before = contents()
    assert "never overwritten" in cli("run", "--out", unbroken, status=2).stderr
    assert "8 are already completed" in cli("resume", unbroken, "rounds=5", status=2).stderr
    assert "seed cannot change" in cli("resume", unbroken, "seed=1", status=2).stderr
    with folder.RunFolder.open(unbroken):
        assert "Another process" in cli("resume", unbroken, status=2).stderr
    assert contents() == before
    assert "not a run folder" in cli("resume", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"), [("seed = 0", "seed = 1", "other data"), ("    8,", "    9,", "does not fit")]
)
def test_an_edited_config_does_not_meet_the_old_checkpoints(unbroken, tmp_path, old, new, message):
    path = shutil.copytree(unbroken, tmp_path / "run")
    (path / "config.toml").write_text((path / "config.toml").read_text().replace(old, new))
    assert "config.toml was edited" in cli("resume", path, status=2).stderr
    (path / "origin.json").unlink()
    assert message in cli("resume", path, status=2).stderr
    assert (path / "checkpoints" / "8").is_dir()


@pytest.mark.parametrize(
    "mistake", ["rouns=3", "data.name=synthetic model.name=cnn", "model.name=linear aggregator.name=krum cohort.size=2"]
)
def test_a_mistake_exits_with_2_and_leaves_no_folder(mistake, tmp_path):
    assert "Error: " in cli("run", *mistake.split(), "--out", tmp_path / "run", status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "member"),
    [
        ("algorithms", "pfedhn"),
        ("datasets", "mnist"),
        ("partitions", "shards"),
        ("models", "cnn"),
        ("recipes", "ditto"),
        ("keys", "cohort.size"),
    ],
)
def test_list(kind, member):
    entries = json.loads(cli("list", kind, "--json").stdout)
    assert member in [entry["name"] for entry in entries]
    assert all(entry["summary"] for entry in entries)
    assert member in cli("list", kind).stdout
    assert member in cli("list", kind, member).stdout


def test_help_does_not_import_jax():
    script = "import sys, fedjax_lib.experiment.cli; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "False\n"
