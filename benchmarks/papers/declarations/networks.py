"""Hierarchies, asynchronous training, wireless networks, and agents that exchange messages."""

import numpy as np
from reproduction import Reproduction, crossed, rates, varied
from scores import Score, at, mean, until
from setups.mnist import TWIN_SIZES

import fedjax_lib as fj

MLP = "model.name=mlp model.hidden=[40] partition.split_seed=0"  # A million bits.
TWINS = f"""{MLP} data.name=setups.mnist:first_images data.count={sum(TWIN_SIZES)} partition.name=given_sizes
    'partition.sizes={TWIN_SIZES}' algorithm.name=digital_twin cohort.batch_size=20 execution.chunk_width=1"""
EDGE_ROUNDS = {
    f"{60 // count} steps x {count}": f"cohort.steps={60 // count} algorithm.edge_rounds={count}"
    for count in (2, 4, 10)
}
BUFFERED = "algorithm.name=fedbuff algorithm.concurrency=30"


def uploads_to_target(run: fj.Run) -> float:
    return run.config["cohort"]["size"] * until("global_accuracy", 0.9).read(run)


def share_rejected(run: fj.Run) -> float:
    return mean("rejected_models").read(run) / len(run.config["algorithm"]["frequencies"])


edges = Reproduction(
    "More frequent averaging at the edges saves cloud rounds (arXiv 1905.06641).",
    rows={"fedavg": "cohort.steps=60 algorithm.edge_rounds=1"}
    | crossed(
        {
            "ten classes an edge": f"'algorithm.assignment={[client % 5 for client in range(50)]}'",
            "two classes an edge": f"'algorithm.assignment={[client // 10 for client in range(50)]}'",
        },
        EDGE_ROUNDS,
    ),
    shared=f"""{MLP} data.name=mnist partition.name=setups.mnist:one_digit_each partition.validation=10000 rounds=10
        algorithm.name=hierarchical cohort.size=50 execution.chunk_width=1""",
    scores=[at("global_accuracy", 3), "global_accuracy", mean("bytes_client_edge"), mean("bytes_edge_cloud")],
    grid=rates(0.03, 0.1, 0.3, 1.0),
    is_tuned=False,
)

fedbuff = Reproduction(
    "A buffer reaches the target sooner than waiting for all, and than no buffer (arXiv 2106.06639).",
    # Each row has 1,800 uploads, and is scored after every 30.
    rows={
        "waits for all": "network.name=heavy_tailed network.seed=0 cohort.size=30 rounds=60 evaluation.every=1",
        "buffer of 10": f"{BUFFERED} algorithm.buffer_size=10 rounds=180 evaluation.every=3",
        "buffer of 1": f"{BUFFERED} algorithm.buffer_size=1 rounds=1800 evaluation.every=30",
    },
    shared=f"""{MLP} data.name=mnist partition.name=dirichlet_by_client partition.clients=500 partition.alpha=0.5
        partition.validation=10000 cohort.batch_size=20 execution.chunk_width=1""",
    scores=[
        until("global_accuracy", 0.9, cost="seconds"),
        Score("Uploads to it", uploads_to_target),
        *("global_accuracy", mean("staleness"), "participation_top_tenth"),
    ],
    grid=rates(0.1, 0.2, 0.4, 0.8),
    own_grids={
        "waits for all": {"algorithm.server_learning_rate": (1.0, 2.0, 3.0, 4.0)},
        "buffer of 10": {"algorithm.server_learning_rate": (0.5, 1.0, 2.0, 3.0)},
        "buffer of 1": {"algorithm.server_learning_rate": (0.125, 0.25, 0.5, 1.0)},
    },
    is_tuned=False,
)

fedl_wireless = Reproduction(
    "A higher price of time buys time with energy (arXiv 1910.13067).",
    rows=varied("algorithm.kappa", 0.001, 0.1, 10),
    shared="""data.name=mnist partition.name=shards partition.clients=100 partition.shards_per_client=2 seed=1 rounds=30
        partition.validation=2000 partition.split_seed=0 model.name=linear algorithm.name=fedl_wireless
        algorithm.learning_rate=0.01 algorithm.weight_decay=0.0001 cohort.size=10 cohort.batch_size=40""",
    scores=["global_accuracy", mean("local_rounds"), "seconds", "joules"],
    devices=None,
)

twins = Reproduction(
    "Agents that learn to place the twins reach a target sooner than random and even placing (arXiv 2011.09902).",
    rows={
        **crossed(
            varied("algorithm.association", "random", "even", "greedy"), varied("algorithm.batch_fraction", 1.0, 0.5)
        ),
        "ddpg": "algorithm.ddpg.episodes=5",
    },
    shared=f"{TWINS} rounds=30",
    scores=[
        Score("Median seconds a round", lambda run: np.median(run.metrics["seconds"])),
        until("global_accuracy", 0.92, cost="seconds"),
        "global_accuracy",
    ],
    grid=rates(0.1, 0.2, 0.4),
    is_tuned=False,
)

twins_verified = Reproduction(
    "Verifying the stations' models stops a hostile station.",
    rows=crossed(
        {
            "iid": "",
            **varied("partition.alpha", 1.0, 0.1),
            "station 0 attacks": "attack.name=sign_flip attack.attackers=0,5,10,15 attack.scale=5",
        },
        {"verified": "", "not verified": "algorithm.tolerance=1e30"},
    ),
    shared=f"{TWINS} rounds=20 evaluation.every=20 algorithm.learning_rate=0.2 algorithm.association=even",
    scores=[Score("Models rejected", share_rejected, is_share=True), "global_accuracy"],
)

support_agents = Reproduction(
    "Messages from a support agent beat a partial view, until noise drowns them.",
    rows={
        "the cart alone": "algorithm.observers=0,0,-1,-1 algorithm.message_size=8",
        "everything": "algorithm.observers=0,0,0,0 algorithm.message_size=8",
        **{
            f"sigma={sigma}": f"algorithm.sigma={sigma} algorithm.learning_rate={rate}"
            for sigma, rate in {0: 0.01, 0.1: 0.01, 1: 0.03, 3: 0.03, 10: 0.01}.items()
        },
    },
    shared="vertical_rl",
    scores=["global_return", mean("bytes_up")],
    grid=rates(0.003, 0.01, 0.03, 0.1),
)
