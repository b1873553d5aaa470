"""The averaged policy beside each agent's own, at equal steps an agent: on poles of many lengths, and on random MDPs.

Every policy is scored in every environment, and a cell spans the runs of several agents, which no comparison does.
"""

from functools import partial

import jax
import numpy as np
from scores import cell, line

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, environments, models

SEEDS = (0, 1, 2)
AGENTS = 5
# By rounds: the rates that validation episodes chose for the federation, and for a lone agent.
POLE_RATES = {5: (0.1, 0.03), 40: (0.03, 0.01)}


@partial(jax.jit, static_argnames=("algorithm", "rounds", "batch_size"))
def returns(
    algorithm: fj.Algorithm, rounds: int, batch_size: int, agents: jax.Array, data: fj.FederatedData, key: jax.Array
) -> jax.Array:
    """The return in each environment of the policy that these agents train."""
    state, _ = fj.simulate(
        algorithm, algorithm.init(key, data), data, rounds=rounds, key=key, sampler=lambda sampling: agents,
        cohort_size=len(agents), chunk_width=len(agents), batch_size=batch_size, steps=5, devices=1,
    )  # fmt: skip
    return fj.evaluate(algorithm, state, data, key=key, devices=1)["client_return"]


def policies(
    algorithm: fj.Algorithm, rounds: int, batch_size: int, federations: list[fj.FederatedData], alone: bool
) -> np.ndarray:
    """Returns by seed, policy and environment."""
    groups = np.arange(AGENTS).reshape((-1, 1) if alone else (1, -1))
    play = partial(returns, algorithm, rounds, batch_size)
    seeded = zip(SEEDS, federations, strict=True)
    return np.array([[play(agents, data, jax.random.key(seed)) for agents in groups] for seed, data in seeded])


def poles() -> None:
    sources = [environments.cartpole(15, seed=seed) for seed in SEEDS]
    federations = [
        datasets.federate(source, datasets.natural(), seed=seed, held_out=10)
        for seed, source in zip(SEEDS, sources, strict=True)
    ]
    task = sources[0].task(models.MLP(sources[0].outputs, hidden=(32,)))
    print(line("Rounds", "Policy", "Rate", "All lengths", "Unseen lengths"))
    for rounds, rates in POLE_RATES.items():
        for alone, rate in zip((False, True), rates, strict=True):
            found = policies(algorithms.horizontal_rl(task, rate), rounds, 8, federations, alone)
            columns = found.mean(axis=2), found[..., AGENTS:].mean(axis=2)
            for name, among in ({"alone, mean": np.mean, "alone, best": np.max} if alone else {"all": np.mean}).items():
                print(line(rounds, name, rate, *(cell(among(column, axis=1)) for column in columns)), flush=True)


def mdps() -> None:
    print(line("Heterogeneity", "QAvg", "Alone, mean", "Alone, best", "Each in its own MDP", "That less QAvg"))
    source = environments.random_mdps(AGENTS)
    qavg = algorithms.horizontal_rl(source.task(models.Table(source.outputs)), 0.5, optimizer="sgd")
    for share in (0.0, 0.25, 0.5, 0.75, 1.0):
        federations = [
            datasets.federate(
                environments.random_mdps(AGENTS, heterogeneity=share, seed=seed), datasets.natural(), seed=seed
            )
            for seed in SEEDS
        ]
        together = policies(qavg, 50, 10, federations, alone=False).mean(axis=(1, 2))
        alone = policies(qavg, 50, 10, federations, alone=True)
        own = np.diagonal(alone, axis1=1, axis2=2).mean(axis=1)
        columns = together, alone.mean(axis=(1, 2)), alone.mean(axis=2).max(axis=1), own, own - together
        print(line(share, *map(cell, columns)), flush=True)


if __name__ == "__main__":
    poles()
    mdps()
