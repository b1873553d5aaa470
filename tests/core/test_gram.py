"""The Gram form against training with each client's own matrices."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from problems import KEY, assert_close, labelled_clients, learned

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, compression, datasets
from fedjax_lib.core.kernels import gram

FEATURES, HIDDEN, COHORT = 70, 60, 3
CLIENTS = labelled_clients((6, 5, 0, 2, 6), shape=(FEATURES,))
DATA = datasets.from_clients(CLIENTS)


class Wide(nn.Module):
    """The second layer's input needs a gradient, and `again` uses that layer twice."""

    again: bool = False

    @nn.compact
    def __call__(self, x):
        x, layer = nn.tanh(nn.Dense(HIDDEN)(x)), nn.Dense(HIDDEN, name="inner")
        return nn.Dense(3)(nn.tanh(layer(nn.tanh(layer(x)) if self.again else x)))


def transposed_weights():
    """A user's own functions, which keep a layer as (outputs, inputs) and apply it to sequences."""

    def init(key, batch):
        return {"layer": jax.random.normal(key, (HIDDEN, FEATURES)) / 8}

    def loss(model, batch, key):
        pair = jnp.stack([batch["x"], batch["x"] / 2], axis=1)
        return (jnp.tanh(jnp.tanh(pair @ model["layer"].T) @ model["layer"]).mean(axis=(1, 2)) - batch["y"]) ** 2

    return fj.Task(init, loss)


TASK = fj.classification(Wide())


@pytest.fixture(autouse=True)
def _small_matrices_count(monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    monkeypatch.setattr(fj.trees, "SMALL_LEAF", 1000)
    monkeypatch.setattr(gram, "_SAVING", 1)


def train(algorithm, data=DATA, **options):
    options = {"rounds": 2, "cohort_size": COHORT, "batch_size": 2, "devices": 1, "key": KEY} | options
    return fj.simulate(algorithm, algorithm.init(KEY, data), data, **options)


def plainly(function, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fj.trees, "SMALL_LEAF", 10**9)
        return function()


def stacked_matrices(algorithm):
    """Whether a round's loop of steps carries a first layer for each client, and whether any part of it makes one."""
    cohort = fj.make_cohort(DATA, [0, 1, 4], batch_size=2, key=KEY, chunk_width=COHORT)
    program = jax.jit(algorithm.round).lower(jax.eval_shape(algorithm.init, KEY, DATA), cohort).compile().as_text()
    stack = f"[{COHORT},{FEATURES},{HIDDEN}]"
    carried = any(stack in line.partition(" while(")[0] for line in program.splitlines() if " while(" in line)
    return carried, stack in program


METHODS = {
    "fedavg": lambda: algorithms.fedavg(TASK),
    "nesterov": lambda: algorithms.fedavg(TASK, momentum=0.9, nesterov=True, weight_decay=0.1, learning_rate_decay=0.5),
    "fedprox": lambda: algorithms.fedprox(TASK, mu=1.0),
    "scaffold": lambda: algorithms.scaffold(TASK),
    "ditto": lambda: algorithms.ditto(TASK, lam=1.0),
    "private": lambda: algorithms.dp_fedavg(TASK, clip=0.1, noise_multiplier=0.1),
    "median": lambda: algorithms.fedavg(TASK, aggregator=aggregators.median()),
    "adam": lambda: algorithms.fedavg(TASK, 0.01, optimizer="adam"),
    "clipped": lambda: algorithms.fedavg(TASK, clip_norm=0.1),
    "shared layer": lambda: algorithms.fedavg(fj.classification(Wide(again=True))),
    "transposed": lambda: algorithms.fedavg(transposed_weights()),
}
QUICK = {"nesterov", "scaffold", "transposed"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow, pytest.mark.exhaustive] * (name not in QUICK)) for name in METHODS],
)
def test_training_is_the_same(name, monkeypatch):
    def run():
        return train(METHODS[name](), faults=fj.Faults(stragglers=0.5))

    (state, history), (expected, expected_history) = run(), plainly(run, monkeypatch)
    assert_close(learned(state), learned(expected), 1e-4 if name == "adam" else 1e-5)
    assert_close(history, expected_history)


@pytest.mark.parametrize("options", [{"chunk_width": 1}, {"chunk_width": 2, "devices": 2, "cohort_size": 5}])
def test_on_a_cpu_too(options, monkeypatch):
    def run():
        return train(METHODS["nesterov"](), **options)[0].params

    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "cpu")
    assert_close(run(), plainly(run, monkeypatch))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("fedavg", (False, False)), ("fedprox", (False, False)), ("private", (False, True)), ("clipped", (True, True))],
)
def test_a_client_has_a_matrix_only_where_something_needs_it(name, expected):
    algorithm = METHODS[name]()
    if algorithm.sampler is not None:
        algorithm = algorithm.varied(lambda method: method.extend(sampler=None))
    assert stacked_matrices(algorithm) == expected


def test_rounding_that_an_uplink_asks_for_is_done():
    algorithm = algorithms.fedavg(TASK, weighting="uniform", uplink=[compression.half()])
    zero = jax.tree.map(lambda leaf: leaf * 0, algorithm.init(KEY, DATA).params)
    start = algorithm.init(KEY, DATA, {**algorithm.init(KEY, DATA).params, "Dense_0": zero["Dense_0"]})
    state = jax.jit(algorithm.round)(start, fj.make_cohort(DATA, [0], batch_size=2, key=KEY))
    kernel = np.asarray(state.params["Dense_0"]["kernel"])
    assert np.abs(kernel).max() > 0
    np.testing.assert_array_equal(kernel, kernel.astype(np.float16).astype(np.float32))


def test_bfloat16_differs_by_its_rounding(monkeypatch):
    def run():
        return train(algorithms.fedavg(fj.classification(Wide(), compute_dtype="bfloat16")))[0].params

    assert_close(run(), plainly(run, monkeypatch), 2e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_client_that_is_not_finite_leaves_no_trace(value):
    spoiled = [{**CLIENTS[0], "x": np.full_like(CLIENTS[0]["x"], value)}, *CLIENTS[1:]]
    data = datasets.from_clients(CLIENTS)
    data = data.replace(
        train=data.train.replace(
            examples={"x": np.concatenate([c["x"] for c in spoiled]), "y": data.train.examples["y"]}
        )
    )
    algorithm = algorithms.fedavg(TASK)
    play, start = jax.jit(algorithm.round), algorithm.init(KEY, DATA)
    with_it, without = (play(start, fj.make_cohort(data, ids, batch_size=2, key=KEY)) for ids in ([0, 1, 4], [2, 1, 4]))
    assert with_it.metrics["rejected"] == 1
    chex.assert_trees_all_equal(with_it.params, without.params)


@pytest.mark.slow
def test_gradients_through_training_are_the_same_even_at_a_rate_of_zero(monkeypatch):
    def final_loss(rate, momentum):
        algorithm = algorithms.fedavg(TASK, rate, momentum=momentum)
        return fj.evaluate(algorithm, train(algorithm)[0], DATA, key=KEY, split="train", devices=1)["global_loss"]

    def run():
        return jax.jit(jax.vmap(jax.grad(final_loss, (0, 1))))(jnp.array([0.0, 0.1]), jnp.array([0.5, 0.5]))

    gradients = run()
    assert np.all(np.abs(gradients[0]) > 0.1)
    assert_close(gradients, plainly(run, monkeypatch), 1e-4)
