"""Personal models, private parts of a model, and clusters of clients."""

import numpy as np
from reproduction import Reproduction, crossed, rates
from scipy.special import softmax
from scores import as_used, at, final, mean
from sklearn.metrics import f1_score

import fedjax_lib as fj

CLIENTS = ["global_accuracy", "personal_accuracy_mean", "personal_accuracy_std", "personal_accuracy_worst_tenth"]
NEW_CLIENTS = [*CLIENTS, "held_out_accuracy_mean"]
SPLITS = "private_top private_base two_tops two_bases cross_stitch soft_attention hard_selection"
ROTATED_RATES = rates(0.1, 0.2, 0.3, 0.45, 0.6, 1.0)
PULLS = {**rates(0.1, 0.3, 1.0, 3.0), "algorithm.alpha": (0.001, 0.01, 0.1)}
INTRUSION = crossed(
    {
        "skewed": "partition.name=dirichlet_by_client partition.alpha=0.3",
        "mixed": "partition.name=setups.personalisation:half_skewed partition.alpha=0.3",
        "balanced": "partition.name=iid",
    },
    {
        "FedAvg": "",
        "local": "algorithm.name=local",
        "FedAvg+": "algorithm.name=fedplus",
        "FedGeoMed+": "algorithm.name=fedplus algorithm.form=geometric_median algorithm.rho=1",
        "FedCoMed+": "algorithm.name=fedplus algorithm.form=coordinate_median algorithm.rho=0.1",
    },
)
PFEDME = """algorithm.name=pfedme algorithm.learning_rate=0.01 algorithm.server_learning_rate=2
    algorithm.weight_decay=0.001 algorithm.weighting=examples"""
PER_FEDAVG = "algorithm.name=per_fedavg algorithm.weighting=examples"
MLP = "model.name=mlp model.hidden=[100]"


def private_weights(progress: fj.Progress) -> dict[str, float]:
    """The learned weight of each layer's private copy."""
    if (logits := progress.state.params.get("mixing")) is None:
        return {}
    weights = softmax(logits, axis=-1).reshape(len(logits), -1)[:, -1]
    return {f"private_weight_{layer}": weight for layer, weight in enumerate(weights)}


def f1_by_modality(progress: fj.Progress) -> dict[str, float]:
    data = progress.data
    batch = data.batch(data.test, np.arange(data.test.num_examples), None)
    model = progress.algorithm.global_model(progress.state)
    predicted = np.argmax(progress.algorithm.task.predict(model, batch), axis=1)
    labels = np.asarray(batch["y"])
    modality = data.about.groups[data.test.owners]
    return {
        name: f1_score(labels[modality == each], predicted[modality == each])
        for name, each in zip(("xray_f1", "ultrasound_f1"), np.unique(modality), strict=True)
    }


ditto_pfedhn = Reproduction(
    "Ditto and pFedHN beat both FedAvg and local training.",
    rows=[
        *("fedavg", "local", "ditto", "ditto partition.validation=0.2"),
        "ditto partition.validation=0.2 algorithm.lam=0.1,1,2",
        *("pfedhn", "pfedhn_pc", "pfedhn_mixed"),
    ],
    shared="partition.held_out=4",
    scores=NEW_CLIENTS,
)

pfedhn_gradients = Reproduction(
    "pFedHN's first-order rule trains as well as the exact gradient.",
    rows=["algorithm.gradient=first_order", "algorithm.gradient=exact"],
    shared="""pfedhn partition.held_out=4 cohort.steps=10 algorithm.learning_rate=0.03
        algorithm.server_learning_rate=0.03""",
    scores=NEW_CLIENTS[1:],
    grid={**rates(0.03, 0.1), "algorithm.server_learning_rate": (0.003, 0.01, 0.03)},
)

personal_models = Reproduction(
    "Per-FedAvg, pFedMe, APFL, Fed+, multi-task learning and sFedHP beat FedAvg and local training.",
    rows=[
        *("fedavg", "fedavg algorithm.learning_rate=0.25", "local algorithm.learning_rate=0.4"),
        *("per_fedavg", "per_fedavg algorithm.variant=exact", "per_fedavg algorithm.variant=hessian_free"),
        *("pfedme", "apfl", "fedplus", "multitask", "sfedhp"),
    ],
    shared="partition.held_out=4",
    scores=NEW_CLIENTS,
)

pfedme_mnist = Reproduction(
    "pFedMe's personal models beat FedAvg and Per-FedAvg (arXiv 2006.08848).",
    rows={
        "linear: fedavg": "algorithm.learning_rate=0.02",
        "linear: per_fedavg": f"{PER_FEDAVG} algorithm.alpha=0.03 algorithm.learning_rate=0.003",
        "linear: pfedme": f"{PFEDME} algorithm.personal_learning_rate=0.1 algorithm.lam=15",
        "mlp: fedavg": f"{MLP} algorithm.learning_rate=0.02",
        "mlp: per_fedavg": f"{MLP} {PER_FEDAVG} algorithm.alpha=0.02 algorithm.learning_rate=0.001",
        "mlp: pfedme": f"{MLP} {PFEDME} algorithm.personal_learning_rate=0.05 algorithm.lam=30",
    },
    shared="""data.name=setups.mnist:two_digits_each partition.test=0.25 model.name=linear seed=1 rounds=800
        cohort.size=5 cohort.batch_size=20 cohort.steps=20 evaluation.every=100 execution.chunk_width=1""",
    scores=["global_accuracy", "personal_accuracy_pooled"],
    seeds=1,
)

