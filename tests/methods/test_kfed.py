"""k-FED: its two halves, the one-shot clustering of a federation, and FedAvg within the clusters that it finds."""

import dataclasses

import jax
import numpy as np
import pytest
from problems import KEY, assert_close, quadratic
from sklearn.cluster import KMeans

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.algorithms import clustering
from fedjax_lib.algorithms.clustering.kfed import kmeans

MEANS = 30 * np.random.default_rng(0).normal(size=(4, 5))
COMPONENTS = [[0, 1], [2, 3], [], [1, 2], [3], [0, 3]]
local_centres = jax.jit(clustering.local_centres, static_argnums=1)
choose_anchors = jax.jit(clustering.choose_anchors, static_argnums=1, static_argnames="refine")


def mixture(rotation=None):
    rng = np.random.default_rng(1)
    truth = [rng.permutation(np.repeat(own, 4 + k)).astype(int) for k, own in enumerate(COMPONENTS)]
    points = [MEANS[own] + rng.normal(size=(len(own), 5)) for own in truth]
    data = datasets.from_clients([{"x": np.float32(x if rotation is None else x @ rotation)} for x in points])
    return fj.FederatedData.of(data.train, held_out=1), np.concatenate(truth)


def test_a_device_follows_the_paper_step_by_step(monkeypatch):
    """Overlapping clusters, in which the start decides where Lloyd's algorithm ends."""
    monkeypatch.setattr(kmeans, "_seeds", lambda points, mask, count, key: points[:count])
    from_first_rows = jax.jit(lambda x: clustering.local_centres(x, 3, KEY))
    for rng in np.random.default_rng(0).spawn(5):
        x = rng.normal(size=(60, 6)) * [3, 2, 1.5, 1, 1, 1] + 1
        axes = np.linalg.svd(x)[2][:3]
        projected = x @ axes.T
        distances = np.linalg.norm(projected[:, None] - projected[:3], axis=2)
        cores = [(3 * distances[:, [j]] <= np.delete(distances, j, axis=1)).all(axis=1) for j in range(3)]
        start = np.array([projected[core].mean(axis=0) for core in cores]) @ axes
        expected, centres = KMeans(3, init=start, tol=0).fit(x), from_first_rows(x)
        assert_close(centres.means, expected.cluster_centers_, 1e-4)
        assert centres.sizes.tolist() == np.bincount(expected.labels_).tolist()


def test_seeds_are_drawn_by_squared_distance():
    points, keys = jax.numpy.array([[0.0], [1], [3], [50]]), jax.random.split(KEY, 4000)
    seeds = jax.jit(jax.vmap(lambda key: kmeans._seeds(points, np.arange(4) < 3, 2, key)))(keys)
    first, second = np.asarray(seeds)[..., 0].T
    assert np.mean(first == 0) == pytest.approx(1 / 3, abs=0.03)
    assert np.mean(second[first == 0] == 3) == pytest.approx(0.9, abs=0.03)
    assert seeds.max() == 3


def test_padding_is_never_chosen_or_counted_and_few_points_are_sent_as_they_are():
    x = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    padded = np.concatenate([x, np.full((5, 4), np.nan, np.float32)])
    assert_close(local_centres(padded, 3, KEY, mask=np.arange(25) < 20), local_centres(x, 3, KEY))
    means, sizes = local_centres(padded, 3, KEY, mask=np.arange(25) < 2)
    assert sizes.tolist() == [1, 1, 0]
    assert_close(np.sort(means[:2], axis=0), np.sort(x[:2], axis=0))
    assert local_centres(padded, 3, KEY, mask=np.zeros(25, bool)).sizes.tolist() == [0, 0, 0]


def test_anchors_are_the_first_device_and_then_the_farthest():
    means = np.float32([[99, 99], [0, 1], [10, 99], [-4, 9], [-10, 5.5]])[..., None]
    received = clustering.Centres(means, np.int32([[0, 0], [1, 1], [5, 0], [1, 1], [1, 1]]))
    assert clustering.choose_anchors(received, 5).ravel().tolist() == [0, 1, -10, 10, 5.5]
    assert choose_anchors(received, 4, refine=True).ravel().tolist() == [-2, 3.25, -10, 9.5]


def test_separated_clusters_are_recovered_also_on_a_late_device():
    (data, truth), counts = mixture(), [2, 2, 2, 2, 1, 2]
    found = clustering.one_shot_clustering(data, 4, counts, key=KEY, chunk_width=2, devices=2)
    assert clustering.matched_accuracy(truth, found.labels) == 1
    x, in_time = data.train.examples["x"], data.train.owners < 5
    assert_close(found.centres, np.array([x[in_time & (found.labels == j)].mean(axis=0) for j in range(4)]))
    assert (found.bytes_up, found.bytes_down) == (9 * (5 * 4 + 4), 9 * 4)
    assert clustering.label_late_device(found.anchors, x[~in_time], 2, KEY).tolist() == found.labels[~in_time].tolist()

    rotated, _ = mixture(np.linalg.qr(np.random.default_rng(2).normal(size=(5, 5)))[0])
    turned = clustering.one_shot_clustering(rotated, 4, counts, key=KEY, chunk_width=2, devices=2)
    assert turned.labels.tolist() == found.labels.tolist()


