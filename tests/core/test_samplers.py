import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, quadratic
from scipy import stats

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, samplers
from fedjax_lib.core.exchange.poisson import binomial

FEDAVG = algorithms.fedavg(quadratic())
SIZES = np.array([1, 0, 6, 3, 2])
DATA = constant_clients(*zip(SIZES, [9, 0, 1, 5, 3], strict=True))


def cohorts(sampler, size, rounds, data=DATA):
    state, cohort = FEDAVG.init(KEY, data), fj.make_cohort(data, np.arange(size), key=KEY)

    def draw(index):
        drawn = cohort.redraw(sampler, state.replace(round=index), FEDAVG)
        return drawn.clients, drawn.present

    clients, present = jax.device_get(jax.jit(lambda: jax.lax.map(draw, jnp.arange(rounds)))())
    return [tuple(own[real].tolist()) for own, real in zip(clients, present, strict=True)]


def test_by_size_draws_one_after_another_in_proportion_to_what_remains():
    counts = collections.Counter(cohorts(samplers.by_size(), 3, 20_000))
    orders = list(itertools.permutations([0, 2, 3, 4], 3))
    assert set(counts) == set(orders)
    for order in orders:
        sizes = SIZES[list(order)]
        chance = np.prod(sizes / (SIZES.sum() - np.cumsum(sizes) + sizes))
        assert counts[order] == pytest.approx(20_000 * chance, abs=4 * np.sqrt(20_000 * chance))
    assert {frozenset(cohort) for cohort in cohorts(samplers.by_size(), 5, 20)} == {frozenset({0, 2, 3, 4})}


def test_by_size_with_replacement():
    drawn = np.array(cohorts(samplers.by_size(replace=True), 4, 5000))
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, SIZES / 12, atol=0.012)


def test_poisson_cohorts_are_binomial_and_fair():
    data, sampler = constant_clients(*[(1, 0)] * 400), samplers.poisson(0.05)
    drawn = cohorts(sampler, sampler.size(400), 4000, data)
    sizes, visits = list(map(len, drawn)), np.bincount(np.concatenate(drawn))
    assert sampler.size(400) < 80
    assert [len(set(cohort)) for cohort in drawn] == sizes
    assert (np.mean(sizes), np.var(sizes)) == (pytest.approx(20, abs=0.3), pytest.approx(19, rel=0.08))
    assert np.var(visits) == pytest.approx(4000 * 0.05 * 0.95, rel=0.25)


def test_the_size_of_a_poisson_cohort_is_binomial_among_ten_million_clients():
    keys, law = jax.random.split(jax.random.key(0), 200_000), stats.binom(10**7, 1e-5)
    sizes = jax.jit(jax.vmap(lambda key: binomial(key, 10**7, 1e-5, 193)))(keys)
    assert np.abs(np.bincount(sizes, minlength=194) / len(keys) - law.pmf(np.arange(194))).sum() / 2 < 0.01


def test_power_of_choice_runs_from_sampling_by_size_to_the_worst_clients():
    assert set(cohorts(samplers.power_of_choice(5), 2, 10)) == {(0, 3)}
    as_sets = [list(map(set, cohorts(each, 2, 30))) for each in (samplers.power_of_choice(2), samplers.by_size())]
    assert as_sets[0] == as_sets[1]


def test_cyclic_groups_take_turns():
    assert list(map(set, cohorts(samplers.cyclic(2, every=2), 3, 5))) == [{0, 2, 4}] * 2 + [{1, 3}] * 2 + [{0, 2, 4}]
    assert set(cohorts(samplers.cyclic(2), 1, 60)[::2]) == {(0,), (2,), (4,)}


def evens(sampling):
    return 2 * jnp.arange(sampling.size)


@pytest.mark.parametrize(
    ("sampler", "size"),
    [
        (samplers.everyone(), None),
        (samplers.by_size(), 3),
        (samplers.poisson(0.5), None),
        (samplers.power_of_choice(), 2),
        (samplers.cyclic(), 2),
        (evens, 4),
    ],
)
def test_every_sampler_serves_a_method_with_state_and_spares_held_out_clients(sampler, size):
    source = datasets.Source({"y": np.arange(1, 41, dtype=np.float32)})
    data, scaffold = datasets.federate(source, datasets.iid(8), held_out=3), algorithms.scaffold(quadratic())
    state, history = fj.simulate(
        scaffold, scaffold.init(KEY, data), data, rounds=9, cohort_size=size, sampler=sampler, key=KEY
    )
    assert history["applied"].any()
    assert np.all(state.clients["control"][5:] == 0)
    assert_close(state.server["control"], state.clients["control"][:5].mean())


def test_held_out_clients_have_no_weight_and_are_scored_apart():
    source = datasets.Source({"y": np.arange(40, dtype=np.float32)})
    data = datasets.federate(source, datasets.iid(4), test=0.5, held_out=1)
    trained = data.train.examples["y"][:15]
    for algorithm in (
        algorithms.scaffold(quadratic(), 1.0, weighting="examples"),
        algorithms.centralized(quadratic(), 1.0),
    ):
        state, _ = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=1, key=KEY)
        assert_close((state.params, -state.server.get("control", -state.params)), (trained.mean(),) * 2)
    scores = fj.evaluate(algorithm, state, data, key=KEY)
    assert_close(scores["held_out_loss_mean"], scores["client_loss"][3])
    assert_close(scores["personal_loss_mean"], scores["client_loss"][:3].mean())
    with pytest.raises(fj.UsageError, match="from 0 to 2"):
        fj.make_cohort(data, [3], key=KEY)
