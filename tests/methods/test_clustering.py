"""IFCA, CFL and fixed groups against plain NumPy loops, and their identities."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    assert_close,
    constant_clients,
    distance,
    gradient_of,
    labelled_clients,
    least_squares,
    play,
    quadratic,
    regression_clients,
)
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, models
from fedjax_lib.algorithms import clustering
from fedjax_lib.algorithms.clustering.cfl.bipartition import bipartition, similarities

CLIENTS = regression_clients((12, 5, 9, 20, 7))
DATA = datasets.from_clients(CLIENTS)
TASK = dataclasses.replace(least_squares(), init=lambda key, batch: jax.random.normal(key, (3,)))
COHORTS = [[0, 1, 2, 3], [4, 1, 3, 2], [3, 0, 4, 2]]


def loss_of(client, w):
    return np.mean((client["x"] @ w - client["y"]) ** 2) / 2


def trained(client, w, steps=3, rate=0.1):
    for _ in range(steps):
        w = w - rate * gradient_of(client, w)
    return w


def with_truth(data, groups, held_out=0):
    data = fj.FederatedData.of(data.train, None, data.test, held_out=held_out)
    return data.replace(about=dataclasses.replace(data.about, groups=np.array(groups)))


@pytest.mark.parametrize("average", ["models", "gradients"])
def test_ifca_matches_numpy(average):
    ifca = algorithms.ifca(TASK, 0.1, clusters=4, average=average)
    start = ifca.init(KEY, DATA)
    assert len(np.unique(start.params[:, 0])) == 4
    start = start.replace(params=start.params.at[3].set(100.0))
    w, chosen = np.array(start.params, float), set()
    for cohort in COHORTS:
        choices = {k: np.argmin([loss_of(CLIENTS[k], each) for each in w]) for k in cohort}
        for j in set(choices.values()):
            members = [CLIENTS[k] for k in cohort if choices[k] == j]
            if average == "models":
                w[j] = np.mean([trained(client, w[j]) for client in members], axis=0)
            else:
                w[j] -= 0.1 / len(cohort) * sum(gradient_of(client, w[j]) for client in members)
        chosen |= set(choices.values())
    state = play(ifca, DATA, COHORTS, start, steps=3)
    assert 2 <= len(chosen) <= 3
    assert_close(state.params, w)
    assert state.metrics["clusters"] == len(set(choices.values()))
    assert (int(state.metrics["bytes_down"]), int(state.metrics["bytes_up"])) == (4 * 4 * 12, 4 * (12 + 4))
    order = np.array([2, 0, 3, 1])
    assert_close(play(ifca, DATA, COHORTS, start.replace(params=start.params[order]), steps=3).params, w[order])


def test_one_cluster_or_no_split_is_uniform_fedavg_with_its_server_optimiser():
    options = {"server_optimizer": "adam", "server_learning_rate": 0.1}
    fedavg = play(algorithms.fedavg(TASK, weighting="uniform", **options), DATA, [range(5)] * 2, steps=2)
    never_settled = algorithms.cfl(TASK, eps1=0.0, eps2=0.0, warmup_rounds=0, **options)
    for method in (algorithms.ifca(TASK, clusters=1, **options), never_settled):
        assert_close(play(method, DATA, [range(5)] * 2, steps=2).params[0], fedavg.params)


def test_ifca_chooses_on_training_examples_and_reports_its_recovery():
    train = [{"y": np.full(size, y, np.float32)} for size, y in [(2, -5), (2, 5), (3, 4), (1, 6), (2, -4), (0, 0)]]
    data = datasets.from_clients(train, test=[{"y": np.full(1, 5, np.float32)}] * 6)
    data = with_truth(data, [1, 0, 0, 1, 1, 0], held_out=2)
    ifca = algorithms.ifca(quadratic(), 1.0)
    state = play(ifca, data, [range(4)], ifca.init(KEY, data).replace(params=jnp.array([-1.0, 1.0])))
    # The new client is scored at -5, though its test example would choose 5. The empty one goes with the most.
    assert_close(fj.evaluate(ifca, state, data, key=KEY)["client_loss"], np.array([50, 0, 0, 0, 50, 0]))
    assert clustering.assignments(ifca, state, data).tolist() == [0, 1, 1, 1, 0, -1]
    expected = {"cluster_accuracy": 0.75, "cluster_rand_index": 0.0, "held_out_cluster_accuracy": 1.0}
    assert ifca.report(state, data) == pytest.approx(expected)
    assert ifca.report(state, with_truth(data, [1, 0, 0, 0, 0, 0], 2)) == dict(zip(expected, [1, 1, 0], strict=True))
    assert ifca.report(state, datasets.from_clients(train)) == {}
    # One cluster for all is right for one group alone, also among new clients.
    merged = ifca.report(state.replace(params=jnp.zeros(2)), with_truth(data, [0, 0, 0, 1, 1, 0], 2))
    assert (merged["cluster_accuracy"], merged["held_out_cluster_accuracy"]) == (0.75, 0)

    step = jax.jit(ifca.step)
    local = step(ifca.local_init(state, 0, KEY), {"y": np.float32([4])})
    assert (local.scratch["cluster"], local.delta) == (1, -1)
    assert step(local, {"y": np.float32([-6])}).scratch["cluster"] == 1


def test_ifca_with_a_shared_body_averages_it_over_everyone_and_sends_it_once():
    task, data = fj.classification(models.MLP(3, (5,))), datasets.from_clients(labelled_clients((4, 6, 3, 5)))
    ifca = algorithms.ifca(task, 0.5, clusters=3, share_body=True)
    start = ifca.init(KEY, data)

    def whole(state, cluster):
        head = jax.tree.map(lambda leaf: leaf[cluster], state.params["head"])
        return {**state.server["body"]["params"], "head": head}

    @jax.jit
    def one_step(params, batch):
        loss, gradient = jax.value_and_grad(
            lambda each: task.loss(task.layout.join(each, None), batch, KEY).losses.mean()
        )(params)
        return loss, jax.tree.map(lambda w, g: w - 0.5 * g, params, gradient)

    def mean(trees):
        return jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *trees)

    outcomes = [[one_step(whole(start, j), data.train.client(k)) for j in range(3)] for k in range(4)]
    choices = [np.argmin([loss for loss, _ in each]) for each in outcomes]
    returned = [each[j][1] for each, j in zip(outcomes, choices, strict=True)]
    state = play(ifca, data, [range(4)], start)
    assert len(set(choices)) > 1
    for j in range(3):
        members = [model for model, choice in zip(returned, choices, strict=True) if choice == j]
        assert_close(whole(state, j), {**mean(returned), "head": mean(members or [whole(start, j)])["head"]})
    assert int(state.metrics["bytes_down"]) == 4 * 4 * (25 + 3 * 18)


def test_ifca_carries_on_from_its_best_start():
    ifca, states = algorithms.ifca(TASK, 0.01, restarts=3, restart_rounds=2), []
    for _ in range(10):
        states.append(play(ifca, DATA, [range(5)], states[-1] if states else None, steps=3))

    def after_a_round(w):
        choices = np.array([np.argmin([loss_of(client, each) for each in w]) for client in CLIENTS])
        ends = [[trained(CLIENTS[k], w[j], rate=0.01) for k in np.flatnonzero(choices == j)] or [w[j]] for j in (0, 1)]
        return np.array([np.mean(each, axis=0) for each in ends])

    before_last_round = [np.array(state.params, float) for state in states[0:8:2]]
    losses = [np.mean([min(loss_of(client, each) for each in w) for client in CLIENTS]) for w in before_last_round]
    assert np.diff(np.sort(losses)).min() > 1e-3
    assert np.argmin(losses) != 3
    best = after_a_round(before_last_round[np.argmin(losses)])
    assert_close(states[7].params, best)
    assert_close(states[9].params, after_a_round(after_a_round(best)))
    assert int(states[0].metrics["bytes_up"]) == 5 * (12 + 4 + 4)


@pytest.mark.parametrize("linkage", ["single", "complete"])
def test_the_cut_is_that_of_scipy(linkage):
    cut = jax.jit(lambda rows, members: bipartition(similarities([rows[:, :1], rows[:, 1:]]), members, linkage))
    for rng in np.random.default_rng(0).spawn(20):
        rows, members = rng.normal(size=(12, 3)), rng.permutation(12) < rng.integers(2, 13)
        sides = hierarchy.fcluster(hierarchy.linkage(pdist(rows[members], "cosine"), linkage), 2, "maxclust")
        assert np.flatnonzero(cut(rows, members)).tolist() == np.flatnonzero(members)[sides != sides[0]].tolist()


def test_a_zero_update_is_similar_to_nothing():
    assert jax.jit(similarities)(np.float32([[0, 0], [3, 4]])).tolist() == [[0, 0], [0, 1]]


def test_cfl_splits_again_and_again_while_its_conditions_hold():
    targets = np.array([3, -3, 3, -3, 5, -5, 5, -5, 4.5])
    data = with_truth(constant_clients(*((2, y) for y in targets)), [0, 1, 0, 1, 2, 3, 2, 3, 2], held_out=1)

    def run(rounds, eps1=0.1, eps2=0.3, gamma_max=0.0):
        cfl = algorithms.cfl(
            quadratic(), 0.5, eps1=eps1, eps2=eps2, gamma_max=gamma_max, max_clusters=3, warmup_rounds=1
        )
        cohort = fj.make_cohort(data, np.arange(8)[::-1], key=KEY)
        return jax.lax.fori_loop(0, rounds, lambda _, state: cfl.round(state, cohort), cfl.init(KEY, data))

    run = jax.jit(run)

    def labels(*arguments):
        return run(*arguments).server["labels"].tolist()

    together = [0] * 8 + [-1]
    assert labels(1, 0.1, 0.3, 0.0) == together  # Warming up.
    assert labels(2, 0.1, 2.6, 0.0) == together
    by_sign = run(2, 0.1, 2.4, 0.99)
    assert by_sign.server["labels"].tolist() == [0, 1] * 4 + [-1]
    assert_close(by_sign.params[:2], np.array([2, -2]))
    assert (by_sign.metrics["largest_update"], by_sign.metrics["mean_update"]) == (2.5, 0)
    assert (int(by_sign.metrics["bytes_down"]), int(by_sign.metrics["bytes_up"])) == (8 * 4, 8 * 4)

    # The mean update halves from 1 in round 3 to below 0.1 in round 7. Both clusters are ripe, and there is one slot.
    assert labels(6, 0.1, 0.3, 0.0) == [0, 1] * 4 + [-1]
    full = run(7, 0.1, 0.3, 0.0)
    assert full.server["labels"].tolist() == [0, 1, 0, 1, 2, 1, 2, 1, -1]
    assert_close(full.params, np.array([(3.875 + 3) / 2, -3.9375, (3.875 + 5) / 2]))
    assert labels(20, 0.1, 0.3, 0.0) == full.server["labels"].tolist()
    # In round 3 the updates of a cluster all point one way, so no cut is clean.
    assert labels(3, 9.0, 0.3, 0.1) == [0, 1] * 4 + [-1]

    cfl = algorithms.cfl(quadratic(), max_clusters=3)
    assert clustering.assignments(cfl, full, data).tolist() == [0, 1, 0, 1, 2, 1, 2, 1, 2]


def test_cfl_leaves_an_absent_member_with_the_larger_child_and_small_clusters_whole():
    data = constant_clients((1, -4), (1, 2), (1, 2), (1, -4))
    cfl = algorithms.cfl(quadratic(), 1.0, warmup_rounds=0)
    state, cohort = cfl.init(KEY, data), fj.make_cohort(data, range(4), key=KEY)
    for present, expected in [([1, 1, 1, 0], [1, 0, 0, 0]), ([1, 1, 0, 0], [0, 0, 0, 0])]:
        start = state.replace(params=state.params - (sum(present) == 2))  # Where the mean update is zero.
        after = jax.jit(cfl.round)(start, cohort.replace(present=np.array(present, bool)))
        assert after.metrics["mean_update"] == pytest.approx(0, abs=1e-6)
        assert after.server["labels"].tolist() == expected


def test_grouped_matches_numpy_with_the_groups_of_each_federation():
    grouped, start = algorithms.grouped(least_squares(), 0.1), np.zeros(3)
    ends = np.array([trained(client, start) for client in CLIENTS[:4]])
    for groups, expected in [
        ([0, 0, 0, 1, 2], (ends[:3].mean(axis=0) + ends[3]) / 2),
        ([2, 0, 0, 2, 1], ends.mean(axis=0)),
    ]:
        state = play(grouped, with_truth(DATA, groups), [range(4)], steps=3)
        assert_close(state.params, expected)
    assert distance(ends[3], ends.mean(axis=0)) > 0.05
    assert (int(state.metrics["bytes_down"]), int(state.metrics["bytes_up"])) == (4 * 12, 4 * 12)

    by_size = algorithms.grouped(
        least_squares(), 0.1, groups=[0, 0, 0, 1, 2], weighting="examples", group_weighting="members"
    )
    by_size = fj.measuring_drift(by_size)
    assert_close(play(by_size, DATA, [range(4)], steps=3).params, np.average(ends, axis=0, weights=[12, 5, 9, 20]))


def test_duplicating_a_group_changes_nothing():
    data = constant_clients((1, 1), (2, 3), (1, 10), (1, 1), (2, 3))
    grouped = algorithms.grouped(quadratic(), 1.0, groups=[0, 0, 7, 0, 0])
    assert play(grouped, data, [range(5)]).params == 6


def test_an_aggregator_acts_within_each_group_that_has_enough_replies():
    data = constant_clients(*((1, y) for y in (1, 2, 900, 10, 20, 30, 5000)))
    rule = aggregators.trimmed_mean(attackers=1)
    grouped = algorithms.grouped(quadratic(), 1.0, groups=[0, 0, 0, 1, 1, 1, 2], aggregator=rule)
    state, cohort = grouped.init(KEY, data), fj.make_cohort(data, range(7), key=KEY)
    assert jax.jit(grouped.round)(state, cohort).params == (2 + 20) / 2
    assert not jax.jit(grouped.round)(state, cohort.replace(present=np.arange(7) % 3 == 0)).metrics["applied"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ifca", {"clusters": 0}, "clusters"),
        ("ifca", {"average": "weights"}, "average"),
        ("ifca", {"restarts": -1}, "restarts"),
        ("ifca", {"aggregator": aggregators.median()}, "does not cover the statistics"),
        ("cfl", {"linkage": "ward"}, "linkage"),
        ("cfl", {"gamma_max": 1.0}, "gamma_max"),
        ("cfl", {"min_members": 1}, "min_members"),
        ("cfl", {"aggregator": aggregators.median()}, "aggregator must be left out"),
        ("grouped", {"groups": [0, -1]}, "groups"),
        ("grouped", {"uplink": [fj.Uplink("sketch", unpack=lambda arrivals: arrivals)]}, "needs each cluster's"),
    ],
)
def test_bad_settings_are_refused(name, settings, message):
    with pytest.raises(fj.UsageError, match=message):
        getattr(algorithms, name)(TASK, **settings)


def test_grouped_says_when_the_groups_do_not_fit_the_data():
    with pytest.raises(fj.UsageError, match="each of the 5 clients; got 2"):
        algorithms.grouped(quadratic(), groups=[0, 1]).init(KEY, DATA)
    with pytest.warns(UserWarning, match="no groups"):
        algorithms.grouped(quadratic()).init(KEY, DATA)
    with pytest.raises(fj.UsageError, match="finds no clusters"):
        clustering.assignments(algorithms.grouped(TASK), algorithms.fedavg(quadratic()).init(KEY, DATA), DATA)
