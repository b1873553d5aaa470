"""Optimising one global model."""

import math

import numpy as np
from reproduction import Reproduction, crossed, rates
from scores import Score, at, curve, mean, until

import fedjax_lib as fj
from fedjax_lib import datasets

TWELVE = (0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 2.0, 3.0)
FOUR = rates(0.03, 0.1, 0.2, 0.3)
BASIC = "centralized fedadagrad fedadam fedavg fedavgm feddyn fedprox fedsgd fedyogi local scaffold"
SETS = "digits mnist mnist_writers fashion_mnist cifar10 medmnist adult nsl_kdd bike_sharing har sentiment shakespeare"


def after_a_fifth(run: fj.Run) -> float:
    return at("global_accuracy", len(run.rows) // 5).read(run)


def loss_jump(run: fj.Run) -> float:
    """The mean change from one round to the next, over the last 50."""
    losses = list(curve(run, "global_loss").values())[-50:]
    return np.abs(np.diff(losses)).mean() if losses[1:] else math.nan


def trivial(run: fj.Run) -> float:
    """The test accuracy of the commonest training label, or the squared error of the training mean."""
    source = datasets.load(run.config["data"]["name"])
    train = source.train["y"]
    test = source.test["y"]
    if source.classes is None:
        return np.mean((test - train.mean()) ** 2)
    if train.ndim == 2:  # Sequences, in which 0 is padding.
        train = train[train > 0]
        test = test[test > 0]
    return np.mean(test == np.bincount(train).argmax())


CURVES = [
    "global_accuracy",
    mean("global_accuracy", last=0.1),
    Score("After a fifth of the rounds", after_a_fifth, is_share=True),
    mean("forgetting", last=0.1),
]

client_drift = Reproduction(
    "MOON, FedProc, FedNTD, FEDL and FedNova are more accurate than FedAvg on clients that differ.",
    rows=["fedavg_shards", "moon", "fedproc", "fedntd", "fedavg_linear", "fedl", "fedavg_uneven", "fednova"],
    shared="metrics.forgetting=true",
    scores=CURVES,
    grid=rates(*TWELVE),
    own_grids={
        "moon": {**FOUR, "algorithm.mu": (0.1, 1.0, 5.0)},
        "fedproc": {**FOUR, "algorithm.temperature": (0.1, 0.3, 1.0)},
        "fedntd": {**FOUR, "algorithm.beta": (0.3, 1.0, 3.0)},
        "fedavg_linear": rates(*(10 * rate for rate in TWELVE)),
        "fedl": {**rates(0.1, 0.3, 1.0, 3.0), "algorithm.eta": (0.05, 0.2, 0.5)},
    },
)

local_sgd = Reproduction(
    "Local SGD beats large batches for the same communication, and post-local SGD generalises better.",
    rows=["large_batch_sgd", "local_sgd", "minibatch_sgd evaluation.every=16", "post_local_sgd"],
    shared="metrics.forgetting=true evaluation.every=2",
    scores=CURVES,
    grid=rates(*TWELVE),
)

basic_methods = Reproduction(
    "The basic methods' recipes train.",
    rows=BASIC.split(),
    scores=["global_accuracy", "personal_accuracy_mean", "personal_accuracy_worst_tenth"],
    seeds=1,
    devices=None,
)

named_sets = Reproduction(
    "FedAvg on IID clients comes close to centralised training.",
    rows=crossed({name: name for name in SETS.split()}, {"fedavg": "", "centralized": "algorithm.name=centralized"})
    | {
        # Centralised training takes ten times as many steps an epoch, so the costliest sets have their own schedule.
        "cifar10: centralized": """cifar10 algorithm.name=centralized rounds=20 cohort.batch_size=50
            algorithm.learning_rate=0.02 algorithm.learning_rate_decay=0.93 algorithm.weight_decay=0.001""",
        "shakespeare: centralized": """shakespeare algorithm.name=centralized rounds=30
            algorithm.learning_rate_decay=0.94""",
    },
    shared="evaluation.every=10",
    scores=["global_accuracy", "global_loss", Score("Trivial", trivial)],
    seeds=1,
    devices=None,
)

fedavg_mnist = Reproduction(
    "FedAvg reaches 97% in 87 rounds on IID clients, and in 664 on two shards each (arXiv 1602.05629).",
    rows=["fedavg_mnist_iid", "fedavg_mnist_shards"],
    scores=["global_accuracy", until("global_accuracy", 0.97)],
    devices=None,
)

fedprox_synthetic = Reproduction(
    "FedProx has a lower and smoother loss than FedAvg, and gains from stragglers' partial work (arXiv 1812.06127).",
    rows=crossed(
        {"train": "evaluation.split=train", "test": "evaluation.split=test"},
        {
            "no stragglers, mu=0": "cohort.stragglers=0 algorithm.mu=0",
            "no stragglers, mu=1": "cohort.stragglers=0",
            "stragglers dropped, mu=0": "cohort.drop_stragglers=true algorithm.mu=0",
            "stragglers kept, mu=0": "algorithm.mu=0",
            "stragglers kept, mu=1": "",
        },
    ),
    shared="fedprox_synthetic execution.chunk_width=1",
    scores=[mean("global_loss", last=0.25), Score("Its jump", loss_jump), mean("global_accuracy", last=0.25)],
    seeds=1,
)

fedl_mnist = Reproduction(
    "FEDL ends about a point above FedAvg (arXiv 1910.13067).",
    rows={"fedavg": "", "fedl": "algorithm.name=fedl algorithm.first_round=fedavg"},
    shared="""data.name=setups.mnist:standardised partition.name=setups.mnist:three_digits_each partition.test=0.25
        model.name=linear algorithm.learning_rate=0.003 rounds=800 cohort.size=10 cohort.batch_size=40 cohort.epochs=20
        evaluation.every=10 execution.chunk_width=1""",
    scores=["global_accuracy", mean("global_accuracy", last=0.125)],
    seeds=1,
)

compression = Reproduction(
    "Compressed uploads cost little accuracy, and error feedback helps top-k.",
    rows={
        "none": "",
        "half": "compression.name=half",
        "8 bits": "compression.name=quantise",
        "5 bits": "compression.name=quantise compression.levels=15",
        "top 1%": "compression.name=top_k",
        "top 1%, no error feedback": "compression.name=top_k compression.error_feedback=false",
    },
    shared="fedavg",
    scores=["global_accuracy", mean("bytes_up")],
)
