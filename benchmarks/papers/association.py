"""What each way of placing digital twins costs, on the latency model alone: no model is trained.

The settings were chosen on the first of two sets of channel draws, and the table reports the second.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scores import cell, line
from setups.mnist import TWIN_SIZES

from fedjax_lib.algorithms.networks.digital_twin.association import Association
from fedjax_lib.algorithms.networks.digital_twin.latency import Conditions, EdgeNetwork, Latency, mean_gains
from fedjax_lib.algorithms.networks.digital_twin.maddpg import MADDPG

STATIONS = 5
EPISODES = 200
ROWS = {
    **{rule: Association(rule, 1.0) for rule in ("random", "even", "greedy")},
    "greedy, fraction 0.4": Association("greedy", 0.4),
    "ddpg": Association("ddpg", None, MADDPG(episodes=EPISODES, discount=0.9, actor_learning_rate=1e-4)),
    **{
        f"ddpg, discount 0, rate {rate}": Association(
            "ddpg", None, MADDPG(episodes=EPISODES, discount=0.0, actor_learning_rate=rate)
        )
        for rate in (1e-4, 1e-3)
    },
}


def costs(placing: Association, seed: int) -> list[jax.Array]:
    """A round's cost on 5,000 draws for choosing settings, and on 5,000 that are held out."""
    key = jax.random.key(seed)
    nominal = Conditions(1e9 * jnp.array([2.6, 1.8, 3.6, 2.4, 2.4]), mean_gains(key, STATIONS))
    network = EdgeNetwork(nominal, jnp.asarray(TWIN_SIZES, float), jnp.arange(3), 10**6, Latency())
    agents = None
    if placing.rule == "ddpg":
        start_key, practice_key = jax.random.split(key)
        agents = placing.practise(placing.start(start_key, STATIONS, len(TWIN_SIZES)), network, practice_key)
    return [placing.costs(agents, network, jax.random.split(jax.random.key(draws), 5000)) for draws in (100, 101)]


if __name__ == "__main__":
    print(line("Association", "Mean cost, draws for choosing", "Mean cost", "Median cost"))
    for label, placing in ROWS.items():
        choosing, held_out = np.swapaxes(list(map(jax.jit(partial(costs, placing)), range(3))), 0, 1)
        columns = choosing.mean(axis=1), held_out.mean(axis=1), np.median(held_out, axis=1)
        print(line(label, *map(cell, columns)), flush=True)
