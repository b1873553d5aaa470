import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedjax_lib as fj
from fedjax_lib import datasets


def source(size, classes=10, test_size=0):
    def part(ids):
        return {"x": ids, "y": ids % classes}

    return datasets.Source(part(np.arange(size)), part(size + np.arange(test_size)), classes)


def label_counts(split, classes=10):
    return np.array([np.bincount(split.client(k)["y"], minlength=classes) for k in range(len(split.sizes))])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    rule=st.sampled_from(["iid", "dirichlet", "shards"]),
    clients=st.integers(1, 30),
    spare=st.integers(0, 200),
    classes=st.integers(1, 12),
    alpha=st.sampled_from([1e-6, 0.01, 0.5, 1e6]),
    validation=st.sampled_from([0.0, 0.2, 0.99]),
    test_size=st.integers(0, 50),
    seed=st.integers(0, 2**31),
)
def test_no_example_is_lost_or_repeated(rule, clients, spare, classes, alpha, validation, test_size, seed):
    size, options = 2 * clients + spare, {"alpha": alpha, "min_size": 2} if rule == "dirichlet" else {}
    partition = datasets.PARTITIONS[rule](clients, **options)
    data = datasets.federate(source(size, classes, test_size), partition, seed=seed, validation=validation)
    splits = [split for split in (data.train, data.validation, data.test) if split and split.num_examples]
    assert sorted(np.concatenate([split.examples["x"] for split in splits])) == list(range(size + test_size))
    assert all((split.examples["y"] == split.examples["x"] % classes).all() for split in splits)
    sizes = data.train.sizes + (data.validation.sizes if validation else 0)
    assert (len(sizes), sizes.sum()) == (clients, size)
    assert sizes.min() >= 2
    assert data.train.sizes.min() >= 1
    if rule != "dirichlet":
        assert np.ptp(sizes) <= 2


@pytest.mark.parametrize("rule", [datasets.iid(), datasets.dirichlet(), datasets.shards()])
def test_the_seed_decides(rule):
    first, again, other = (datasets.federate(source(500), rule, seed=seed).train.examples["x"] for seed in (1, 1, 2))
    assert list(first) == list(again) != list(other)


def test_shards_give_each_client_at_most_two_labels():
    counts = label_counts(datasets.federate(source(6000), datasets.shards(100)).train)
    assert set(counts.ravel()) == {0, 30, 60}


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_right_variance(alpha):
    counts = label_counts(datasets.federate(source(200_000, 200), datasets.dirichlet(10, alpha, 0)).train, 200)
    assert np.var(counts / 1000) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_a_tight_dirichlet_split_is_made_and_an_impossible_one_refused():
    assert set(datasets.federate(source(1000), datasets.dirichlet(100, 0.01, min_size=10)).train.sizes) == {10}
    with pytest.raises(fj.UsageError, match="at most 90 clients"):
        datasets.federate(source(1000), datasets.dirichlet(100, 0.01, min_size=11))


def test_each_clients_test_labels_follow_its_training_labels():
    data = datasets.federate(source(5000, test_size=1000), datasets.dirichlet(20, 0.1))
    assert np.abs(label_counts(data.test) - label_counts(data.train) / 5).max() < 1


def test_test_examples_of_a_class_that_nobody_trains_on_stay_in_the_pool():
    data = datasets.federate(source(4, test_size=10), datasets.iid(2))
    assert (data.test.num_examples, data.test.sizes.sum()) == (10, 4)


def test_partitions_that_do_not_suit_the_data_are_refused():
    unlabelled = datasets.Source({"x": np.ones(50), "y": np.ones(50)})
    for rule, message in [
        (datasets.shards(), "class label"),
        (datasets.natural(), "no clients of its own"),
        (datasets.iid(51), "at most 50"),
    ]:
        with pytest.raises(fj.UsageError, match=message):
            datasets.federate(unlabelled, rule)
