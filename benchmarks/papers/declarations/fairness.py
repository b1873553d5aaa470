"""Fairness to groups and to clients."""

import dataclasses

from reproduction import Reproduction, rates
from scores import Score, as_used, of_client

OPPORTUNITY = as_used("equal_opportunity_difference")
FULL_GRADIENTS = (
    "model.name=setups.fairness:ZeroLinear cohort.batch_size=256 evaluation.every=100 execution.chunk_width=1"
)


def qffl_rows(q: float) -> dict[str, str]:
    qffl = "algorithm.name=qffl algorithm.local_work=full_gradient"
    afl = "algorithm.name=afl algorithm.lam_learning_rate=0.1"
    return {
        "q=0": f"{qffl} algorithm.q=0",
        f"q={q}": f"{qffl} algorithm.q={q}",
        "afl": afl,
        "afl, last iterate": f"{afl} algorithm.publish=last",
    }


fairfed = Reproduction(
    "FairFed brings the equal-opportunity difference nearer to 0 than FedAvg and local debiasing do.",
    rows={
        "fedavg": "algorithm.name=fedavg",
        "local reweighting": "algorithm.debias=reweight algorithm.beta=0",
        "reweighting": "algorithm.debias=reweight",
    },
    shared="fairfed model.name=setups.fairness:logistic evaluation.every=50 execution.chunk_width=1",
    scores=[
        "personal_accuracy_pooled",
        OPPORTUNITY,
        Score("Its absolute value", lambda run: abs(OPPORTUNITY.read(run))),
        as_used("statistical_parity_difference"),
    ],
    seeds=20,
    grid=rates(0.01, 0.03, 0.1),
)

fairfed_debiasing = dataclasses.replace(
    fairfed,
    claim="FairFed does so with other kinds of local debiasing too.",
    rows={
        "fedavg": "algorithm.name=fedavg",
        "fairbatch": "algorithm.debias=fairbatch",
        "fairrep": "algorithm.debias=fairrep",
    },
    seeds=10,
)

gdrfa = Reproduction(
    "G-DRFA serves the worst group better than FedAvg.",
    rows=["fedavg_by_sex", "gdrfa"],
    shared="execution.chunk_width=1",
    scores=["global_accuracy", "global_worst_group_recall"],
    tuned_by="global_worst_group_recall",
)

client_fairness = Reproduction(
    "TERM, q-FFL and AFL serve the worst clients better than FedAvg.",
    rows=["fedavg_clothes", "term", "qffl", "afl"],
    shared="execution.chunk_width=1 evaluation.every=10",
    scores=["global_accuracy", "personal_accuracy_std", "personal_accuracy_worst_tenth"],
    tuned_by="personal_accuracy_worst_tenth",
)

qffl_adult = Reproduction(
    "q-FFL and AFL lift the holders of a doctorate, at little cost to the rest.",
    rows=qffl_rows(2) | {"afl, slow weights": "algorithm.name=afl algorithm.lam_learning_rate=0.001"},
    shared=f"{FULL_GRADIENTS} data.name=setups.fairness:doctorates rounds=600 algorithm.learning_rate=0.1",
    scores=["global_accuracy", of_client(0, "Doctorates"), of_client(1, "The rest")],
    seeds=1,
)

qffl_fashion = Reproduction(
    "q-FFL and AFL lift the worst of three kinds of clothes.",
    rows=qffl_rows(5),
    shared=f"{FULL_GRADIENTS} data.name=setups.fairness:three_tops rounds=6000 algorithm.learning_rate=0.001",
    scores=["global_accuracy", of_client(0, "T-shirts"), of_client(1, "Pullovers"), of_client(2, "Shirts")],
    seeds=1,
)
