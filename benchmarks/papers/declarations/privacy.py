"""Differential privacy, secure aggregation, and what split models leak."""

import numpy as np
from reproduction import Reproduction, crossed, rates
from scores import Score, mean, until
from sklearn.metrics import roc_auc_score

import fedjax_lib as fj

CENTRAL = {
    f"central, epsilon {epsilon}": f"algorithm.target_epsilon={epsilon} algorithm.learning_rate={rate} {clip}"
    for epsilon, rate, clip in [
        (8, 0.5, "algorithm.clip=1"),
        (4, 0.5, "algorithm.clip=1"),
        (1, 0.5, "algorithm.clip=0.3"),
        (0.25, 0.1, "algorithm.clip=0.1"),
    ]
}


def auc(progress: fj.Progress) -> dict[str, float]:
    examples = progress.data.test.examples
    logits = progress.algorithm.task.predict(progress.algorithm.global_model(progress.state), examples)
    return {"auc": roc_auc_score(examples["y"], np.nan_to_num(logits[:, 1] - logits[:, 0]))}


def exchanges_to_target(run: fj.Run) -> float:
    return run.config["cohort"]["steps"] * until("global_loss", 0.33).read(run)


dp_fedavg = Reproduction(
    "With many clients central noise costs little accuracy, and local noise much.",
    rows={
        "fedavg": "algorithm.name=fedavg algorithm.learning_rate=1",
        **CENTRAL,
        "adaptive, from 0.01": "algorithm.adaptive=true algorithm.clip=0.01",
        "adaptive, from 10": "algorithm.adaptive=true algorithm.clip=10",
        "local": """algorithm.privacy=local algorithm.target_epsilon=none algorithm.noise_multiplier=3
            algorithm.learning_rate=0.1 algorithm.clip=0.03""",
    },
    shared="dp_fedavg repeatable=true evaluation.every=10",
    scores=["epsilon", "global_accuracy", "noise_multiplier", "clip_bound"],
    grid=rates(0.1, 0.5),
    own_grids={
        "fedavg": rates(0.1, 0.2, 0.5, 1.0, 2.0, 4.0),
        **{label: {"algorithm.clip": (0.1, 0.3, 1.0)} for label in CENTRAL},
        "local": {"algorithm.clip": (0.01, 0.03, 0.1)},
    },
)

secure_sums = Reproduction(
    "Secure aggregation costs traffic, and no accuracy.",
    rows=[
        "fedavg_adult",
        "secagg",
        "turbo_aggregate",
        "paillier",
        "dtahe",
        "dtahe secure.variant=curve secure.bits=12",
    ],
    scores=["global_accuracy", mean("bytes_up"), mean("bytes_down")],
)

fedbcd = Reproduction(
    "Local steps save exchanges between the parties (FedBCD).",
    rows={
        f"local_steps={steps}": f"algorithm.local_steps={steps} algorithm.learning_rate={rate}"
        for steps, rate in {1: 1.0, 5: 0.3, 10: 0.1, 25: 0.03}.items()
    },
    shared="vertical_adult partition.split_seed=0 rounds=60 cohort.steps=10",
    scores=[Score("Exchanges to a loss of 0.33", exchanges_to_target), mean("global_loss", last=1 / 6)],
    grid=rates(0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0),
    tuned_by="global_loss",
)

label_leakage = Reproduction(
    "Gradients give the labels away, and noise hides most of them at little cost (arXiv 2102.08504).",
    rows=crossed(
        {top: f"algorithm.top={top}" for top in ("sum", "trainable")},
        {
            "none": "",
            **{f"isotropic {noise}": f"algorithm.defence=isotropic algorithm.noise={noise}" for noise in (1, 5, 25)},
            "max_norm": "algorithm.defence=max_norm",
        },
    ),
    shared="vertical_adult partition.split_seed=0 algorithm.measure_labels=true",
    scores=[*(mean(f"label_leak_{attack}") for attack in ("direct", "norm", "direction")), "auc"],
    grid=rates(0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
    tuned_by="global_loss",
    is_tuned=False,
    measure=auc,
)
