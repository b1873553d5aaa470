"""Which examples a client sees, and which clients a round has."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import KEY, assert_close, constant_clients, play, quadratic
from scipy import stats

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, samplers
from fedjax_lib.core.base.randomness import Purpose, derive, permute


@partial(jax.jit, static_argnames="work")
def batches_seen(data, client, key, work):
    """The ids in each of a client's batches, with -1 on padding and on steps not taken."""

    def record(carry, batch):
        index, log = carry
        return index + 1, log.at[index].set(jnp.where(batch["mask"], batch["id"], -1))

    log = jnp.full((work.total_steps(data.train, data.train.largest), work.rows(data.train)), -1)
    return fj.Client(client, key, 0, {}, data).train(record, (0, log), work)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    cuts=st.lists(st.integers(0, 16), min_size=2, max_size=2),
    work=st.sampled_from([fj.Work(4, epochs=3), fj.Work(1, epochs=1), fj.Work(None, epochs=2), fj.Work(5, steps=7)]),
    seed=st.integers(0, 2**31),
)
def test_each_epoch_sees_every_own_example_once(cuts, work, seed):
    own_ids = np.split(np.arange(33), [*sorted(cuts), 16])  # The last client's size fixes the shapes.
    data = datasets.from_clients([{"id": ids} for ids in own_ids])
    for client, ids in enumerate(own_ids):
        steps, log = batches_seen(data.replace(population=4), client, jax.random.key(seed), work)
        per_epoch = -(-len(ids) // (work.batch_size or 99))
        assert steps == (work.steps * (len(ids) > 0) if work.steps else work.epochs * per_epoch)
        for start in range(0, steps, per_epoch or 1):
            seen = [each for each in log[start : min(steps, start + per_epoch)].ravel().tolist() if each >= 0]
            if start + per_epoch <= steps:
                assert sorted(seen) == list(ids)
            else:
                assert len(set(seen)) == len(seen)
                assert set(seen) < set(ids)


def test_shuffles_differ_by_epoch_and_by_key():
    data = datasets.from_clients([{"id": np.arange(20)}])
    orders = [batches_seen(data, 0, jax.random.key(seed), fj.Work(10, epochs=2))[1].reshape(2, 20) for seed in (0, 1)]
    assert len({tuple(order) for order in np.concatenate(orders).tolist()} | {tuple(range(20))}) == 5


def test_a_short_batch_is_the_mean_of_its_real_rows():
    data = constant_clients((3, 1), (8, 5))
    assert_close(play(algorithms.fedavg(quadratic(), 0.1), data, [[0]], batch_size=8).params, 0.1)


def test_padding_steps_move_neither_momentum_nor_decay():
    algorithm, data = (
        algorithms.local(quadratic(1.0), momentum=0.9, weight_decay=0.5),
        constant_clients((48, 3), (64, 3), (200, 3)),
    )
    state = play(algorithm, data, [[0, 1, 2]], batch_size=32, chunk_width=3)
    assert state.metrics["steps"] == 2 + 2 + 7
    assert_close(state.clients["model"]["params"][:2], np.full(2, 1.15 + 0.1 * (0.9 * 1.5 + 1.85 - 0.575)))


def test_padding_cannot_make_a_loss_nan():
    task = fj.Task(lambda key, batch: 1.0, lambda w, batch, key: w * jnp.log(batch["y"]))
    state = play(algorithms.fedavg(task, 1.0), constant_clients((1, np.e), (4, np.e)), [[0, 1]], batch_size=3, steps=1)
    assert_close(state.params, 0)


@pytest.mark.parametrize("size", [1, 2, 7, 1000, 65537])
def test_permute_is_a_permutation(size):
    np.testing.assert_array_equal(np.sort(permute(KEY, jnp.arange(size), size)), np.arange(size))


@pytest.mark.parametrize("size", [2, 5, 16])
def test_permute_is_uniform_over_pairs(size):
    keys = jax.vmap(lambda index: derive(KEY, Purpose.SAMPLING, index))(jnp.arange(50_000))
    first, second = jax.vmap(lambda key: permute(key, jnp.arange(2), size))(keys).T
    counts = np.bincount(first * size + second, minlength=size**2)[~np.eye(size, dtype=bool).ravel()]
    assert stats.chisquare(counts).pvalue > 1e-3


def test_derived_keys_are_distinct_and_balanced():
    def words(seed, round_index, client):
        return jax.random.key_data(derive(jax.random.key(seed), Purpose.CLIENTS, round_index, client))

    derived = np.asarray(jax.vmap(words)(*np.indices((20, 100, 100)).reshape(3, -1)))
    assert len(np.unique(derived.view(np.uint64))) == len(derived)
    assert np.abs(np.unpackbits(derived.view(np.uint8), axis=1).mean(axis=0) - 0.5).max() < 0.005


def test_uniform_cohorts_have_no_repeats_and_favour_nobody():
    data = constant_clients(*[(1, 1)] * 30)
    state, cohort = algorithms.fedavg(quadratic()).init(KEY, data), fj.make_cohort(data, range(6), key=KEY)
    drawn = jax.vmap(lambda t: cohort.redraw(samplers.uniform(), state.replace(round=t)).clients)(jnp.arange(3000))
    assert (np.diff(np.sort(drawn), axis=1) > 0).all()
    assert stats.chisquare(np.bincount(drawn.ravel())).pvalue > 1e-3


def test_a_clients_key_depends_on_who_it_is_and_not_on_where_it_stands():
    data = constant_clients(*[(1, 1)] * 3)

    def keys(clients, round_index=0):
        return jax.random.key_data(
            fj.make_cohort(data, clients, key=KEY).participation(jnp.int32(round_index)).keys
        ).tolist()

    first, again, other = keys([2, 2, 0])
    assert keys([0, 2]) == [other, first]
    assert len({*map(tuple, [first, again, other, *keys([2], round_index=1)])}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": [0, 3]}, "from 0 to 2"),
        ({"clients": [-1]}, "from 0 to 2"),
        ({"clients": [0.5]}, "whole numbers"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"quorum": 3}, "can never be met"),
        ({"faults": fj.Faults(dropouts=1.5)}, "dropouts must be"),
        ({"devices": 99}, "JAX has 4"),
    ],
)
def test_bad_cohorts_are_refused(options, message):
    with pytest.raises(fj.UsageError, match=message):
        fj.make_cohort(constant_clients(*[(1, 1)] * 3), **{"clients": [0, 1], "key": KEY, **options})
