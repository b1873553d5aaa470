"""The CPU time and memory of gossip among many linear models, beside FedAvg on the same work.

Each node has 10 examples of 64 features, and takes one step a round on a softmax regression of 650 weights, on one
device. Arguments are rows to run, each `GRAPH:NODES` or `fedavg:NODES`; by default, those of docs/peers.md.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax
import numpy as np

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models

ROWS = "fedavg:10000", "ring:1000", "ring:10000", "ring:100000", "star:10000", "erdos_renyi:10000"
ROUNDS = 3
TURNS = 3
EXAMPLES = 10


def measure(graph, nodes):
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    task = fj.classification(models.Linear(10))
    examples = {"x": rng.random((nodes * EXAMPLES, 64), np.float32), "y": rng.integers(10, size=nodes * EXAMPLES)}
    data = datasets.from_flat(examples, [EXAMPLES] * nodes)
    algorithm = algorithms.fedavg(task) if graph == "fedavg" else algorithms.gossip(task, graph=graph)
    state = algorithm.init(key, data)
    seconds = []
    for _ in range(1 + TURNS):
        started = time.process_time()
        state, history = fj.simulate(algorithm, state, data, rounds=ROUNDS, key=key, devices=1, donate=True)
        seconds.append(time.process_time() - started)
        assert history["applied"].all()
    steady = np.median(seconds[1:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return f"| `{graph}` | {nodes:,} | {steady / ROUNDS:.3f} | {seconds[0] - steady:.1f} | {gigabytes:.2f} |"


if __name__ == "__main__":
    print("| Graph | Nodes | CPU seconds a round | To compile | Peak of the process (GB) |\n|---|---|---|---|---|")
    for graph, nodes in (row.split(":") for row in sys.argv[1:] or ROWS):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # Its own, so that the peak is this row's.
            print(process.submit(measure, graph, int(nodes)).result(), flush=True)
