"""The tables of docs/hierarchies.md. Arguments name them: edges, buffers, association, twins, rejections.

Settings are chosen with key 100 on validation data, or on channel draws of their own. Rows are of the keys 0, 1 and 2.
"""

import dataclasses
import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import algorithms, attacks, datasets, models, networks
from fedjax_lib.algorithms.networks.digital_twin.association import Association
from fedjax_lib.algorithms.networks.digital_twin.latency import Conditions, EdgeNetwork, Latency, mean_gains
from fedjax_lib.algorithms.networks.digital_twin.maddpg import MADDPG

TUNING, SEEDS = 100, (0, 1, 2)
ONE_BY_ONE = {"devices": 1, "chunk_width": 1}
TASK = fj.classification(models.MLP(10, hidden=(40,)))  # A million bits.
TWIN_SIZES = np.random.default_rng(0).integers(100, 1001, 20)
mnist = functools.cache(datasets.mnist)


def runner(build, **options):
    """`(data, seed, *settings) -> history`, compiled once. It scores the split that stands in for the test split."""

    @jax.jit
    def run(data, key, *settings):
        algorithm = build(*settings)
        state, history = fj.simulate(algorithm, algorithm.init(key, data), data, key=key, **ONE_BY_ONE, **options)
        return history | {"participation": state.server.get("participation")}

    def history(data, seed, *settings):
        # Both splits have 10,000 rows, and so share a program.
        scored = data.validation if seed == TUNING else data.test
        data = data.replace(validation=None, test=scored.replace(largest=scored.num_examples))
        return jax.device_get(run(data, jax.random.key(seed), *settings))

    return history


def best(label, grid, loss):
    losses = {settings: loss(*settings) for settings in grid}
    print(f"{label}: " + ", ".join(f"{settings} {value:.3f}" for settings, value in losses.items()), file=sys.stderr)
    return min(losses, key=lambda settings: np.nan_to_num(losses[settings], nan=np.inf))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def spread(values, style=".1f"):
    with np.errstate(invalid="ignore"):
        return f"{np.mean(values):{style}} ± {np.std(values, ddof=1):{style}}"


def until(history, name, accuracy):
    """The total of a metric when the model is first scored at `accuracy`; infinite if it never is."""
    reached = np.flatnonzero(history["global_accuracy"] >= accuracy)
    return history[name][: reached[0] + 1].sum() if len(reached) else np.inf


