"""Published setups: `python -P benchmarks/optimisation_papers.py fedprox|fedl|fedl_baseline [SEED ...]`, untuned."""

import sys
from functools import partial

import jax
import numpy as np

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.datasets.dealing import apportion

# Sizes are heavy-tailed, so clients side by side would mostly wait for the largest.
EXECUTION = {"devices": 1, "chunk_width": 1}


def fedprox(seed):
    """Li et al., arXiv 1812.06127. The last 50 rounds: pooled training loss, its mean jump, and test accuracy."""
    data, key = datasets.federate(datasets.synthetic(1.0, 1.0, seed=seed), datasets.natural()), jax.random.key(seed)
    task = fj.classification(models.Linear(10))
    work = {"cohort_size": 10, "batch_size": 10, "epochs": 20, "key": key, **EXECUTION}

    @jax.jit
    def scores(mu, faults):
        algorithm = algorithms.fedprox(task, 0.01, mu=mu)

        def play(state, _):
            state = fj.simulate(algorithm, state, data, rounds=1, faults=faults, **work)[0]
            train = fj.evaluate(algorithm, state, data, key=key, split="train", devices=1)
            return state, (
                train["global_loss"],
                fj.evaluate(algorithm, state, data, key=key, devices=1)["global_accuracy"],
            )

        return jax.lax.scan(play, algorithm.init(key, data), length=200)[1]

    for stragglers, mu, dropped in [(0, 0, False), (0, 1, False), (0.9, 0, True), (0.9, 0, False), (0.9, 1, False)]:
        loss, accuracy = np.array(scores(float(mu), fj.Faults(0.0, float(stragglers), dropped)))[:, -50:]
        jump = np.abs(np.diff(loss)).mean()
        print(f"{seed=} {stragglers=} {mu=} {dropped=}: {loss.mean():.3f} {jump:.3f} {accuracy.mean():.2%}", flush=True)


def three_digits_each(source, rng):
    """Client k holds the digits k, k + 1 and k + 2: ten of each, and a log-normal share of the rest."""
    owners = np.empty(source.size, int)
    for digit in range(10):
        holders, rows = np.flatnonzero((digit - np.arange(100)) % 10 < 3), np.flatnonzero(source.train["y"] == digit)
        sizes = apportion(len(rows), rng.lognormal(0, 2, len(holders)), least=10)
        owners[rng.permutation(rows)] = np.repeat(holders, sizes)
    return datasets.Assignment(100, owners)


def fedl(seed, baseline=False):
    """Dinh et al., arXiv 1910.13067, at batch 40. Pooled test accuracy at the end, and over the last 100 rounds."""
    mnist, key = datasets.mnist(), jax.random.key(seed)
    x, y = (np.concatenate([mnist.train[field], mnist.test[field]]) for field in "xy")
    x = x.reshape(len(x), -1).astype(np.float32)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 0.001)
    data = datasets.federate(datasets.Source({"x": x, "y": y}, classes=10), three_digits_each, seed=seed, test=0.25)
    task = fj.classification(models.Linear(10))
    work = {"rounds": 800, "cohort_size": 10, "batch_size": 40, "epochs": 20, "key": key, **EXECUTION}
    algorithm = algorithms.fedavg(task, 0.003) if baseline else algorithms.fedl(task, 0.003, first_round="fedavg")
    accuracy = fj.simulate(algorithm, algorithm.init(key, data), data, eval_every=10, **work)[1]["global_accuracy"]
    print(f"{seed=} {algorithm.name}: {accuracy[-1]:.2%} {np.nanmean(accuracy[-100:]):.2%}", flush=True)


if __name__ == "__main__":
    for seed in sys.argv[2:] or (0, 1, 2):
        {"fedprox": fedprox, "fedl": fedl, "fedl_baseline": partial(fedl, baseline=True)}[sys.argv[1]](int(seed))
