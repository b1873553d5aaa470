"""`jax.grad` through `simulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, least_squares, quadratic, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.core.base.loops import repeat

CLIENTS = regression_clients((7, 0, 3, 9, 1))
KNOBS = {
    "rate": 0.1, "personal_rate": 0.07, "server_rate": 0.8, "mu": 0.5, "lam": 0.7, "weight": 2.0, "start": 0.2,
    "inputs": 1.1, "labels": 0.3, "example_weight": 1.5, "clip_norm": 2.0,
}  # fmt: skip


def loss_after_training(knobs, **execution):
    """Ditto with a proximal term, on unequal clients of which one is empty. Every knob moves the result."""
    clients = [{**client, "example_weight": jnp.ones(len(client["y"]))} for client in CLIENTS]
    first = clients[0]
    clients[0] = {
        "x": first["x"].astype(float) * knobs["inputs"],
        "y": first["y"].astype(float) + knobs["labels"],
        "example_weight": first["example_weight"].at[2].set(knobs["example_weight"]),
    }
    data = datasets.from_clients(
        clients, test=[{**each, "example_weight": np.ones(len(each["y"]))} for each in CLIENTS]
    )
    algorithm = algorithms.ditto(
        least_squares(), knobs["rate"], lam=knobs["lam"], personal_learning_rate=knobs["personal_rate"],
        server_learning_rate=knobs["server_rate"], terms=[fj.proximal(knobs["mu"])], clip_norm=knobs["clip_norm"],
        weighting=jnp.ones(5).at[3].set(knobs["weight"]),
    )  # fmt: skip
    state = algorithm.init(KEY, data, params=jnp.full(3, knobs["start"]))
    state, _ = fj.simulate(algorithm, state, data, key=KEY, rounds=3, cohort_size=4, batch_size=4, **execution)
    scores = fj.evaluate(algorithm, state, data, key=KEY)
    return scores["global_loss"] + scores["personal_loss_mean"] + scores["personal_loss_std"]


@pytest.mark.parametrize("execution", [{"devices": 1, "chunk_width": 4}, {"devices": 4, "max_rounds": 5}])
def test_gradients_match_finite_differences(execution):
    def loss(knobs):
        return loss_after_training(knobs, **execution)

    with jax.enable_x64():
        compiled = jax.jit(loss)
        expected = {
            name: (compiled(KNOBS | {name: value + 1e-6}) - compiled(KNOBS | {name: value - 1e-6})) / 2e-6
            for name, value in KNOBS.items()
        }
        assert min(map(abs, expected.values())) > 1e-4
        assert_close(jax.jit(jax.grad(loss))(KNOBS), expected, 1e-6)


def test_no_gradient_is_nan_where_every_norm_is_zero():
    """The clients start at their optimum, so gradients, deltas, drift and the spread of the scores are all zero."""
    clients = [{"y": np.ones(size, np.float32)} for size in (3, 0, 1)]
    data = datasets.from_clients(clients, test=clients)

    def loss(start, rate):
        algorithm = fj.measuring_drift(algorithms.fedprox(quadratic(), rate, clip_norm=1.0))
        state = algorithm.init(KEY, data, params=start)
        state, history = fj.simulate(
            algorithm, state, data, key=KEY, rounds=2, batch_size=2, eval_every=2, devices=1, chunk_width=3
        )
        return state.params + history["client_drift"].sum() + history["personal_loss_std"][-1]

    slope, in_rate = jax.jit(jax.grad(loss, (0, 1)))(1.0, 0.1)
    assert 0 < slope < 1
    assert in_rate == 0


def test_a_loop_whose_length_differs_within_a_vmap_has_a_gradient():
    def total(w):
        return jax.vmap(lambda times: repeat(times, 4, lambda index, x: x * w, w))(jnp.array([0, 1, 3])).sum()

    assert_close(jax.grad(total)(2.0), 1 + 2 * 2 + 4 * 2**3)


@pytest.mark.slow
def test_the_gradient_of_a_mean_over_seeds_is_the_mean_of_their_gradients():
    data = datasets.from_clients(CLIENTS)

    def loss(rate, seed):
        algorithm, key = algorithms.fedavg(least_squares(), rate), jax.random.key(seed)
        options = {"rounds": 2, "cohort_size": 2, "batch_size": 2, "devices": 1, "chunk_width": 1}
        return jnp.sum(fj.simulate(algorithm, algorithm.init(key, data), data, key=key, **options)[0].params ** 2)

    alone = jax.jit(jax.grad(loss))
    together = jax.jit(jax.grad(lambda rate: jax.vmap(loss, (None, 0))(rate, jnp.arange(3)).mean()))(0.1)
    assert_close(together, np.mean([alone(0.1, seed) for seed in range(3)]))


def test_a_held_value_is_constant_to_its_loss_but_not_to_a_hypergradient():
    slope = jax.grad(lambda w: w * fj.trees.held(w**2))
    assert (slope(3.0), jax.grad(slope)(3.0)) == (9, 6)


def test_the_derivative_never_copies_the_data():
    data = constant_clients(*[(100_000, 1)] * 10)

    def trained(rate, data):
        algorithm = algorithms.fedavg(quadratic(), rate)
        options = {"rounds": 3, "cohort_size": 3, "batch_size": 2, "steps": 2, "devices": 1, "chunk_width": 1}
        return fj.simulate(algorithm, algorithm.init(KEY, data), data, key=KEY, **options)[0].params

    assert jax.jit(jax.grad(trained)).lower(0.1, data).compile().memory_analysis().temp_size_in_bytes < 400_000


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
