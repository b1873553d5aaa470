"""ROC AUC, average precision and the scores of a regression, against scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from problems import KEY, assert_close
from scipy.special import softmax
from sklearn import metrics

import fedjax_lib as fj
from fedjax_lib import algorithms

SIZES = (150, 0, 40, 3, 300)
RANKING = {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}


class Given(nn.Module):
    """Its inputs are its outputs, plus a bias that starts at zero."""

    @nn.compact
    def __call__(self, x):
        return x + self.param("bias", nn.initializers.zeros, x.shape[-1:])


def federation(x, y, unowned=0, held_out=0):
    examples = {"x": x.astype(np.float32), "y": y}
    test = fj.Split.of(examples, np.minimum(SIZES, [*SIZES[:-1], SIZES[-1] - unowned]))
    return fj.FederatedData.of(fj.Split.of(examples, SIZES), test=test, held_out=held_out)


def scored(task, data, extras, factory=algorithms.fedavg, **options):
    algorithm = factory(task)
    return fj.evaluate(algorithm, algorithm.init(KEY, data), data, key=KEY, extras=extras, **options)


def rare_outcome(scale=1.0):
    """Rounded, so that many outputs are equal. The client of three has no positive."""
    rng = np.random.default_rng(0)
    y = (rng.random(sum(SIZES)) < 0.1).astype(np.int32)
    y[190:193] = 0
    return scale * np.round(y + rng.normal(size=len(y)), 1)[:, None], y


@pytest.mark.parametrize(
    ("storage", "factory", "scale"),
    [
        (lambda data: data, algorithms.fedavg, 1e-6),
        (lambda data: data, algorithms.local, 100.0),
        (fj.shard, algorithms.fedavg, 1.0),
        (fj.on_host, algorithms.fedavg, 1.0),
    ],
)
def test_a_binary_ranking_is_exact_pooled_and_by_client(storage, factory, scale):
    x, y = rare_outcome(scale)
    data = federation(x, y, unowned=50, held_out=1)
    scores = scored(fj.classification(Given()), storage(data), list(RANKING), factory)
    owners = data.test.owners
    for name, reference in RANKING.items():
        own = [reference(y[owners == k], x[owners == k]) if k in (0, 2, 4) else np.nan for k in range(5)]
        np.testing.assert_allclose(scores[f"client_{name}"], own, atol=1e-5)
        assert_close(scores[f"personal_{name}_mean"], np.mean([own[0], own[2]]))
        assert_close(scores[f"personal_{name}_pooled"], reference(y[:193], x[:193]))
        assert_close(scores[f"held_out_{name}_pooled"], own[4])
        if factory is algorithms.fedavg:
            assert_close(scores[f"global_{name}"], reference(y, x))


def test_a_sample_of_clients_is_ranked_alone_and_the_history_has_the_score():
    x, y = rare_outcome()
    data = federation(x, y)
    task = fj.classification(Given())
    scores = scored(task, data, ["auc"], clients=3)
    chosen = np.isin(data.test.owners, scores["client_ids"])
    assert_close(scores["global_auc"], metrics.roc_auc_score(y[chosen], x[chosen]))
    algorithm = algorithms.fedavg(task, 0.0)
    options = {"rounds": 1, "key": KEY, "eval_every": 1, "eval_extras": ["auc"], "devices": 1}
    assert_close(
        fj.simulate(algorithm, algorithm.init(KEY, data), data, **options)[1]["global_auc"][0],
        metrics.roc_auc_score(y, x),
    )


@pytest.mark.parametrize("one_hot", [False, True])
def test_each_of_several_classes_stands_against_the_rest(one_hot):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=sum(SIZES))
    x = np.eye(4)[y] + rng.normal(size=(len(y), 4))
    scores = scored(
        fj.classification(Given()),
        federation(x, np.eye(4, dtype=np.float32)[y] if one_hot else y),
        [*RANKING, "macro_f1"],
    )
    for name, reference in RANKING.items():
        assert_close(scores[f"global_{name}"], reference(np.eye(4)[y], softmax(x, axis=1)))
    assert_close(scores["global_macro_f1"], metrics.f1_score(y, x.argmax(axis=1), average="macro"))


def test_several_labels_are_ranked_one_by_one_without_those_that_are_unknown():
    rng = np.random.default_rng(0)
    y = rng.integers(-1, 2, size=(sum(SIZES), 3))
    x = y + rng.normal(size=y.shape)
    scores = scored(fj.multilabel(Given(), ignore=-1), federation(x, y), ["auc", "macro_f1"])
    known = [(y[y[:, c] >= 0, c], x[y[:, c] >= 0, c]) for c in range(3)]
    assert_close(scores["global_auc"], np.mean([metrics.roc_auc_score(*pair) for pair in known]))
    assert_close(scores["global_macro_f1"], np.mean([metrics.f1_score(true, said > 0) for true, said in known]))
    assert_close(scores["global_accuracy"], np.mean((x > 0) == y, where=y >= 0))


def test_a_regression_is_scored_in_the_labels_units():
    rng = np.random.default_rng(0)
    y = (1000 + rng.normal(size=(sum(SIZES), 2))).astype(np.float32)
    y[190:193] = 1000.1
    x = (y + rng.normal(size=y.shape) / 2).astype(np.float32)
    units = np.array([2.0, 30.0])
    scores = scored(
        fj.regression(Given()), federation(x, y).replace(target_scale=jnp.array(units)), ["r2", "rmse", "mae"]
    )
    assert_close(scores["global_r2"], metrics.r2_score(y, x), 1e-4)
    assert_close(scores["global_rmse"], metrics.mean_squared_error(units * y, units * x) ** 0.5, 1e-4)
    assert_close(scores["client_mae"][2], metrics.mean_absolute_error(units * y[150:190], units * x[150:190]), 1e-4)
    assert np.isnan(scores["client_r2"][3])
    assert scores["personal_rmse_worst_tenth"] == np.nanmax(scores["client_rmse"])


@pytest.mark.parametrize(
    ("make", "extras", "message"),
    [
        (fj.regression, ["auc"], "need a classifier"),
        (fj.classification, ["r2"], "score a regression"),
        (fj.classification, ["auc", "r2"], "partly"),
    ],
)
def test_a_score_of_another_kind_of_task_is_refused(make, extras, message):
    with pytest.raises(fj.UsageError, match=message):
        scored(make(Given()), federation(*rare_outcome()), extras)
