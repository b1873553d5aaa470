"""The figure and the tables of docs/networks.md that recipes cannot give. Both jobs need MNIST.

python -P benchmarks/networks.py trade_off   # FEDL's time against its energy, drawn to docs/trade_off.png
python -P benchmarks/networks.py schedule    # pilots, the schedule that they recommend, and how it fares
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.algorithms.networks import cpu_frequencies, local_accuracy, training_cost, upload_powers
from fedjax_lib.algorithms.networks.lossy import schedule
from fedjax_lib.networks.allocation import hardware

KEYS = (1, 2, 3)  # The pilots have key 0.
TARGET, LEARNING = 0.6, {"learning_rate": 0.1, "weight_decay": 1e-4}


def skewed_mnist(clients):
    return datasets.federate(datasets.mnist(), datasets.shards(clients, 2), validation=2000)


def spread(values, style=".1f"):
    return f"{np.mean(values):{style}} ± {np.std(values, ddof=1):{style}}"


def foreseen_cost(kappa, rho):
    """At the authors' sizes: 5 devices with 4e7 to 8e7 bits of data, and uploads of 25,000 nats."""
    devices, bits = hardware(jnp.arange(5)), np.random.default_rng(0).uniform(4e7, 8e7, 5)
    computing = cpu_frequencies(devices.cycles_per_bit * bits, devices.max_frequency, kappa)
    uploading = upload_powers(25_000, devices.gain, kappa)
    return training_cost(computing, uploading, local_accuracy(computing, uploading, kappa, rho))


def trade_off(task):
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    curve, *by_cost = figure.subplots(1, 3)
    for rho in (1, 1.4, 2, 5):
        seconds, joules = jax.jit(jax.vmap(foreseen_cost, (0, None)))(np.geomspace(5e-5, 1e3, 200), float(rho))
        curve.loglog(seconds, joules, label=f"rho = {rho}")
        print(f"rho {rho}: {seconds[0]:.0f} s and {joules[0]:.1f} J, to {seconds[-1]:.0f} s and {joules[-1]:.1f} J")
    curve.set(title="The bound's cost, as kappa runs from 5e-5 to 1000", xlabel="seconds", ylabel="joules")

    @jax.jit
    def history_at(kappa, data, key):
        algorithm = algorithms.fedl_wireless(task, 0.01, kappa=kappa, weight_decay=1e-4)
        work = {"rounds": 30, "cohort_size": 10, "batch_size": 40, "eval_every": 1}
        return fj.simulate(algorithm, algorithm.init(key, data), data, key=key, **work)[1]

    data = skewed_mnist(100)
    print("| `kappa` | Accuracy | Local rounds | Seconds | Joules |\n" + "|---" * 5 + "|")
    for kappa in (0.001, 0.1, 10.0):
        runs = [history_at(kappa, data, jax.random.key(key)) for key in KEYS]
        runs = {name: np.array([run[name] for run in runs]) for name in runs[0]}
        for axes, name in zip(by_cost, ("seconds", "joules"), strict=True):
            axes.plot(runs[name].cumsum(axis=1).mean(axis=0), runs["global_accuracy"].mean(axis=0), label=f"{kappa = }")
            axes.set(title=f"MNIST against {name}", xlabel=name, ylabel="test accuracy")
        cells = 100 * runs["global_accuracy"][:, -1], runs["local_rounds"].mean(axis=1)
        cells += runs["seconds"].sum(axis=1), runs["joules"].sum(axis=1)
        print(f"| {kappa:g} | {' | '.join(map(spread, cells))} |", flush=True)
    for axes in figure.axes:
        axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "trade_off.png", dpi=75)


def scheduling(task):
    data = skewed_mnist(100)

    def row(label, cohort_size=10, steps=5, **network):
        algorithm, work = algorithms.lossy(task, **LEARNING, **network), {"cohort_size": cohort_size, "steps": steps}
        try:
            runs = [
                schedule.run_to_target(algorithm, data, TARGET, key=jax.random.key(key), batch_size=10, **work)
                for key in KEYS
            ]
        except fj.UsageError as miss:
            print(f"| {label} | {miss} |", flush=True)
            return
        rounds, seconds, joules = np.array(
            [[len(run["round"]), run["seconds"].sum(), run["joules"].sum()] for run in runs]
        ).T
        print(f"| {label} | {' | '.join(map(spread, [rounds, seconds, joules, (seconds + joules) / 2]))} |", flush=True)
        jax.clear_caches()

    pilots = schedule.run_pilots(task, data, TARGET, key=jax.random.key(0), **LEARNING)
    model, best = schedule.fit_rounds(pilots), schedule.recommend(pilots, data)
    for pilot in pilots:
        print(pilot, f"fitted: {model.rounds(pilot.cohort_size, pilot.steps, 1 - pilot.loss_rate):.0f}")
    print(model, best, "| Settings | Rounds | Seconds | Joules | Cost |\n" + "|---" * 5 + "|", sep="\n")
    row("Recommended", best.cohort_size, best.steps, efficiency=best.efficiency, power=best.power, slack=best.slack)
    for size in (2, 5, 10, 20):
        for steps in (2, 5, 15, 40):
            row(f"K = {size}, E = {steps}", size, steps)
    for loss_rate in (0.0, 0.3, 0.6, 0.8):
        row(
            f"Loss rate {loss_rate}, foreseen {model.rounds(10, 5, 1 - loss_rate):.0f}", loss_rate=loss_rate, slack=None
        )


if __name__ == "__main__":
    {"trade_off": trade_off, "schedule": scheduling}[sys.argv[1]](fj.classification(models.Linear(10)))
