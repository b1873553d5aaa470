import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logistic import START, TASK, clients_of, descend, losses, player, pooled
from problems import KEY, Awkward, assert_close, labelled_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models, secure
from fedjax_lib.algorithms.fairness.fairfed import fairbatch
from fedjax_lib.algorithms.fairness.fairfed.method import independence_weights

CELLS = np.array([(9, 4, 3, 6), (2, 3, 1, 8), (0, 0, 5, 4), (3, 0, 2, 1), (0, 0, 0, 0)])
CLIENTS, SIZES, RATE = clients_of(*CELLS), CELLS.sum(axis=1), 0.5
DATA = datasets.from_clients(CLIENTS, test=CLIENTS)
COHORTS = [[0, 1, 2, 3], [3, 1, 2, 4], [2, 3, 4, -1], [0, 1, 2, 3]]  # The third has no positives of group 0.


@functools.cache
def playing(**settings):
    return player(functools.partial(algorithms.fairfed, learning_rate=RATE, **settings), DATA, steps=2)


def standing(examples, w, criterion):
    said, y, group = examples["x"] @ w > 0, examples["y"], examples["sensitive"]
    eligible = [(group == index) & (y == 1 if criterion == "equal_opportunity" else True) for index in (0, 1)]
    first, second = (said[rows].mean() if rows.any() else np.nan for rows in eligible)
    return first - second, np.mean(said == y)


def reweighted(client, among):
    """Each example's P(a) P(y) / P(a, y)."""
    same_group, same_label = (client[field][:, None] == among[field] for field in ("sensitive", "y"))
    return same_group.mean(axis=1) * same_label.mean(axis=1) / (same_group & same_label).mean(axis=1)


def decorrelated(client, keep):
    x, centred = client["x"].astype(float), client["sensitive"] - client["sensitive"].mean()
    slopes = centred @ x / (centred @ centred) if centred.any() else np.zeros(3)
    return {**client, "x": x - (1 - keep) * np.outer(centred, slopes)}


def check(states, beta, debias="reweight", criterion="equal_opportunity", clip_weights=True, clients=CLIENTS):
    """Follow the paper's rule round by round, and return the last weights."""
    w, r = START, SIZES / SIZES.sum()
    for index, cohort in enumerate(COHORTS):
        members = [k for k in cohort if 0 <= k < 4]
        everyone = pooled([clients[k] for k in members])
        disparity, accuracy = standing(everyone, w, criterion)
        np.testing.assert_allclose(states.metrics["disparity"][index], disparity, atol=1e-6)
        if not np.isnan(disparity):
            own = np.array([standing(clients[k], w, criterion) for k in members])
            gaps = np.abs(np.where(np.isnan(own[:, 0]), own[:, 1] - accuracy, own[:, 0] - disparity))
            r[members] = np.maximum(r[members] - beta * (gaps - gaps.mean()), 0 if clip_weights else -np.inf)
        among = {k: everyone if debias == "pooled_reweight" else clients[k] for k in members}
        weights = {k: reweighted(clients[k], among[k]) if "reweight" in debias else 1 for k in members}
        trained = [descend(clients[k], w, RATE, 2, weights[k]) for k in members]
        w = np.average(trained, axis=0, weights=r[members] if r[members].any() else SIZES[members])
        assert_close(states.params[index], w, 1e-4)
        assert_close(states.clients["weight_shift"][index], r - SIZES / SIZES.sum())
    return r


@pytest.mark.parametrize("beta", [0.0, 0.3, 30.0])
def test_the_papers_rule_with_local_reweighting(beta):
    r = check(playing()(COHORTS, beta=beta), beta)
    assert (r[:4] == 0).any() == (beta == 30)


def test_parity_pooled_counts_and_weights_below_zero():
    settings = {"debias": "pooled_reweight", "criterion": "statistical_parity", "clip_weights": False}
    r = check(playing(**settings)(COHORTS, beta=1.0), 1.0, **settings)
    assert r.min() < 0
    assert_close(r.sum(), 1)


def test_every_exchange_can_be_secure():
    check(playing(uplink=(secure.secagg(),))(COHORTS, beta=0.3), 0.3)
    seen = []
    spy = fj.Uplink("spy", pack=lambda upload, _: seen.append(set(upload.payload)) or upload)
    fairfed = algorithms.fairfed(TASK, uplink=[spy])
    jax.eval_shape(lambda: fairfed.round(fairfed.init(KEY, DATA), fj.make_cohort(DATA, [0, 1], key=KEY)))
    assert seen == [{"statistics"}, {"statistics"}, {"delta", "statistics"}]


