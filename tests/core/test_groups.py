import jax.numpy as jnp
import numpy as np
import pytest
from logistic import START, TASK, clients_of, losses, pooled
from problems import KEY, assert_close, labelled_clients, least_squares, regression_clients
from sklearn.metrics import recall_score

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.core.evaluation.groups import disparity_scores
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate

EXTRAS = ["recall", "equal_opportunity", "statistical_parity", "worst_group"]


def scores_of(task, data, extras, factory=algorithms.fedavg):
    algorithm = factory(task)
    return fj.evaluate(algorithm, algorithm.init(KEY, data), data, key=KEY, extras=extras)


@pytest.mark.parametrize(
    ("store", "factory", "prefix"),
    [
        (lambda data: data, algorithms.fedavg, "global"),
        (fj.on_host, algorithms.fedavg, "global"),
        (fj.shard, algorithms.local, "personal"),
    ],
)
def test_scores_by_group_are_those_of_the_pooled_predictions(store, factory, prefix):
    test = clients_of((50, 40, 30, 30), (0, 0, 0, 0), (0, 0, 5, 9))
    test[2]["sensitive"] += 1  # A third group, which training lacks.
    data = datasets.from_clients(clients_of((2, 2, 2, 2), (1, 1, 0, 0), (0, 0, 1, 1)), test=test)
    scores = {name.removeprefix(f"{prefix}_"): x for name, x in scores_of(TASK, store(data), EXTRAS, factory).items()}

    everyone = pooled(test)
    y, group, said = everyone["y"], everyone["sensitive"], everyone["x"] @ START > 0
    for criterion, eligible in {"equal_opportunity": y == 1, "statistical_parity": y >= 0}.items():
        rates = [said[eligible & (group == index)].mean() for index in range(3)]
        assert_close(scores[f"{criterion}_difference"], rates[0] - said[eligible & (group > 0)].mean())
        assert_close(scores[f"{criterion}_gap"], np.ptp(rates))
    group_losses = [losses(everyone, START)[group == index].mean() for index in range(3)]
    assert_close([scores[f"group_{index}_loss"] for index in range(3)], group_losses)
    assert_close(scores["worst_group_loss"], max(group_losses))
    recalls = [recall_score(y[group == index], said[group == index], average=None) for index in range(3)]
    assert_close(scores["worst_group_recall"], np.min(recalls))
    assert_close(scores["worst_recall"], recall_score(y, said, average=None).min())


def test_the_worst_accuracy_is_the_lowest_and_an_absent_group_has_none():
    clients = [{**each, "sensitive": 2 * each["sensitive"]} for each in labelled_clients((30, 20), groups=2)]
    scores = scores_of(fj.classification(models.Linear(3)), datasets.from_clients(clients, test=clients), "worst_group")
    first, absent, last = (float(scores[f"global_group_{index}_accuracy"]) for index in range(3))
    assert np.isnan(absent)
    assert scores["global_worst_group_accuracy"] == min(first, last) < max(first, last)


def test_a_rate_without_examples_is_undefined_and_not_zero():
    counts = jnp.array([[[4, 0], [3, 1], [3, 0]], [[2, 2], [1, 3], [1, 2]]])  # Group 0 has no positives.
    scores = disparity_scores(counts, tuple(EXTRAS))
    assert np.isnan([scores["equal_opportunity_difference"], scores["equal_opportunity_gap"]]).all()
    assert scores["statistical_parity_difference"] == -0.5


@pytest.mark.parametrize("field", [None, -1, 0.5, 10**6])
def test_data_without_numbered_groups_is_refused(field):
    clients = regression_clients((3,))
    if field is not None:
        clients[0]["sensitive"] = np.full(3, field)
    with pytest.raises(fj.UsageError, match=r"worst_group needs a field .* data\.sensitive"):
        scores_of(least_squares(), datasets.from_clients(clients, test=clients), ["worst_group"])


def test_a_disparity_needs_two_classes():
    clients = labelled_clients((6,), groups=2)
    with pytest.raises(fj.UsageError, match="statistical_parity needs a classifier of two classes"):
        scores_of(
            fj.classification(models.Linear(3)), datasets.from_clients(clients, test=clients), "statistical_parity"
        )


def test_the_config_asks_for_them():
    assert validate(Request.parse([f"metrics.{name}=true" for name in EXTRAS])).metrics.extras() == EXTRAS
