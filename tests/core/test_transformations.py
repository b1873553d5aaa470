"""The engine inside the user's own `grad`, `vmap`, `jit`, `shard_map` and `pmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from problems import KEY, assert_close, distance, least_squares, quadratic, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models

CLIENTS = regression_clients((7, 0, 3, 9, 1))
DATA = datasets.from_clients(CLIENTS, test=CLIENTS)
OPTIONS = {"rounds": 3, "cohort_size": 4, "batch_size": 4}


def mesh():
    return jax.make_mesh((4,), ("mine",), axis_types=(AxisType.Auto,))


@pytest.mark.parametrize(("devices", "chunk_width"), [(1, 4), (3, 1)])
def test_gradients_match_finite_differences(devices, chunk_width):
    def loss(knobs):
        rate, mu, start, weight, label_shift = knobs
        data = datasets.from_clients([{**CLIENTS[0], "y": CLIENTS[0]["y"] + label_shift}, *CLIENTS[1:]], test=CLIENTS)
        algorithm = algorithms.fedprox(
            least_squares(), rate, mu=mu, clip_norm=2.0, weighting=jnp.ones(5).at[3].set(weight)
        )
        state = algorithm.init(KEY, data, params=jnp.full(3, start))
        state, _ = fj.simulate(algorithm, state, data, key=KEY, devices=devices, chunk_width=chunk_width, **OPTIONS)
        return fj.evaluate(algorithm, state, data, key=KEY)["global_loss"]

    with jax.enable_x64():
        knobs, compiled = jnp.array([0.1, 0.5, 0.2, 2.0, 0.3]), jax.jit(loss)
        expected = np.array([(compiled(knobs + h) - compiled(knobs - h)) / 2e-6 for h in 1e-6 * np.eye(5)])
        assert np.abs(expected).min() > 1e-4
        assert_close(jax.grad(loss)(knobs), expected, 1e-6)


@pytest.mark.slow
def test_both_modes_differentiate_through_the_fast_convolutions():
    rng = np.random.default_rng(0)
    data = datasets.from_clients([{"x": rng.normal(size=(n, 6, 6, 2)), "y": rng.integers(2, size=n)} for n in (5, 3)])

    def loss(convolution, rate):
        algorithm = algorithms.fedavg(
            fj.classification(models.CNN(2, (3,), 3, (), "batch"), convolution=convolution), rate
        )
        state, options = algorithm.init(KEY, data), {"rounds": 2, "batch_size": 4, "key": KEY, "devices": 1}
        return fj.simulate(algorithm, state, data, **options)[1]["train_loss"][-1]

    forward = jax.jvp(lambda rate: loss("fourier", rate), (0.1,), (1.0,))[1]
    assert abs(forward) > 0.01
    assert_close(jax.grad(lambda rate: loss("patches", rate))(0.1), forward, 1e-3)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_sweep_under_vmap_equals_separate_runs(devices):
    def run(rate, seed):
        algorithm, key = algorithms.scaffold(least_squares(), rate), jax.random.key(seed)
        state, history = fj.simulate(
            algorithm, algorithm.init(key, DATA), DATA, key=key, devices=devices, eval_every=3, **OPTIONS
        )
        return state.params, history["global_loss"][-1], history["bytes_up"]

    rates, seeds = jnp.array([0.05, 0.2, 1e30]), jnp.arange(3)
    swept, alone = jax.vmap(run)(rates, seeds), jax.jit(run)
    for member in range(3):
        assert_close(fj.trees.take(swept, member), alone(rates[member], seeds[member]))


@pytest.mark.parametrize("wrapper", ["shard_map", "pmap"])
def test_the_users_own_devices_do_not_mix_clients_gradients(wrapper):
    algorithm, targets = algorithms.fedavg(quadratic(), 0.1, momentum=0.0), jnp.arange(1.0, 5.0)
    state = algorithm.init(KEY, datasets.from_clients([{"y": np.ones(1)}] * 4))

    def train(state, target):
        batches = {"y": jnp.broadcast_to(target, (3, 2))}
        local = algorithm.local_init(state, 0, KEY)
        return jax.lax.scan(lambda local, batch: (algorithm.step(local, batch), None), local, batches)[0].params[None]

    if wrapper == "pmap":
        trained = jax.pmap(train, in_axes=(None, 0))(state, targets)
    else:
        trained = jax.shard_map(train, mesh=mesh(), in_specs=(jax.P(), jax.P("mine")), out_specs=jax.P("mine"))(
            state, targets
        )
    assert_close(trained.ravel(), 0.271 * targets)


@pytest.mark.parametrize(("wrapper", "chunk_width"), [("shard_map", 1), ("shard_map", 2), ("pmap", 2)])
def test_the_users_own_devices_can_each_run_a_federation(wrapper, chunk_width):
    algorithm = algorithms.scaffold(least_squares())
    state, seeds = algorithm.init(KEY, DATA), jnp.arange(4)

    def run(seed):
        key = jax.random.key(seed.ravel()[0])
        return fj.simulate(algorithm, state, DATA, key=key, chunk_width=chunk_width, eval_every=1, **OPTIONS)[0].params[
            None
        ]

    mapped = (
        jax.pmap(run)
        if wrapper == "pmap"
        else jax.jit(jax.shard_map(run, mesh=mesh(), in_specs=jax.P("mine"), out_specs=jax.P("mine")))
    )
    results = np.asarray(mapped(seeds)).reshape(4, 3)
    assert_close(results[2], run(seeds[2])[0])
    assert distance(results[0], results[2]) > 1e-3


def test_a_cohort_can_be_made_inside_the_users_own_loop():
    algorithm = algorithms.fedavg(least_squares())

    def one_round(state, clients):
        return algorithm.round(state, fj.make_cohort(DATA, clients, batch_size=4, key=KEY)), None

    state = start = algorithm.init(KEY, DATA)
    cohorts = jnp.array([[0, 2], [3, 4]])
    for clients in cohorts:
        state, _ = one_round(state, clients)
    assert_close(jax.jit(lambda: jax.lax.scan(one_round, start, cohorts)[0])(), state)
