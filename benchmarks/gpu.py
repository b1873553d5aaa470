"""The accelerator benchmark: correctness checks, a sweep of the engine's settings, and timings beside PyTorch.

It needs JAX, Flax, optax, chex and PyTorch, downloads nothing, and runs from a checkout without installing.
It skips what would overrun its time budget, and says so. Results go to benchmarks/out/gpu.json as they come.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
ROOT = Path(__file__).resolve().parents[1]
if importlib.util.find_spec("fedjax_lib") is None:
    sys.path.append(str(ROOT))
    # The checkout keeps `algorithms/` and `datasets/` beside the package.
    importlib.import_module("fedjax_lib").__path__.append(str(ROOT))

import agreement  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from contenders import ours, torch_loop, torch_vmap  # noqa: E402
from workloads import STANDARD, TOLERANCE, WORKLOADS  # noqa: E402

import fedjax_lib as fj  # noqa: E402
from fedjax_lib import algorithms, datasets  # noqa: E402


def set_precision(tf32):
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True


def matches_torch(name, device):
    workload = WORKLOADS[name].shortened()
    distance = torch_loop.replay(workload, workload.clients(), agreement.record(workload), device)
    return {"distance": distance, "passed": distance < TOLERANCE}


def settings_agree():
    """SCAFFOLD with dropout on unequal clients: chunk width, convolution, storage and resuming change only rounding."""
    workload = dataclasses.replace(WORKLOADS["cifar"], sizes=(23, 0, 7, 12, 1, 10))
    data, key = datasets.from_clients(workload.clients()), jax.random.key(0)

    def change(data, convolution, width, pieces):
        algorithm = algorithms.scaffold(fj.classification(ours.Stock(workload.layers), convolution=convolution), 0.01)
        state = start = algorithm.init(key, data)
        for rounds in pieces:
            state, _ = fj.simulate(
                algorithm, state, data, rounds=rounds, cohort_size=4, batch_size=10, key=key, chunk_width=width
            )
        return np.concatenate(
            [
                np.subtract(*pair).ravel()
                for pair in zip(*map(jax.tree.leaves, (state.params, start.params)), strict=True)
            ]
        )

    plain, other = change(data, "native", 1, [2]), change(fj.on_host(data), "patches", 4, [1, 1])
    distance = float(np.linalg.norm(other - plain) / np.linalg.norm(plain))
    return {"distance": distance, "passed": distance < TOLERANCE}


def timing(prepare, workload, clients, **settings):
    """Seconds a round, from a call that lasts about a second."""

    def seconds(rounds):
        started = time.perf_counter()
        play(rounds)
        return (time.perf_counter() - started) / rounds

    play = prepare(workload, clients, **settings)
    first, estimate = seconds(1), seconds(1)
    return {"seconds_a_round": seconds(int(np.clip(1 / estimate, 1, 1000))), "first_round_seconds": first}


def published_run(workload, clients, rounds):
    """pfl-research's benchmark: 1500 rounds, scoring 10,000 test images after every tenth. Compiling included."""
    started, test = time.perf_counter(), {name: np.concatenate([c[name] for c in clients[:200]]) for name in "xy"}
    algorithm, state, _ = ours.start(workload, clients[:1])
    data, options = (
        datasets.from_clients(clients, test=test),
        {"cohort_size": workload.cohort, "batch_size": workload.batch},
    )
    _, history = fj.simulate(algorithm, state, data, rounds=rounds, eval_every=10, key=jax.random.key(0), **options)
    return {"rounds": rounds, "seconds": time.perf_counter() - started, "passed": bool(history["applied"].all())}


def jobs(device, small):
    """What to measure, the most important first."""
    set_precision(tf32=False)
    yield "check/ragged matches torch", partial(matches_torch, "ragged", device)
    yield "check/cnn matches torch", partial(matches_torch, "cnn", device)
    yield "check/settings agree", settings_agree
    set_precision(tf32=True)
    workloads = {name: WORKLOADS[name].shortened() if small else WORKLOADS[name] for name in reversed(STANDARD)}
    clients = {name: workload.clients() for name, workload in workloads.items()}

    def ours_on(name, chunk_width=None, **task_options):
        settings = {"task_options": task_options, "chunk_width": chunk_width, "max_rounds": 1000}
        return partial(timing, ours.prepare, workloads[name], clients[name], **settings)

    for name, workload in workloads.items():
        yield f"{name}/fedjax_lib", ours_on(name)
        yield f"{name}/torch loop", partial(timing, torch_loop.prepare, workload, clients[name], device=device)
        yield f"{name}/torch vmap", partial(timing, torch_vmap.prepare, workload, clients[name], device=device)
    yield "cifar/published run", partial(published_run, workloads["cifar"], clients["cifar"], 10 if small else 1500)
    yield "cifar/bfloat16", ours_on("cifar", compute_dtype="bfloat16")
    for name, widths in {"cifar": (50, 10, 1), "cnn": (10, 1)}.items():
        for width in widths:
            for convolution in ("patches", "native"):
                yield f"{name}/{convolution}, width {width}", ours_on(name, width, convolution=convolution)
    for width in (25, 10):
        yield f"ragged/width {width}", ours_on("ragged", width)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=400, help="start nothing after this many seconds")
    parser.add_argument("--small", action="store_true", help="tiny workloads, to try the script without a GPU")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "out" / "gpu.json")
    arguments, started = parser.parse_args(), time.perf_counter()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not arguments.small and (jax.default_backend(), device) != ("gpu", "cuda"):
        raise SystemExit(
            f"JAX is on {jax.default_backend()} and PyTorch on {device}. Both need the GPU, or pass --small."
        )
    results = {}
    report = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "torch": torch.__version__,
        "results": results,
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name, job in jobs(device, arguments.small):
        try:
            results[name] = job() if time.perf_counter() - started < arguments.budget else {"skipped": "out of time"}
        except (RuntimeError, fj.UsageError) as error:  # Out of memory, most likely. The rest can still run.
            results[name] = {"error": str(error)[:300], "passed": False}
        print(f"{time.perf_counter() - started:4.0f} s  {name}: {results[name]}", flush=True)
        arguments.out.write_text(json.dumps(report, indent=2) + "\n")
    if failed := [name for name, result in results.items() if not result.get("passed", True)]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
