"""Launches as a cluster makes them: platforms, addresses, folders, signals, callbacks and the cache of programs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from commands import cli, rows_of, summary_of

import fedjax_lib as fj
from fedjax_lib.experiment import cluster, launch
from fedjax_lib.experiment.programs import Store
from fedjax_lib.experiment.stored.folder import RunFolder, local_path

pytestmark = pytest.mark.xdist_group("cluster")
PYTHON = [sys.executable, "-P"]
# Five clients leave the table of four devices padded.
SMALL = ["algorithm.name=scaffold", "model.name=linear", "partition.clients=5", "cohort.size=4", "output.report=false"]
LAB = """
import hashlib, json, os, pathlib, sys
import jax, numpy as np
import fedjax_lib as fj

RANK = os.environ.get("RANK")


class Looks(fj.Callback):
    def __init__(self):
        self.file = open("seen.jsonl", "x")

    def on_evaluation(self, progress):
        if progress.round == 2:  # The state is not asked for every time.
            return
        state = progress.state
        scores = fj.evaluate(progress.algorithm, state, progress.data, key=jax.random.key(0))
        seen = {
            "round": progress.round,
            "loss": float(scores["global_loss"]),
            "bias": np.asarray(state.params["head"]["bias"]).tolist(),
            "clients": jax.numpy.abs(jax.tree.leaves(state.clients)[0]).sum(1).tolist(),
        }
        print(json.dumps(seen), file=self.file, flush=True)
        if progress.round == 3:
            progress.stop()


def raises(progress):
    raise ZeroDivisionError("the callback's own")


def stuck():
    pathlib.Path(f"stuck-{RANK}").touch()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Like the compiler, it lets no Python handler run.


