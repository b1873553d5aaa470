"""One contender on one workload, in a process of its own. `cpu.py` starts it and asks it for timings."""

import importlib
import json
import resource
import sys
import time

import numpy as np
from workloads import WORKLOADS


def reply(**figures):
    print("RESULT", json.dumps(figures), flush=True)


def serve(contender, name, settings):
    """Report the time to the first round, imports included; then time some rounds for each line of input."""
    workload = WORKLOADS[name]
    clients = workload.clients()
    started = time.perf_counter()
    module = importlib.import_module(f"contenders.{contender}")
    getattr(module, "start_up", lambda: None)()
    play = module.prepare(workload, clients, **json.loads(settings))
    play(1)
    first = time.perf_counter() - started
    if workload.rounds > 1:
        play(workload.rounds)
    reply(first_round_seconds=first)
    for _ in sys.stdin:
        started = time.perf_counter()
        play(workload.rounds)
        seconds = (time.perf_counter() - started) / workload.rounds
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        reply(seconds=seconds, peak_bytes=peak)


def record(name, path):
    import agreement
    from contenders import ours

    ours.start_up()
    np.savez(path, **agreement.record(WORKLOADS[name].shortened()))
    reply()


def replay(name, path):
    from contenders import torch_loop

    workload = WORKLOADS[name].shortened()
    reply(distance=torch_loop.replay(workload, workload.clients(), np.load(path)))


def arithmetic_peak():
    """The best rate of a large float32 matrix product, on all cores."""
    import jax

    matrix = jax.device_put(np.full((3000, 3000), 0.5, np.float32))
    square = jax.jit(lambda a: a @ a)
    best = 0
    for _ in range(8):
        started = time.perf_counter()
        square(matrix).block_until_ready()
        best = max(best, 2 * 3000**3 / (time.perf_counter() - started))
    reply(flops=best)


if __name__ == "__main__":
    {job.__name__: job for job in (serve, record, replay, arithmetic_peak)}[sys.argv[1]](*sys.argv[2:])