def test_reweighting_makes_group_and_label_independent():
    counts = CELLS[0].reshape(2, 2)
    table = counts * np.array(independence_weights(counts))
    assert_close(table, np.outer(table.sum(axis=1), table.sum(axis=0)) / counts.sum())
    assert_close(independence_weights(CELLS[2].reshape(2, 2)), np.ones((2, 2)))


@pytest.mark.parametrize("keep", [0.0, 0.4, 1.0])
def test_fairrep_is_fairfed_on_each_clients_decorrelated_inputs(keep):
    clients = [decorrelated(client, keep) for client in CLIENTS[:4]]
    check(playing(debias="fairrep")(COHORTS, beta=0.3, fairrep_keep=keep), 0.3, "fairrep", clients=clients)


def test_fairrep_scores_each_client_through_its_own_map():
    fairfed = algorithms.fairfed(TASK, debias="fairrep")
    scores = fj.evaluate(fairfed, fairfed.init(KEY, DATA), DATA, key=KEY)
    assert_close(scores["client_loss"][:4], np.array([losses(decorrelated(c, 0), START).mean() for c in CLIENTS[:4]]))


@pytest.mark.parametrize("debias", ["fairbatch", "fairrep"])
def test_debiasing_suits_a_model_with_state_and_can_be_differentiated(debias):
    data = datasets.from_clients(labelled_clients((9, 4), classes=2, groups=2))

    def loss(value):
        reals = dict.fromkeys(("learning_rate", "beta", "fairbatch_step", "fairrep_keep"), value)
        fairfed = algorithms.fairfed(fj.classification(Awkward(2)), debias=debias, **reals)
        cohort = fj.make_cohort(data, [0, 1], key=KEY, batch_size=4, chunk_width=2)
        return fairfed.round(fairfed.init(KEY, data), cohort).metrics["train_loss"]

    assert jax.eval_shape(jax.grad(loss), 0.1).shape == ()


def test_fairbatch_moves_one_share_towards_the_higher_loss():
    counts, means = np.array([[6, 1], [2, 3]]), np.array([[1.0, 0.5], [0.2, 0.7]])

    def shift(step, odds=False, counts=counts, means=means):
        return list(fairbatch.next_shift(jnp.zeros(2), counts, counts * means, step, odds))

    assert_close(shift(0.1), [0, 0.1])
    assert_close(shift(0.1, odds=True), [-0.1, 0])
    assert_close(shift(0.9), [0, 0.25])  # Group 1 has all the positives' share.
    assert shift(0.1, means=np.ones((2, 2))) == shift(0.1, counts=np.array([[6, 0], [2, 3]])) == [0, 0]


def test_fairbatch_draws_by_the_shares_that_it_keeps():
    """One weight an example, whose change counts how often that example was drawn."""
    client, steps = CLIENTS[0], 4000
    size, cells = len(client["y"]), 2 * client["sensitive"] + client["y"]
    task = fj.Task(
        init=lambda key, batch: jnp.zeros(size),
        loss=lambda w, batch, key: -w[batch["x"]],
        predict=lambda w, batch: w[batch["x"]],
        metrics=lambda w, batch: {"loss": 1.0 - batch["sensitive"]},
    )
    data = datasets.from_clients([{**client, "x": np.arange(size)}])

    @jax.jit
    def frequencies(step):
        fairfed = algorithms.fairfed(task, 1 / steps, debias="fairbatch", fairbatch_step=step)
        state = fairfed.round(fairfed.init(KEY, data), fj.make_cohort(data, [0], key=KEY, batch_size=11, steps=steps))
        return state.params, state.clients["lam_shift"][0]

    np.testing.assert_allclose(frequencies(0.0)[0], 1 / size, rtol=0.1)
    drawn, shift = frequencies(2e-4)  # Over 2,000 epochs group 1 falls from 0.6 of the positives to 0.2.
    assert_close(shift, np.array([0, -0.4]), 1e-4)
    np.testing.assert_allclose(drawn, (np.array([9, 6, 3, 4]) / CELLS[0] / size)[cells], rtol=0.1)


def test_a_problem_that_is_not_binary_is_refused():
    for classes, groups, message in ((3, 2, "got 2 and 3"), (2, 3, "got 3 and 2"), (2, 0, r"data\.sensitive")):
        data = datasets.from_clients(labelled_clients((9,), classes=classes, groups=groups))
        with pytest.raises(fj.UsageError, match=message):
            algorithms.fairfed(fj.classification(models.Linear(classes))).init(KEY, data)
