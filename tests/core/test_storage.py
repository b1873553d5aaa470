"""Sharded and streamed data against data on every device, and what a round costs in collectives and memory."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, compilations, constant_clients, labelled_clients, least_squares, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, models
from fedjax_lib.core.placement import prefetch as windows

SIZES = (9, 0, 4, 1, 14, 6, 0, 3, 7, 2, 5)
DATA = datasets.from_clients(labelled_clients(SIZES), test=labelled_clients(SIZES[::-1], seed=1))
TASK = fj.classification(models.Linear(3))
OPTIONS = {"rounds": 12, "cohort_size": 4, "batch_size": 4, "key": KEY}
STORES = {"sharded": fj.shard, "host": fj.on_host}
pytestmark = pytest.mark.xdist_group("storage")


@pytest.fixture(scope="module")
def replicated():
    algorithm = algorithms.ditto(TASK, aggregator=aggregators.median())
    return algorithm, *fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, eval_every=6, devices=1, **OPTIONS)


@pytest.mark.parametrize(("store", "window_bytes"), [("sharded", None), ("host", 1), ("host", 600)])
def test_every_store_gives_the_same_run(replicated, store, window_bytes, monkeypatch):
    """Small windows make consecutive ones share clients, whose prefetched memory is then out of date."""
    monkeypatch.setattr(windows, "_WINDOW_BYTES", window_bytes)
    (algorithm, expected, expected_history), data = replicated, STORES[store](DATA)
    start = algorithm.init(KEY, data)
    state, history = fj.simulate(algorithm, start, data, eval_every=6, **OPTIONS)
    assert_close(state.params, expected.params)
    assert_close(*jax.tree.map(np.nan_to_num, (history, expected_history)))
    for client in (0, 4, 10):
        assert_close(
            algorithm.client_model(state, client, data, KEY), algorithm.client_model(expected, client, DATA, KEY)
        )
    with compilations() as compiled:
        again, _ = fj.simulate(algorithm, start, data, eval_every=6, **OPTIONS)
        fj.simulate(algorithm, again, data, eval_every=6, **OPTIONS)
    assert compiled == []
    chex.assert_trees_all_equal(again.params, state.params)  # So `start` was left as it was.


@pytest.mark.parametrize("store", ["replicated", *STORES])
def test_a_sample_of_clients_and_rows_without_an_owner_are_scored_from_every_store(replicated, store):
    stored, fedavg = STORES.get(store, lambda data: data), algorithms.fedavg(TASK)
    state = fedavg.init(KEY, DATA, params=replicated[1].params)
    everyone = fj.evaluate(fedavg, state, DATA, key=KEY)
    sample = fj.evaluate(fedavg, state, stored(DATA), key=KEY, clients=5)
    assert len(set(sample["client_ids"].tolist())) == 5
    assert_close(np.nan_to_num(sample["client_loss"]), np.nan_to_num(everyone["client_loss"])[sample["client_ids"]])
    pooled = datasets.from_clients(labelled_clients(SIZES), test=DATA.test.examples)
    assert_close(fj.evaluate(fedavg, state, stored(pooled), key=KEY)["global_loss"], everyone["global_loss"])


def test_each_device_holds_only_its_share():
    data, scaffold = fj.shard(constant_clients(*[(5, 1)] * 8)), algorithms.scaffold(quadratic())
    state, _ = fj.simulate(scaffold, scaffold.init(KEY, data), data, **OPTIONS)
    assert [shard.data.shape for shard in data.train.examples["y"].addressable_shards] == [(10,)] * 4
    assert [shard.data.shape for shard in state.clients["control"].addressable_shards] == [(2,)] * 4


def test_a_memory_map_streams_and_only_visited_clients_are_stored(tmp_path):
    np.save(tmp_path / "y.npy", np.arange(100_000, dtype=np.float32))
    data = fj.on_host(datasets.from_flat({"y": np.load(tmp_path / "y.npy", mmap_mode="r")}, np.ones(100_000, int)))
    following = fj.Sampler("following", lambda sampling: jnp.array([7, sampling.state.params + 2]).astype(int))
    local = algorithms.ditto(quadratic(), 1.0, lam=0.0)
    state, _ = fj.simulate(local, local.init(KEY, data), data, rounds=3, cohort_size=2, sampler=following, key=KEY)
    assert (list(state.clients.visited()), state.params) == ([2, 6, 7, 8], 7.5)


def test_streaming_is_refused_where_it_cannot_work():
    data = fj.on_host(constant_clients(*[(1, 1)] * 4))

    def run(rate, data=data, start_from=data):
        scaffold = algorithms.scaffold(quadratic(), rate)
        return fj.simulate(scaffold, scaffold.init(KEY, start_from), data, **OPTIONS)[0].params

    for transformed in (lambda: jax.grad(run)(0.1), lambda: jax.vmap(run)(jnp.ones(2)), lambda: jax.jit(run)(0.1)):
        with pytest.raises(fj.UsageError, match="cannot be streamed under"):
            transformed()
    with pytest.raises(fj.UsageError, match="keeps its clients on the devices"):
        run(0.1, start_from=constant_clients(*[(1, 1)] * 4))
    with pytest.raises(fj.UsageError, match="keeps its clients on the host"):
        run(0.1, data=constant_clients(*[(1, 1)] * 4))


@pytest.mark.parametrize(("name", "models_sent"), [("fedavg", 1), ("scaffold", 2)])
def test_a_round_reduces_what_is_uploaded_once_and_local_training_holds_no_collective(name, models_sent):
    data = fj.shard(datasets.from_clients([{"x": np.ones((6, 1000)), "y": np.ones(6)}] * 12))
    algorithm, cohort = (
        getattr(algorithms, name)(least_squares(1000)),
        fj.make_cohort(data, range(12), batch_size=2, key=KEY),  # With everyone, no examples need to move.
    )
    program = jax.jit(algorithm.round).lower(algorithm.init(KEY, data), cohort).compile().as_text()
    loops, entry = program.split("\nENTRY ")
    collective = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    assert " while(" in entry
    assert not re.findall(collective, loops)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(collective, entry)))
    numbers = sum(math.prod(int(length) for length in shape.split(",") if length) for shape in shapes)
    assert numbers == 1000 * models_sent + 2 + 2 * 12  # And the loss, the examples, and two numbers a member.


@pytest.mark.parametrize("devices", [1, 4])
def test_no_round_does_work_on_the_whole_population(devices):
    """Only in-place writes may have a result of the population's size."""
    data, scaffold = datasets.from_flat({"y": np.ones(7919)}, np.ones(7919, int)), algorithms.scaffold(quadratic())
    cohort = fj.make_cohort(data, range(8), key=KEY, devices=devices)

    def one_round(state, cohort):
        return scaffold.round(state, cohort.redraw(fj.samplers.uniform(), state))

    program = jax.jit(one_round, donate_argnums=0).lower(scaffold.init(KEY, data), cohort).compile().as_text()
    operations = set(re.findall(r"= \w+\[79(?:19|20)\]\S* ([\w-]+)\(", program))
    assert "scatter" in operations
    assert operations <= {"parameter", "get-tuple-element", "scatter", "fusion", "bitcast"}


def test_what_cannot_fit_is_refused_with_its_size_and_the_fix(monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_DEVICE_GB", "0.01")
    wide = fj.Task(lambda key, batch: jnp.zeros(10_000), lambda w, batch, key: batch["y"] * jnp.sum(w**2))
    data = constant_clients(*[(1, 1)] * 500)
    with pytest.raises(fj.UsageError, match=r"(?s)0\.02 GB for the state of 500 clients.*on_host"):
        algorithms.scaffold(wide).init(KEY, data)
    with pytest.raises(fj.UsageError, match=r"(?s)0\.012 GB for the data.*on_host"):
        fj.make_cohort(constant_clients((3_000_000, 1)), [0], key=KEY)
    median = algorithms.fedavg(wide, aggregator=aggregators.median())
    with pytest.raises(fj.UsageError, match=r"(?s)working memory.*lower the cohort's size"):
        fj.simulate(median, median.init(KEY, data), data, rounds=1, key=KEY, devices=1)
