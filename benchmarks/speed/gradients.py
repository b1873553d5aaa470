"""The time and memory of a hypergradient, against the forward run.

The run is 200 rounds of FedAvg on an MLP of 784-200-200-10: 100 clients, 10 a round, 6 steps at batch 10. The gradient
is that of the final validation loss in the clients' and the server's rate and in the initial model.
"""

import resource
import statistics
import sys
import time

import jax
import numpy as np

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 200
TURNS = 5
CLIENTS = 100
EXAMPLES = 60


def validation_loss(knobs, data):
    key = jax.random.key(0)
    algorithm = algorithms.fedavg(TASK, knobs["rate"], server_learning_rate=knobs["server"])
    state = algorithm.init(key, data, params=knobs["start"])
    state, _ = fj.simulate(algorithm, state, data, rounds=ROUNDS, key=key, cohort_size=10, batch_size=10, steps=6)
    return fj.evaluate(algorithm, state, data, key=key, split="validation")["global_loss"]


def seconds(program, *arguments):
    started = time.perf_counter()
    jax.block_until_ready(program(*arguments))
    return time.perf_counter() - started


if __name__ == "__main__":
    fj.use_all_cores()
    rng = np.random.default_rng(0)
    TASK = fj.classification(models.MLP(10))
    clients = [
        {"x": rng.random((EXAMPLES, 784), np.float32), "y": rng.integers(10, size=EXAMPLES)} for _ in range(CLIENTS)
    ]
    data = datasets.from_clients(clients, validation=[{name: x[:5] for name, x in each.items()} for each in clients])
    knobs = {"rate": 0.01, "server": 1.0, "start": algorithms.fedavg(TASK).init(jax.random.key(0), data).params}
    forward, backward = (jax.jit(f).lower(knobs, data).compile() for f in (validation_loss, jax.grad(validation_loss)))
    turns = [(seconds(forward, knobs, data), seconds(backward, knobs, data)) for _ in range(TURNS)]
    print(f"Forward: {statistics.median(alone for alone, _ in turns):.2f} s")
    print(f"Gradient over forward: {', '.join(f'{both / alone:.1f}' for alone, both in turns)}")
    print(f"The gradient's working memory: {backward.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB a device")
    print(f"The process's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")