def unreadable_on_one():
    if RANK == "1":
        raise fj.UsageError("This host lacks the data.")
    stuck()
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "cluster_lab.py").write_text(LAB)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("cluster_lab", None)


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """Hosts that share no cache."""
    return [tmp_path_factory.mktemp("home") for _ in range(2)]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def started(commands, homes, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, command in enumerate(commands):
            own = {"RANK": str(rank), "FEDJAX_LIB_CACHE": str(homes[rank]), "JAX_NUM_CPU_DEVICES": "2"}
            log = stack.enter_context(Path(f"{rank}.log").open("w"))
            env = inherited | own | {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": str(rank)} | variables
            processes.append(
                stack.enter_context(subprocess.Popen([*PYTHON, *command], env=env, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)
        yield processes


def pair(*arguments):
    options = ["--coordinator", free_address(), "--processes", "2", "--process-id"]
    return [["-m", "fedjax_lib", *arguments, *options, rank] for rank in "01"]


def ended(processes, status, timeout=180):
    """Their outputs. After a failure, JAX by itself takes 100 s to notice a lost process and 300 s to give up."""
    statuses = [process.wait(timeout) for process in processes]
    logs = [Path(f"{rank}.log").read_text() for rank in range(len(processes))]
    assert statuses == [status] * len(processes), "\n".join(logs)
    return logs


def until(condition, processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), Path("0.log").read_text()
        time.sleep(0.02)


@pytest.mark.slow
def test_a_callback_computes_on_the_whole_state_once_and_the_next_launch_starts_warm_and_fails_as_one(lab, homes):
    settings = *SMALL, "rounds=9", "output.callbacks=cluster_lab:Looks"
    with started(pair("run", *settings, "--out", "two"), homes) as processes:
        ended(processes, 0)
    seen = [json.loads(line) for line in (lab / "seen.jsonl").rename("two.jsonl").read_text().splitlines()]
    assert (summary_of(lab / "two")["status"], [each["round"] for each in seen]) == ("stopped", [1, 3])
    assert seen[-1]["loss"] == pytest.approx(rows_of(lab / "two")[-1]["global_loss"], abs=1e-5)

    settings_that_fail = *SMALL, "rounds=9", "output.callbacks=cluster_lab:raises"
    with started(pair("run", *settings_that_fail, "--out", "again"), homes, JAX_LOG_COMPILES="1") as processes:
        logs = ended(processes, 1, timeout=90)
    assert "process 0 failed: ZeroDivisionError: the callback's own" in logs[1]
    assert all("cache hit for 'jit_play_rounds'" in log for log in logs)

    fj.run(*settings, "execution.devices=1", out="one", quiet=True)
    for each, line in zip(seen, (lab / "seen.jsonl").read_text().splitlines(), strict=True):
        for name, expected in json.loads(line).items():
            np.testing.assert_allclose(each[name], expected, atol=1e-4, strict=True)


@pytest.mark.slow
def test_two_processes_resume_on_the_frozen_weights_of_a_warm_start_and_keep_their_members(lab, homes):
    settings = *SMALL, "model.name=mlp", "model.hidden=[5]", "rounds=1"
    first = fj.run(*settings, "seed=3", "execution.devices=1", out="first", quiet=True).model()
    settings += "model.start_from=first", "model.trainable=head", "output.members=true"
    for command in (("run", *settings, "--out", "two"), ("resume", "two", "rounds=2")):
        with started(pair(*command), homes) as processes:
            ended(processes, 0)
    two = fj.load("two")
    np.testing.assert_array_equal(two.model()["params"]["Dense_0"]["kernel"], first["params"]["Dense_0"]["kernel"])
    assert two.members.groupby("round")["client"].nunique().tolist() == [4, 4]


@pytest.mark.slow
def test_sigterm_to_one_process_saves_the_run_of_both(lab, homes):
    with started(pair("run", *SMALL, "rounds=100000", "--out", "run"), homes) as processes:
        until(RunFolder(lab / "run").read_metrics, processes)
        processes[1].terminate()
        logs = ended(processes, 130, timeout=60)
    played = len(rows_of(lab / "run"))
    assert f"saved at round {played}." in logs[0]
    assert (lab / "run" / "checkpoints" / str(played)).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "sweep", "two processes"])
def test_sigterm_during_start_up_ends_everything_at_once(lab, homes, command):
    settings = "data.name=cluster_lab:stuck", "--out", "run"
    commands = {
        "run": [["-m", "fedjax_lib", "run", *settings]],
        "sweep": [["-m", "fedjax_lib", "sweep", *settings, "--vary", "algorithm.learning_rate=0.1,0.2"]],
        "two processes": pair("run", *settings),
    }[command]
    with started(commands, homes) as processes:
        until(lambda: len(list(lab.glob("stuck-*"))) == len(processes), processes)
        processes[-1].terminate()
        assert "Stopped" in ended(processes, 130, timeout=30)[0]


@pytest.mark.slow
def test_sigterm_ends_a_process_whose_partner_never_comes(lab, homes):
    command = pair("run", "--out", "run")[0]
    host, port = command[command.index("--coordinator") + 1].split(":")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    with started([command], homes) as processes:
        until(listens, processes)
        processes[0].terminate()
        ended(processes, 130, timeout=30)


@pytest.mark.slow
def test_a_mistake_on_one_host_ends_both_and_leaves_no_folder(lab, homes):
    with started(pair("run", "data.name=cluster_lab:unreadable_on_one", "--out", "run"), homes) as processes:
        assert all("This host lacks the data" in log for log in ended(processes, 2, timeout=90))
    assert not (lab / "run").exists()


FROM_PYTHON = """
import os, pathlib, shutil, sys, threading
import jax, pytest
import fedjax_lib as fj
from fedjax_lib.experiment import launch
from fedjax_lib.experiment.running import dispatch

address, rank, settings = sys.argv[1], int(os.environ["RANK"]), sys.argv[2:]
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
launch._SECONDS_TO_APPEAR, dispatch._BYTES_AT_ONCE = 2.0, 1
with pytest.raises(fj.UsageError, match="not shared: process 1"):
    fj.run(*settings, out=f"host-{rank}")
with pytest.raises(fj.UsageError, match="one process"):
    fj.sweep(*settings, vary={"seed": [1]}, out="sweep")

tables = []
if rank:  # The folder shows late on this host.
    threading.Timer(1, os.symlink, ["run", "late"]).start()
callbacks = [] if rank else [lambda progress: tables.append(jax.tree.leaves(progress.state.clients)[0])]
run = fj.run(*settings, out="late" if rank else "run", callbacks=callbacks)
assert run.summary["rounds"] == 1
assert rank or (tables[0].shape, int(tables[0].any(1).sum())) == ((5, 10), 4)

shutil.copytree("run", f"copy-{rank}", ignore=shutil.ignore_patterns(".*"))
with pytest.raises(fj.UsageError, match="not shared: process 1"):
    fj.resume(f"copy-{rank}", "rounds=2")
"""


@pytest.mark.slow
def test_from_python_a_late_folder_serves_and_one_that_is_not_shared_is_refused(lab, homes):
    with started([["-c", FROM_PYTHON, free_address(), *SMALL, "rounds=1"]] * 2, homes) as processes:
        ended(processes, 0)
    assert not [*lab.glob("host-*"), *lab.glob("*/.probe*")]
    assert summary_of(lab / "copy-0") == summary_of(lab / "run")


ON_AN_ACCELERATOR = """
import jax, numpy as np, sys
from jax._src import xla_bridge
import fedjax_lib as fj

xla_bridge.register_backend_factory("tpu", xla_bridge.make_cpu_client)
assert fj.use_all_cores() == 0
assert fj.run(*sys.argv[1:], out="run").summary["rounds"] == 1
assert jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), "float32"), np.float32(1)) == -1
assert fj.resume("run", "rounds=2").summary["rounds"] == 2
assert jax.devices() == jax.devices("tpu")
"""


@pytest.mark.slow
def test_a_run_and_host_callbacks_work_where_jax_platforms_leaves_out_the_cpu(lab, homes):
    with started([["-c", ON_AN_ACCELERATOR, *SMALL, "rounds=1"]], homes, JAX_PLATFORMS="tpu") as processes:
        ended(processes, 0)


def test_a_missing_accelerator_is_not_replaced_by_the_cpu(tmp_path):
    before = jax.devices() and jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cuda")
    try:
        assert "finds no such device" in cli("run", "--out", tmp_path / "run", status=2).stderr
    finally:
        jax.config.update("jax_platforms", before)


@pytest.mark.parametrize("host", ["node0", "10.0.0.1", "127.0.0.1", "localhost", "[::1]"])
def test_the_coordinator_listens_on_loopback_only_if_that_was_asked_for(monkeypatch, host):
    address = f"{host}:7000"
    private = host not in ("node0", "10.0.0.1")
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    cluster.join(address, 2, 0)
    assert initialize.call_args.kwargs["coordinator_bind_address"] == (address if private else None)
    with pytest.raises(fj.UsageError, match="HOST:PORT"):
        cluster.join("node0", 2, 0)


@pytest.mark.parametrize(("own_name", "offered"), [("127.0.1.1", {"hostname": "from 10.0.0.1"}), ("10.0.0.1", {})])
def test_cpus_are_reached_at_an_address_that_other_hosts_can_use(monkeypatch, own_name, offered):
    store = mock.Mock(**{"blocking_key_value_get.return_value": "10.0.0.1"})
    state = SimpleNamespace(coordinator_address="node0:7000", client=store, process_id=0, num_processes=2)
    monkeypatch.setattr(cluster, "global_state", state)
    monkeypatch.setattr(cluster, "_resolved", lambda _: own_name)
    monkeypatch.setattr(cluster, "_own_address_towards", "from {}".format)
    monkeypatch.setattr(cluster._jax, "make_gloo_tcp_collectives", dict)
    cluster.offer_reachable_address()
    assert cluster._jax.make_gloo_tcp_collectives() == offered


@pytest.mark.parametrize("url", ["gs://bucket/run", "S3://bucket", "https://example.org/a.png", "cache::s3://bucket/a"])
def test_a_url_is_refused_before_anything_is_made_or_joined(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "join", mock.Mock(side_effect=AssertionError))
    writers = ["run"], ["run", "--distributed"], ["sweep"], ["compare", "fedavg"], ["report", "."], ["inspect"]
    readers = ["resume"], ["resume", "--distributed"], ["report"]
    for command in [*([*each, "--out"] for each in writers), *readers]:
        assert "Mount the bucket" in cli(*command, url, status=2).stderr
    calls = [fj.resume, fj.report, fj.load, fj.Run, fj.Study, lambda out: fj.compare(["fedavg"], out=out)]
    calls += [lambda out, call=call: call(out=out) for call in (fj.run, fj.sweep, fj.report, fj.Run(".").write_report)]
    for call in calls:
        for given in (url, Path(url)):
            with pytest.raises(fj.UsageError, match="Mount the bucket"):
                call(given)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["runs/12:30", "run-12:30/a", "C:/runs", "/mnt/gs:/a", "."])
def test_a_colon_alone_makes_no_url(path):
    assert local_path(path) == Path(path)


def test_a_study_is_not_resumed_by_several_processes(tmp_path):
    (tmp_path / "study.json").write_text("{}")
    assert "one process" in cli("resume", tmp_path, "--distributed", status=2).stderr
    assert not launch.is_distributed()


def test_a_signal_in_the_last_round_still_ends_the_calling_program(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fj.run(*SMALL, "execution.devices=1", "rounds=1", out=tmp_path, callbacks=[lambda _: signal.raise_signal(15)])
    assert summary_of(tmp_path)["status"] == "finished"


def test_the_cache_drops_what_was_used_longest_ago_whoever_wrote_it(tmp_path):
    for age, key in enumerate("abc"):  # As JAX writes them without a limit.
        (tmp_path / f"{key}-cache").write_bytes(b"x" * 100)
        os.utime(tmp_path / f"{key}-cache", (age, age))
    store = Store(tmp_path, 300)
    assert store.get("a") == b"x" * 100
    store.put("d", b"y" * 100)
    store.put("too large", b"z" * 301)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "d-cache"]


def test_runs_that_share_the_cache_never_read_half_a_program(tmp_path):
    read = []
    size = 100_000

    def use():
        store = Store(tmp_path, 8 * size)
        for key in list(map(str, range(12))) * 5:
            store.put(key, b"x" * size)
            read.append(store.get(key))

    threads = [threading.Thread(target=use) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(read) == 240
    assert {len(program) for program in read if program is not None} == {size}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 8 * size