def edges():
    data = datasets.federate(mnist(), datasets.classes(50, 1), validation=10_000)
    ranks = np.argsort(np.argsort([data.train.client(k)["y"][0] for k in range(50)], stable=True))
    layouts = {"IID": (ranks % 5).tolist(), "Two classes": (ranks // 10).tolist()}
    for name, (k1, k2) in [("Any", (60, 1)), *itertools.product(layouts, [(30, 2), (15, 4), (6, 10)])]:
        build = functools.partial(algorithms.hierarchical, TASK, edge_rounds=k2, assignment=layouts.get(name, ()))
        run = runner(build, rounds=10, batch_size=10, steps=k1, eval_every=1)
        grid = [(0.03,), (0.1,), (0.3,), (1.0,)]
        (rate,) = best(f"{name} {k1}", grid, lambda rate, run=run: -run(data, TUNING, rate)["global_accuracy"][-1])
        runs = [run(data, seed, rate) for seed in SEEDS]
        scores = [spread([100 * each["global_accuracy"][index] for each in runs]) for index in (2, -1)]
        row(
            name,
            k1,
            k2,
            rate,
            *scores,
            *(f"{runs[0][f'bytes_{link}'][0] / 1e6:.1f}" for link in ("client_edge", "edge_cloud")),
        )


def buffers():
    data, uploads = datasets.federate(mnist(), datasets.dirichlet_by_client(500, 0.5), validation=10_000), 1800

    def slowness(history):
        """The final error breaks ties, which are common: all settings share their timetable."""
        return until(history, "seconds", 0.9) + 1 - history["global_accuracy"][-1]

    def waiting(rate, server_rate):
        plain = algorithms.fedavg(TASK, rate, server_learning_rate=server_rate)
        return networks.metered(plain, networks.heavy_tailed())

    def buffered(size, rate, server_rate):
        return algorithms.fedbuff(TASK, rate, concurrency=30, buffer_size=size, server_learning_rate=server_rate)

    for name, size, build, server_rates in [
        ("Synchronous", 30, waiting, (1.0, 2.0, 3.0, 4.0)),
        ("K = 10", 10, functools.partial(buffered, 10), (0.5, 1.0, 2.0, 3.0)),
        ("K = 1", 1, functools.partial(buffered, 1), (0.125, 0.25, 0.5, 1.0)),
    ]:
        cohort = {"cohort_size": 30} if build is waiting else {}
        run = runner(build, rounds=uploads // size, batch_size=20, eval_every=30 // size, **cohort)
        grid = list(itertools.product((0.1, 0.2, 0.4, 0.8), server_rates))
        rates = best(name, grid, lambda *rates, run=run: slowness(run(data, TUNING, *rates)))
        runs = [run(data, seed, *rates) for seed in SEEDS]
        times = [until(each, "seconds", 0.9) for each in runs]
        sent = [until(each | {"uploads": np.full(uploads, size)}, "uploads", 0.9) for each in runs]
        finals = [100 * each["global_accuracy"][-1] for each in runs]
        extras = [] if build is waiting else [
            spread([each["staleness"].mean() for each in runs]),
            spread([np.sort(each["participation"])[-50:].sum() / uploads * 100 for each in runs]),
        ]  # fmt: skip
        row(name, *rates, spread(times), spread(sent, ".0f"), spread(finals), *extras)


def association():
    def network(seed):
        nominal = Conditions(1e9 * jnp.array([2.6, 1.8, 3.6, 2.4, 2.4]), mean_gains(jax.random.key(seed), 5))
        return EdgeNetwork(nominal, jnp.asarray(TWIN_SIZES, float), jnp.arange(3), 10**6, Latency())

    def costs(placing, team, seed):
        """On the draws for choosing settings, and on those that are held out."""
        keys = (jax.random.split(jax.random.key(TUNING + draws), 5000) for draws in (0, 1))
        return jnp.stack([placing.costs(team, network(seed), each) for each in keys])

    def show(name, setting, held_out):
        row(
            name,
            setting,
            *(spread([summary(each) for each in held_out], ".2f") for summary in (np.mean, np.median)),
        )

    for rule in ("random", "even", "greedy"):
        run = jax.jit(lambda fraction, seed, rule=rule: costs(Association(rule, fraction), None, seed))
        show(rule, 1, [run(1.0, seed)[1] for seed in SEEDS])
        grid = [(tenths / 10,) for tenths in range(1, 11)]
        chosen = [best(rule, grid, lambda b, run=run, seed=seed: run(b, seed)[0].mean())[0] for seed in SEEDS]
        show(rule, chosen, [run(fraction, seed)[1] for fraction, seed in zip(chosen, SEEDS, strict=True)])

    @jax.jit
    def learned(discount, rate, seed):
        placing = Association("ddpg", None, MADDPG(episodes=200, discount=discount, actor_learning_rate=rate))
        start_key, practice_key = jax.random.split(jax.random.key(seed))
        return costs(placing, placing.practise(placing.start(start_key, 5, 20), network(seed), practice_key), seed)

    learned = functools.cache(learned)
    show("ddpg", (0.9, 1e-4), [learned(0.9, 1e-4, seed)[1] for seed in SEEDS])
    settings = best("ddpg", [(0.9, 1e-4), (0.0, 1e-4), (0.0, 1e-3)], lambda *each: learned(*each, 0)[0].mean())
    show("ddpg", settings, [learned(*settings, seed)[1] for seed in SEEDS])


def twin_data(alpha=None):
    """Twins of 100 to 1,000 examples from the start of MNIST's training set. Its last 10,000 are for validation."""
    train = mnist().train
    source = dataclasses.replace(mnist(), train={name: rows[: TWIN_SIZES.sum()] for name, rows in train.items()})
    data = datasets.federate(source, datasets.given_sizes(TWIN_SIZES.tolist(), alpha))
    return data.replace(validation=data.test.replace(examples={name: rows[-10_000:] for name, rows in train.items()}))


def twins():
    data, options = twin_data(), {"rounds": 30, "batch_size": 20, "eval_every": 1}

    def show(rule, fraction, rate, runs):
        times = [np.median(each["seconds"]) for each in runs], [until(each, "seconds", 0.92) for each in runs]
        finals = [100 * each["global_accuracy"][-1] for each in runs]
        row(rule, fraction, rate, spread(times[0], ".2f"), spread(times[1]), spread(finals))

    def fixed(rule, rate, fraction):
        return algorithms.digital_twin(TASK, rate, association=rule, batch_fraction=fraction)

    runners = {rule: runner(functools.partial(fixed, rule), **options) for rule in ("random", "even", "greedy")}
    # While every model is accepted the association changes no weight, so one step size serves all.
    grid = [(0.1,), (0.2,), (0.4,)]
    (rate,) = best("rate", grid, lambda rate: -runners["even"](data, TUNING, rate, 1.0)["global_accuracy"][-1])
    for (rule, run), fraction in itertools.product(runners.items(), (1.0, 0.5)):
        show(rule, fraction, rate, [run(data, seed, rate, fraction) for seed in SEEDS])
    run = runner(lambda rate: algorithms.digital_twin(TASK, rate, ddpg={"episodes": 5}), **options)
    show("ddpg", "Learned", rate, [run(data, seed, rate) for seed in SEEDS])


def rejections():
    def build(attack, tolerance):
        algorithm = algorithms.digital_twin(TASK, 0.2, association="even", tolerance=tolerance)
        return attack.subvert(algorithm, twin_data()) if attack else algorithm

    hostile = attacks.sign_flip([0, 5, 10, 15], scale=5.0)  # The twins of station 0.
    honest = [(alpha, twin_data(alpha)) for alpha in (None, 1.0, 0.1)]
    for attack, federations in [(None, honest), (hostile, [("Attack", hostile.corrupt(twin_data()))])]:
        run = runner(functools.partial(build, attack), rounds=20, batch_size=20, eval_every=20)
        for name, data in federations:
            checked, unchecked = ([run(data, seed, tolerance) for seed in SEEDS] for tolerance in (1.1, 1e30))
            refused = spread([100 * each["rejected_models"].mean() / 5 for each in checked])
            finals = (spread([100 * each["global_accuracy"][-1] for each in runs]) for runs in (checked, unchecked))
            row(name or "IID", refused, *finals)


if __name__ == "__main__":
    for table in sys.argv[1:]:
        {each.__name__: each for each in (edges, buffers, association, twins, rejections)}[table]()
