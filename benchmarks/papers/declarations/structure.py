"""Neuron matching, architecture search and arriving classes."""

from reproduction import Reproduction, rates
from scores import at
from setups.matching import shuffle_error, units_in_place

FASHION = """pans algorithm.name=fedavg algorithm.momentum=0.9 data.name=fashion_mnist model.hidden=[64,64]
    partition.clients=100 pans.encoding=multiplicative cohort.batch_size=50 evaluation.every=10"""
# By seed: the genotypes that `derive_genotype` gives for normal draws of the architecture's weights.
RANDOM_CELLS = [
    ("skip(0)+conv_3(1) skip(0)+max_pool(2)", "avg_pool(0)+max_pool(1) conv_3(0)+conv_3(1)"),
    ("max_pool(0)+avg_pool(1) conv_3(0)+conv_3(1)", "skip(0)+conv_3(1) skip(1)+conv_3(2)"),
    ("skip(0)+max_pool(1) skip(0)+conv_3(1)", "conv_3(0)+max_pool(1) skip(1)+conv_3(2)"),
]


def amplitudes(chosen_rates: dict[float, float]) -> dict[str, str]:
    return {
        f"amplitude {amplitude}": f"pans.amplitude={amplitude} algorithm.learning_rate={rate}"
        for amplitude, rate in chosen_rates.items()
    }


fedma = Reproduction(
    "FedMA beats FedAvg, and one pass fuses models that began apart.",
    rows={
        "fedma, 3 passes": "fedma",
        "fedavg, 9 rounds": "",
        "fedavg, 3 rounds": "rounds=3 algorithm.learning_rate=0.1",
        "fedma, 1 pass, own weights": "fedma rounds=3 algorithm.independent_init=true algorithm.learning_rate=0.4",
        "fedavg, 1 round, own weights": "algorithm.name=setups.matching:one_shot rounds=1 algorithm.learning_rate=0.1",
        "fedavg, 1 round": "rounds=1 algorithm.learning_rate=0.2",
    },
    shared="fedavg_long_rounds",
    scores=["global_accuracy", "bytes_up", "model_size"],
    grid=rates(0.01, 0.03, 0.1, 0.2, 0.4, 0.8),
)

pans = Reproduction("Position-aware neurons make FedAvg more accurate.", rows=["pans", "fedavg"])

pans_centralised = Reproduction(
    "The shuffle error rises with the amplitude, and accuracy does not fall.",
    rows=amplitudes({0.0: 0.1, 0.05: 0.03, 0.25: 0.03}),
    shared=f"{FASHION} algorithm.name=centralized rounds=2 cohort.size=10",
    scores=["global_accuracy", "shuffle_error"],
    grid=rates(0.01, 0.03, 0.1),
    measure=shuffle_error,
)

pans_federated = Reproduction(
    "Position-aware neurons keep the clients' units aligned, and so raise accuracy.",
    rows=amplitudes({0.0: 0.01, 0.05: 0.01, 0.25: 0.03}),
    shared=f"{FASHION} rounds=30 cohort.size=10",
    scores=["global_accuracy", "share_in_place"],
    grid=rates(0.01, 0.03, 0.1),
    measure=units_in_place,
)

fednas = Reproduction(
    "A searched architecture beats random ones.",
    rows={f"seed {seed}: searched": f"seed={seed}" for seed in range(3)}
    | {
        f"seed {seed}: {cell}": f"seed={seed} algorithm.name=fedavg rounds=30 'model.genotype=reducing: {cell}'"
        for seed, cells in enumerate(RANDOM_CELLS)
        for cell in cells
    },
    shared="fednas",
    seeds=1,
    devices=None,
)

glfc = Reproduction(
    "GLFC forgets less than federated iCaRL and FedAvg.",
    rows={
        "glfc": "",
        "icarl": "algorithm.distillation=1 algorithm.proxy=false algorithm.boundaries=6,12,18,24",
        "fedavg": "algorithm.name=fedavg algorithm.learning_rate=0.1",
    },
    shared="glfc",
    scores=[at("global_accuracy", end_of_task) for end_of_task in range(6, 31, 6)],
    grid=rates(0.5, 1.0, 2.0),
    own_grids={"fedavg": rates(0.001, 0.01, 0.1)},
    devices=None,
)
