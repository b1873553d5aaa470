"""Distillation and prototypes."""

from reproduction import Reproduction
from scores import at, mean

AS_RELEASED = """algorithm.learning_rate_decay=0.99 algorithm.ensemble=by_label algorithm.labels=uniform
    algorithm.noise=uniform algorithm.matching_weight=10 algorithm.generated_steps=20
    algorithm.private_model_state=true"""

feddf = Reproduction(
    "FedDF needs fewer rounds than FedAvg.",
    rows={
        "feddf": "",
        "fedavg": "algorithm.name=fedavg",
        "fedavg, with the server's fifth": "algorithm.name=fedavg partition.validation=0.0",
    },
    shared="feddf",
    scores=[at("global_accuracy", 5), "global_accuracy"],
)

feddf_mixed = Reproduction(
    "Distillation lifts each of several architectures.",
    rows={"feddf": "", "no distillation": "algorithm.distillation_steps=0"},
    shared="feddf_mixed",
    scores=[*(f"global_architecture{index}_accuracy" for index in range(3)), "global_accuracy"],
)

fedgen = Reproduction(
    "FedGen is more accurate than FedAvg under label skew.",
    rows=["fedgen", "fedavg"],
    scores=[at("global_accuracy", 25), "global_accuracy"],
)

fedproto = Reproduction(
    "FedProto beats FedAvg and local training, and uploads far less.",
    rows={
        "fedproto": "",
        "local": "algorithm.name=local",
        "fedavg": "algorithm.name=fedavg algorithm.learning_rate=0.7",
    },
    shared="fedproto",
    scores=["personal_accuracy_mean", mean("bytes_up")],
)

fedgen_mnist = Reproduction(
    "FedGen reaches 95.7% where FedAvg reaches 90.7%.",
    rows={
        "fedgen, as released": f"algorithm.name=fedgen {AS_RELEASED}",
        "fedavg, as released": "algorithm.name=setups.distillation:fedavg_with_private_statistics",
        "fedgen, defaults": "algorithm.name=fedgen",
        "fedavg, defaults": "",
    },
    shared="""data.name=setups.distillation:fedgen_split model.name=setups.distillation:FedGenNet rounds=200
        algorithm.learning_rate=0.01 cohort.size=10 cohort.batch_size=32 cohort.steps=20 evaluation.every=20""",
    scores=["personal_accuracy_pooled"],
    seeds=1,
    devices=None,
)

fedproto_mnist = Reproduction(
    "FedProto reaches 97.1% where FedAvg reaches 95.0%.",
    rows={
        "fedproto": "algorithm.name=fedproto",
        "mixed": "algorithm.name=fedproto algorithm.architectures=[{channels=18},{channels=20},{channels=22}]",
        "fedavg": "",
    },
    shared="""data.name=setups.distillation:fedproto_split model.name=setups.distillation:FedProtoNet rounds=100
        algorithm.learning_rate=0.01 algorithm.momentum=0.5 cohort.size=20 cohort.batch_size=8 evaluation.every=10""",
    scores=["personal_accuracy_mean", mean("bytes_up")],
    seeds=1,
    devices=None,
)