fedplus_intrusion = Reproduction(
    "Fed+ is above both local training and FedAvg on network intrusions.",
    rows=INTRUSION,
    shared="""data.name=nsl_kdd partition.clients=10 partition.validation=0.2 model.name=linear rounds=20
        algorithm.learning_rate_decay=0.9 cohort.batch_size=32 metrics.macro_f1=true""",
    scores=[
        final("personal_accuracy_mean", "validation"),
        as_used("macro_f1", "validation"),
        "personal_accuracy_mean",
        "personal_accuracy_std",
        as_used("macro_f1"),
    ],
    grid=rates(0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0),
    own_grids={label: PULLS for label in INTRUSION if label.endswith("+")},
    tuned_by={label: "global_macro_f1" if label.endswith("FedAvg") else "personal_macro_f1" for label in INTRUSION},
    is_tuned=False,
)

private_parts = Reproduction(
    "Under label skew, keeping or fine-tuning a part of the model beats FedAvg.",
    rows=["fedavg algorithm.learning_rate=0.3", "local", "finetune", "fedper", "fedrep", "lg_fedavg", "privatize"],
    shared="partition.held_out=4",
    scores=[*NEW_CLIENTS, mean("bytes_up")],
    tuned_by="personal_accuracy_mean",
)

fedbn = Reproduction(
    "Private normalisation layers beat FedAvg under feature shift.",
    rows={"fedavg": "algorithm.name=fedavg", "fedbn": ""},
    shared="fedbn partition.held_out=4",
    scores=NEW_CLIENTS,
)

private_layers = Reproduction(
    "Which layers are best kept private depends on the shift, and can be learned (arXiv 2107.11954).",
    rows=crossed(
        {
            "two labels": "partition.name=shards partition.shards_per_client=2",
            "rotated": "partition.name=iid shift.rotate=true shift.groups=4",
            "iid": "partition.name=iid",
        },
        {"fedavg": "", "local": "algorithm.name=local"}
        | {
            name: f"algorithm.name=privatize algorithm.variant={name} algorithm.cut={-1 if 'top' in name else 1}"
            for name in SPLITS.split()
        },
    ),
    shared="""partition.clients=20 partition.validation=0.2 partition.held_out=4 model.name=mlp model.hidden=[64,64]
        algorithm.clip_norm=5 cohort.size=5""",
    scores=[*NEW_CLIENTS, *(f"private_weight_{layer}" for layer in range(3))],
    grid=rates(0.03, 0.1, 0.3),
    tuned_by="personal_accuracy_mean",
    is_tuned=False,
    measure=private_weights,
)

kteps = Reproduction(
    "KTEPS beats FedAvg and plain private branches, and projection hides which words a client uses.",
    rows={
        "local": "algorithm.name=local algorithm.learning_rate=0.3",
        "fedavg": "algorithm.name=fedavg",
        "plain branches": "algorithm.diversity_weight=0 algorithm.transfer_weight=0",
        "kteps": "",
        "kteps, rank 32": "algorithm.rank=32",
    },
    shared="kteps",
    scores=[*CLIENTS[:3], mean("bytes_up"), "exposure"],
)

fedhealth = Reproduction(
    "Federated rounds and fine-tuning lift the server's model by 5.3 points (arXiv 1907.09173).",
    rows={
        "random windows": "data.name=setups.personalisation:pooled_windows partition.test=0.3",
        "last recording": "",
        "last recording, no CORAL": "algorithm.eta=0",
        "last recording, new users": "partition.held_out=2",
    },
    shared="fedhealth evaluation.every=5",
    scores=[
        at(name, end_of_stage)
        for name in ("personal_accuracy_mean", "personal_accuracy_std", "held_out_accuracy_mean", "global_accuracy")
        for end_of_stage in (15, 30, 50)
    ],
)

rotated_digits = Reproduction(
    "IFCA, CFL and k-FED find the groups of clients, and then beat one global model and local training.",
    rows={
        "fedavg": "fedavg_rotated",
        "local": "fedavg_rotated algorithm.name=local algorithm.learning_rate=0.6",
        **{name: name for name in ("ifca", "cfl", "kfed")},
    },
    scores=[*CLIENTS[:3], "held_out_accuracy_mean", "clusters", "cluster_accuracy", mean("bytes_down")],
    own_grids={
        "fedavg": {**rates(0.1, 0.2, 0.3, 0.45, 0.6, 1.0, 1.3, 1.6, 2.0), "algorithm.weight_decay": (0.0, 0.001)},
        "local": rates(0.1, 0.3, 0.6, 1.0),
        "ifca": {**ROTATED_RATES, "algorithm.restarts": (0, 3)},
        "cfl": {**rates(0.3, 0.6, 1.0), "algorithm.eps2": (0.8, 1.6), "algorithm.linkage": ("complete", "single")},
        "kfed": {**ROTATED_RATES, "algorithm.weight_decay": (0.0, 0.001)},
    },
    tuned_by="personal_accuracy_mean",
)

modalities = Reproduction(
    "A model for each modality has a better F1 on both than FedAvg.",
    rows=["fedavg_modalities", "grouped"],
    scores=[*CLIENTS[:3], "held_out_accuracy_mean", "xray_f1", "ultrasound_f1"],
    grid=rates(0.03, 0.1, 0.2, 0.4),
    measure=f1_by_modality,
)
