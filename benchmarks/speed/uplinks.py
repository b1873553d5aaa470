"""What each uplink stage adds to a round of the mlp workload, relative to plain FedAvg.

Arguments are the parts to run; by default, all. Turns alternate with FedAvg's, and the median ratio is printed.
"""

import statistics
import sys
import time

import jax
from contenders.ours import Stock
from workloads import WORKLOADS

import fedjax_lib as fj
from fedjax_lib import algorithms, compression, datasets, privacy, secure

WORKLOAD = WORKLOADS["mlp"]
TURNS = 5
PARTS = {
    "central": lambda: [privacy.central(noise_multiplier=0.01)],
    "adaptive": lambda: [privacy.central(noise_multiplier=0.01, adaptive=True)],
    "local": lambda: [privacy.local(noise_multiplier=0.01)],
    "quantise": lambda: [compression.quantise()],
    "top_k": lambda: [compression.top_k()],
    "half": lambda: [compression.half()],
    "secagg": lambda: [secure.secagg()],
    "central+secagg": lambda: [privacy.central(noise_multiplier=0.01), secure.secagg()],
}


def prepare(uplink, data):
    """A function that returns a round's seconds on the clock and on the processors."""
    algorithm = algorithms.fedavg(fj.classification(Stock(WORKLOAD.layers)), WORKLOAD.learning_rate, uplink=uplink)
    state = algorithm.init(key := jax.random.key(0), data)
    options = {"rounds": WORKLOAD.rounds, "cohort_size": WORKLOAD.cohort, "batch_size": WORKLOAD.batch}

    def seconds():
        nonlocal state
        clock = time.perf_counter()
        processors = time.process_time()
        state, history = fj.simulate(algorithm, state, data, key=key, donate=True, **options)
        jax.block_until_ready(state)
        assert history["applied"].all()
        return (time.perf_counter() - clock) / WORKLOAD.rounds, (time.process_time() - processors) / WORKLOAD.rounds

    seconds()
    return seconds


if __name__ == "__main__":
    fj.use_all_cores()
    data = datasets.from_clients(WORKLOAD.clients())
    plain = prepare([], data)
    print("| Part | Round | Processor time |\n|---|---|---|")
    for name in sys.argv[1:] or PARTS:
        part = prepare(PARTS[name](), data)
        turns = [[ours / usual for ours, usual in zip(part(), plain(), strict=True)] for _ in range(TURNS)]
        ratios = map(statistics.median, zip(*turns, strict=True))
        print(f"| `{name}` | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
    print(f"FedAvg: {plain()[0]:.3f} s a round")