def test_one_device_keeps_its_own_clustering():
    x = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)
    centres = local_centres(x, 3, KEY)
    assert_close(choose_anchors(jax.tree.map(lambda leaf: leaf[None], centres), 3), centres.means)


def test_matched_accuracy_renames_one_to_one():
    assert clustering.matched_accuracy([0, 0, 0, 1, 1, 2], [5, 5, 9, 7, 7, 7]) == pytest.approx(4 / 6)


def places_and_targets(*clients, held_out=0):
    data = datasets.from_clients(
        [{"x": np.float32(x)[:, None], "y": np.full(len(x), y, np.float32)} for x, y in clients]
    )
    return fj.FederatedData.of(data.train, held_out=held_out)


CLIENTS = ([0], 1), ([1, 1, 1], 5), ([10], -2), ([9], -4), ([6], 30), ([8], 0)


def test_kfed_clusters_everyone_once_and_then_averages_within_clusters():
    data, kfed = places_and_targets(*CLIENTS, held_out=1), algorithms.kfed(quadratic(), 1.0)
    data = data.replace(about=dataclasses.replace(data.about, groups=np.array([1, 1, 0, 0, 0, 0])))
    first = jax.jit(kfed.round)(kfed.init(KEY, data), fj.make_cohort(data, [0, 1, 3], key=KEY))
    assert (first.server["labels"].tolist(), first.params.tolist()) == ([0, 0, 1, 1, 1, -1], [4, -4])
    second = jax.jit(kfed.round)(first, fj.make_cohort(data, [2, 3, 4], key=KEY))
    assert second.params.tolist() == [4, 8]
    assert [int(each.metrics["bytes_up"]) for each in (first, second)] == [5 * 8 + 3 * 4, 3 * 4]
    assert [int(each.metrics["bytes_down"]) for each in (first, second)] == [3 * 4, 3 * 4]
    assert set(kfed.report(second, data).values()) == {1}
    assert kfed.client_model(second, 5, data, KEY) == 8


def test_late_clients_join_their_main_cluster_and_move_no_anchor():
    data = places_and_targets(([0, 0, 10], 1), ([10], 2), ([-90, 9, 9], 4), ([np.nan], 0))
    kfed = algorithms.kfed(quadratic(), 1.0, local_clusters=2, survey="cohort", weighting="uniform")
    start, cohort = kfed.init(KEY, data), fj.make_cohort(data, [0, 1], key=KEY)

    def play(state, *clients):
        return jax.jit(kfed.round)(state, cohort.replace(clients=np.int32(clients), present=np.int32(clients) >= 0))

    first = play(start, 0, 1)
    second = play(first, 1, 2)
    assert second.server["anchors"].tolist() == first.server["anchors"].tolist()
    assert second.server["anchors"][second.server["labels"][:3], 0].tolist() == [0, 10, 10]
    assert second.params[second.server["labels"][:3]].tolist() == [1, 3, 3]
    assert [int(each.metrics["bytes_up"]) for each in (first, second)] == [3 * 8 + 2 * 4, 2 * 8 + 2 * 4]

    too_few, broken = play(start, 1, -1), play(start, 3, -1)
    assert not any([too_few.server["anchored"], too_few.metrics["applied"], too_few.metrics["diverged"]])
    assert (broken.metrics["rejected"], broken.metrics["diverged"]) == (1, True)


def test_bad_settings_are_refused():
    data = places_and_targets(*CLIENTS)
    with pytest.raises(fj.UsageError, match="local_clusters must be at most"):
        algorithms.kfed(quadratic(), local_clusters=3)
    with pytest.raises(fj.UsageError, match="at most the 6 centres"):
        algorithms.kfed(quadratic(), clusters=7).init(KEY, data)
    with pytest.raises(fj.UsageError, match="at most the 7 centres"):
        clustering.one_shot_clustering(data, 8, 2, key=KEY)
    with pytest.raises(fj.UsageError, match="survey='cohort'"):
        algorithms.kfed(quadratic()).init(KEY, fj.on_host(data))
    with pytest.raises(fj.UsageError, match="points must be given"):
        algorithms.kfed(quadratic()).init(KEY, datasets.from_clients([{"y": np.ones(1)}] * 2))
