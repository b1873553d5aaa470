"""The accelerator benchmark: correctness checks, timings beside PyTorch, and a sweep of the engine's settings.

It needs JAX, Flax, optax, chex and PyTorch, downloads nothing, and runs from a checkout without installing.
It skips what would overrun its time budget, and says so. Results go to benchmarks/out/gpu.json as they come, and
it ends with a verdict on the goals. To run it in parts: `--jobs 'check/*'`, then `--add --jobs 'cifar/*'`, and so on.
"""

import argparse
import dataclasses
import functools
import gc
import json
import os
import time
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

import checkout

# isort: split
import agreement
import fresh
import goals
import jax
import numpy as np
import torch
from contenders import ours, torch_graph, torch_loop, torch_vmap
from workloads import TOLERANCE, WORKLOADS

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets

TIMED = ("cifar", "resnet18", "cnn", "ragged", "mlp", "logreg")
FLOAT64_TOLERANCE = 1e-9
STREAMS = 10
"""It divides every cohort."""


def set_precision(tf32):
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True


def shortened(name):
    workload = WORKLOADS[name]
    if name == "resnet18":  # The same weights, with little arithmetic.
        workload = dataclasses.replace(workload, input_shape=(8, 8, 3), sizes=(1, 2, 3, 4), batch=2)
    return workload.shortened()


def matches_torch(name, device):
    workload = shortened(name)
    distance = torch_loop.replay(workload, workload.clients(), agreement.record(workload), device)
    return {"distance": distance, "passed": distance < TOLERANCE}


def graph_matches_loop(name, device):
    workload = shortened(name)
    distance = torch_graph.distance_from_loop(workload, workload.clients(), device, streams=3)
    return {"distance": distance, "passed": distance < FLOAT64_TOLERANCE}


def settings_agree():
    """SCAFFOLD with dropout on unequal clients: chunk width, convolution, storage and resuming change only rounding."""
    workload = dataclasses.replace(WORKLOADS["cifar"], sizes=(23, 0, 7, 12, 1, 10))
    data = datasets.from_clients(workload.clients())
    key = jax.random.key(0)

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

    plain = change(data, "native", 1, [2])
    other = change(fj.on_host(data), "patches", 4, [1, 1])
    distance = float(np.linalg.norm(other - plain) / np.linalg.norm(plain))
    return {"distance": distance, "passed": distance < TOLERANCE}


@functools.lru_cache(maxsize=1)
def workload_and_clients(name, small):
    workload = shortened(name) if small else WORKLOADS[name]
    return workload, workload.clients()


def timing(prepare, name, small, **settings):
    """Seconds a round, from a call that lasts about a second. The first round includes compiling or capturing."""

    def seconds(rounds):
        started = time.perf_counter()
        play(rounds)
        return (time.perf_counter() - started) / rounds

    workload, clients = workload_and_clients(name, small)
    started = time.perf_counter()
    play = prepare(workload, clients, **settings)
    play(1)
    first = time.perf_counter() - started
    rounds = int(np.clip(1 / seconds(1), 2, 3 if small else 1000))
    return {"seconds_a_round": seconds(rounds), "first_round_seconds": first}


def peers(name):
    """The ways of running a workload in PyTorch, by the names of their jobs."""
    ways = {
        "loop": torch_loop.prepare,
        "graph": torch_graph.prepare,
        f"graph, {STREAMS} streams": partial(torch_graph.prepare, streams=STREAMS),
    }
    if name == "resnet18":  # Convolutions prefer channels last, and group norm may not.
        ways |= {f"{way}, channels first": partial(prepare, channels_last=False) for way, prepare in ways.items()}
    return {f"{name}/torch {way}": prepare for way, prepare in {**ways, "vmap": torch_vmap.prepare}.items()}


