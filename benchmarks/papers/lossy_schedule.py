"""Pilots on a lossy band, the schedule that they recommend, and how it fares beside a grid of others.

The pilots decide what is compared, so no config can state it beforehand.
"""

import itertools

import jax
import numpy as np
from scores import cell, line

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.algorithms.networks import fit_rounds, recommend, run_pilots, run_to_target

KEYS = (1, 2, 3)  # The pilots have key 0.
TARGET = 0.6
LEARNING = {"learning_rate": 0.1, "weight_decay": 1e-4}
TASK = fj.classification(models.Linear(10))


def show(label: str, data: fj.FederatedData, cohort_size: int = 10, steps: int = 5, **radio: float | None) -> None:
    algorithm = algorithms.lossy(TASK, **LEARNING, **radio)
    work = {"cohort_size": cohort_size, "steps": steps, "batch_size": 10}
    try:
        runs = [run_to_target(algorithm, data, TARGET, key=jax.random.key(key), **work) for key in KEYS]
    except fj.UsageError as miss:
        print(line(label, miss), flush=True)
        return
    rounds = [len(run["round"]) for run in runs]
    seconds = np.array([run["seconds"].sum() for run in runs])
    joules = np.array([run["joules"].sum() for run in runs])
    print(line(label, *map(cell, [rounds, seconds, joules, (seconds + joules) / 2])), flush=True)
    jax.clear_caches()


if __name__ == "__main__":
    data = datasets.federate(datasets.mnist(), datasets.shards(100, 2), validation=2000)
    pilots = run_pilots(TASK, data, TARGET, key=jax.random.key(0), **LEARNING)
    model = fit_rounds(pilots)
    best = recommend(pilots, data)
    for pilot in pilots:
        print(pilot, f"fitted: {model.rounds(pilot.cohort_size, pilot.steps, 1 - pilot.loss_rate):.0f}")
    print(model, best, line("Settings", "Rounds", "Seconds", "Joules", "Cost"), sep="\n")
    radio = {"efficiency": best.efficiency, "power": best.power, "slack": best.slack}
    show("Recommended", data, best.cohort_size, best.steps, **radio)
    for size, steps in itertools.product((2, 5, 10, 20), (2, 5, 15, 40)):
        show(f"K = {size}, E = {steps}", data, size, steps)
    for rate in (0.0, 0.3, 0.6, 0.8):
        show(f"Loss rate {rate}, foreseen {model.rounds(10, 5, 1 - rate):.0f}", data, loss_rate=rate, slack=None)
