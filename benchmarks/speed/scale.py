"""How fedjax_lib scales: with the population, the cohort, the data and the run's length; and how fast it starts.

Each measurement runs in a process of its own, so that peak memory is its own. Linux only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models

KEY = partial(jax.random.key, 0)


def federation(clients, each, features, x=None):
    rng = np.random.default_rng(0)
    rows = clients * each
    x = rng.random((rows, features), np.float32) if x is None else x
    examples = {"x": x, "y": rng.integers(10, size=rows, dtype=np.int32)}
    sizes = np.full(clients, each)
    return datasets.from_flat(examples, sizes, test=(examples, sizes))


class Run:
    def __init__(self, method, module, data, **options):
        self.algorithm = getattr(algorithms, method)(fj.classification(module), 0.05)
        self.data = data
        self.state = self.algorithm.init(KEY(), data)
        self.options = {"batch_size": 10, "key": KEY(), **options}

    def seconds(self, rounds):
        """Seconds a round."""
        started = time.perf_counter()
        self.state, _ = fj.simulate(self.algorithm, self.state, self.data, rounds=rounds, donate=True, **self.options)
        return (time.perf_counter() - started) / max(rounds, 1)


def in_turns(runs, rounds):
    turns = [[run.seconds(rounds) for run in runs] for _ in range(6)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def gigabytes(field="VmHWM"):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return round(int(line.split()[1]) * 1024 / 1e9, 3)


def population():
    """Milliseconds a round with 10,000 and with 1,000,000 clients, in cohorts of 100."""
    cases = {
        "fedavg, 16-200-200-10": ("fedavg", models.MLP(10), {}),
        "fedavg, 16-10": ("fedavg", models.Linear(10), {}),
        "scaffold, 16-10": ("scaffold", models.Linear(10), {}),
        "ditto, 16-10, 100 clients scored every round": (
            "ditto",
            models.Linear(10),
            {"eval_every": 1, "eval_clients": 100},
        ),
    }
    sizes = [federation(clients, 4, 16) for clients in (10_000, 1_000_000)]
    results = {}
    for name, (method, module, options) in cases.items():
        small, large = in_turns([Run(method, module, data, cohort_size=100, **options) for data in sizes], 100)
        results[name] = {
            "small_ms": round(1e3 * small, 2),
            "large_ms": round(1e3 * large, 2),
            "ratio": round(large / small, 2),
        }
    return results


def large_cohort():
    """Peak memory with a cohort of 10,000 on the mlp. The data counts once, though each device has a copy."""
    data = federation(10_000, 10, 784).replace(test=None)
    run = Run("fedavg", models.MLP(10), data, cohort_size=10_000)
    data_gb = fj.trees.size_in_bytes(data) / 1e9
    run.seconds(1)
    return {"seconds": round(run.seconds(1), 2), "data_gb": round(data_gb, 2), "peak_gb": gigabytes()}


def streamed_data():
    """The mlp workload from a memory map, beside the same on the devices."""
    with tempfile.TemporaryDirectory() as folder:
        data = federation(100, 600, 784)
        np.save(f"{folder}/x.npy", data.train.examples["x"])
        mapped = fj.on_host(
            data.replace(
                train=data.train.replace(
                    examples={**data.train.examples, "x": np.load(f"{folder}/x.npy", mmap_mode="r")}
                )
            )
        )
        runs = [Run("fedavg", models.MLP(10), each, cohort_size=10) for each in (data, mapped)]
        on_device, streamed = in_turns(runs, 10)
    same = jax.tree.all(jax.tree.map(np.array_equal, *(run.state.params for run in runs)))
    return {"on_device_seconds": round(on_device, 3), "streamed_seconds": round(streamed, 3), "same_bits": same}


def host_state():
    """SCAFFOLD on the mlp with 100,000 clients, whose dense table would take 80 GB."""
    data = federation(100_000, 2, 784)
    try:
        refusal = repr(Run("scaffold", models.MLP(10), data))
    except fj.UsageError as error:
        refusal = str(error).splitlines()[0]
    run = Run("scaffold", models.MLP(10), fj.on_host(data), cohort_size=100)
    run.seconds(10)
    return {
        "on_device": refusal,
        "seconds": round(run.seconds(10), 2),
        "visited": len(run.state.clients),
        "peak_gb": gigabytes(),
    }


def long_run():
    """Resident memory after each thousand rounds of SCAFFOLD, played ten a call."""
    run = Run("scaffold", models.MLP(10, (32,)), federation(100, 20, 64), cohort_size=10)
    resident = []
    for _ in range(5):
        for _ in range(100):
            run.seconds(10)
        resident.append(gigabytes("VmRSS"))
    return {"resident_gb": resident}


def compile_time():
    """Seconds to lower and compile FedAvg on a small MLP: the least of three, taken in turns."""
    base = {"clients": 100, "steps": 2, "max_rounds": 10, "cohort_size": 10}
    changes = {
        "base": {},
        "10,000 rounds": {"max_rounds": 10_000},
        "10,000 steps": {"steps": 10_000},
        "1,000,000 clients": {"clients": 1_000_000},
        "cohort of 10,000": {"clients": 10_000, "cohort_size": 10_000},
    }

    def seconds(clients, **options):
        durations = []

        def listen(event, duration, **_):
            if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
                durations.append(duration)

        run = Run("fedavg", models.MLP(10), federation(clients, 12, 4), **options)
        jax.monitoring.register_event_duration_secs_listener(listen)
        run.seconds(0)
        jax.monitoring.unregister_event_duration_listener(listen)
        return round(sum(durations), 1)

    turns = [{name: seconds(**base | change) for name, change in changes.items()} for _ in range(3)]
    return {name: min(turn[name] for turn in turns) for name in changes}


def start_up():
    """Seconds for whole commands, with an empty compilation cache and then with a full one."""
    with tempfile.TemporaryDirectory() as folder:

        def timed(*arguments):
            command = [Path(sys.executable).with_name("fedjax-lib"), *arguments]
            started = time.perf_counter()
            subprocess.run(
                command, cwd=folder, env={**os.environ, "FEDJAX_LIB_CACHE": folder}, check=True, capture_output=True
            )
            return round(time.perf_counter() - started, 2)

        return {
            "help": statistics.median(timed("--help") for _ in range(5)),
            "first run": timed("run"),
            "second run": timed("run"),
        }


MEASUREMENTS = {
    job.__name__: job for job in (population, large_cohort, streamed_data, host_state, long_run, compile_time, start_up)
}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        fj.use_all_cores()
        print(sys.argv[1], json.dumps(MEASUREMENTS[sys.argv[1]]()), flush=True)
    else:
        for name in sys.argv[1:] or MEASUREMENTS:
            subprocess.run([sys.executable, __file__, name], check=True)