def jobs(device, small):
    """What to measure, the most important first."""

    def ours_on(name, task_options=None, **options):
        return partial(timing, ours.prepare, name, small, task_options=task_options, **options)

    for name in ("ragged", "cnn", "resnet18"):
        yield f"check/{name} matches torch", partial(matches_torch, name, device)
        yield f"check/{name} graph matches loop", partial(graph_matches_loop, name, device)
    yield "check/settings agree", settings_agree
    yield "check/same bits", partial(fresh.same_bits, small)
    yield "cifar/published run", partial(fresh.in_new_process, fresh.published_run, small)
    for name in TIMED:
        yield f"{name}/fedjax_lib", ours_on(name)
        if name in ("cifar", "resnet18"):
            yield f"{name}/not deterministic", ours_on(name, deterministic=False)
        for job, prepare in peers(name).items():
            yield job, partial(timing, prepare, name, small, device=device)
    yield "sweep/cifar bfloat16", ours_on("cifar", {"compute_dtype": "bfloat16"})
    for name, widths in {"cifar": (50, 10, 1), "cnn": (10, 1)}.items():
        for width in widths:
            for convolution in ("patches", "native"):
                job = ours_on(name, {"convolution": convolution}, chunk_width=width)
                yield f"sweep/{name} {convolution}, width {width}", job
    for name, widths in {"resnet18": (10, 1), "ragged": (25, 10)}.items():
        for width in widths:
            yield f"sweep/{name} width {width}", ours_on(name, chunk_width=width)


def attempt(name, job):
    set_precision(tf32=not name.startswith("check/"))
    try:
        result = job()
    except (RuntimeError, fj.UsageError) as error:  # Out of memory, most likely. The rest can still run.
        result = {"error": str(error)[:300], "passed": False}
    gc.collect()
    torch.cuda.empty_cache()  # JAX cannot use what PyTorch keeps.
    return result


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as 'cifar/*'")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="but not these")
    parser.add_argument("--list", action="store_true", help="print the names of the chosen jobs, and run none")
    parser.add_argument("--add", action="store_true", help="keep the results that --out holds, for one verdict")
    parser.add_argument("--budget", type=float, default=400, help="start nothing after this many seconds")
    parser.add_argument("--small", action="store_true", help="tiny workloads, to try the script without a GPU")
    parser.add_argument("--out", type=Path, default=checkout.ROOT / "benchmarks" / "out" / "gpu.json")
    return parser.parse_args()


def matching(names, patterns):
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SystemExit(f"No job matches {pattern!r}. --list prints their names.")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def earlier_results(path, setting):
    """Times are comparable only within one setting."""
    report = json.loads(path.read_text()) if path.exists() else {**setting, "results": {}}
    if other := {name: report.get(name) for name in setting if report.get(name) != setting[name]}:
        raise SystemExit(f"{path} was measured with {other}, and this run has {setting}. Leave out --add.")
    return report["results"]


def main():
    arguments = parse_arguments()
    started = time.perf_counter()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    known = dict(jobs(device, arguments.small))
    skipped = matching(known, arguments.skip)
    chosen = [name for name in matching(known, arguments.jobs) if name not in skipped]
    if arguments.list:
        print(*chosen, sep="\n")
        return
    if not arguments.small and (jax.default_backend(), device) != ("gpu", "cuda"):
        raise SystemExit(
            f"JAX is on {jax.default_backend()} and PyTorch on {device}. Both need the GPU, or pass --small."
        )
    card = jax.devices()[0].device_kind
    setting = {"device": card, "jax": jax.__version__, "torch": torch.__version__, "small": arguments.small}
    results = earlier_results(arguments.out, setting) if arguments.add else {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        in_time = time.perf_counter() - started < arguments.budget
        results[name] = attempt(name, known[name]) if in_time else results.get(name, {"skipped": "out of time"})
        print(
            f"{time.perf_counter() - started:4.0f} s  {name}: {results[name] if in_time else 'out of time'}", flush=True
        )
        arguments.out.write_text(json.dumps({**setting, "results": results}, indent=2) + "\n")
    size = "small" if arguments.small else "full"
    print(f"\nThe goals are for full workloads on an H100. These were {size}, on {card}.")
    print(*goals.verdict(results, {name: list(peers(name)) for name in TIMED}), sep="\n")
    if failed := [name for name, result in results.items() if not result.get("passed", True)]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
