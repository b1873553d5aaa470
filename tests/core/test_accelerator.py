"""The accelerator's code path, run on the CPU: how it is chosen, and that it gives the CPU path's results."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from problems import KEY, Awkward, assert_close, compilations, labelled_clients, learned, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.kernels import accelerate_backward
from fedjax_lib.core.placement import chunk_width as width
from fedjax_lib.core.placement.devices import Execution

UNEQUAL, EQUAL = (23, 0, 4, 1, 9, 6, 2), (5, 6, 6, 6, 6)


class Pictures(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.max_pool(nn.relu(nn.Conv(3, (2, 2))(x)), (2, 2), (2, 2))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1)))


def federation(sizes, **kind):
    return datasets.from_clients(labelled_clients(sizes, **kind), test=labelled_clients(sizes[::-1], 1, **kind))


def on_both_paths(function, monkeypatch):
    for path in ("accelerator", "cpu"):
        monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", path)
        yield jax.tree.map(np.nan_to_num, function())


@pytest.mark.parametrize(
    ("sizes", "method", "options"),
    [
        (EQUAL, algorithms.fedavg, {"devices": 1, "epochs": 2}),
        (UNEQUAL, algorithms.scaffold, {"devices": 2, "chunk_width": 2, "faults": fj.Faults(0.2, 0.5)}),
        (
            UNEQUAL,
            lambda task: algorithms.ditto(task, aggregator=aggregators.median()),
            {"chunk_width": 1, "devices": 2},
        ),
    ],
    ids=["one loop", "blocks of steps", "every chunk"],
)
def test_a_run_is_that_of_the_cpu(sizes, method, options, monkeypatch):
    data, algorithm = federation(sizes, groups=2), method(fj.classification(Awkward()))
    options = {
        "rounds": 2,
        "cohort_size": 5,
        "batch_size": 2,
        "eval_every": 2,
        "eval_extras": ["worst_group"],
        **options,
    }

    def run():
        state, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, key=KEY, **options)
        return learned(state), history

    assert_close(*on_both_paths(run, monkeypatch), 2e-5)


def test_each_clients_score_is_that_of_the_cpu(monkeypatch):
    data, algorithm = federation((300, 0, 4, 1, 129, 6)), algorithms.fedavg(fj.classification(Awkward()))
    test = fj.Split.of(data.test.examples, [0, 200, 1, 0, 129, 100])  # Ten rows belong to no client.
    data = fj.shard(data.replace(test=test))
    state = algorithm.init(KEY, data)
    assert_close(*on_both_paths(lambda: fj.evaluate(algorithm, state, data, key=KEY), monkeypatch))


@pytest.mark.slow
def test_gradients_through_training_are_those_of_the_cpu(monkeypatch):
    data, task = federation(UNEQUAL, shape=(4, 4, 1)), fj.classification(Pictures())

    def final_loss(rate):
        algorithm, options = algorithms.fedavg(task, rate), {"key": KEY, "devices": 1}
        state, _ = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=2, batch_size=2, **options)
        return fj.evaluate(algorithm, state, data, **options)["global_loss"]

    assert_close(
        *on_both_paths(lambda: jax.jit(jax.value_and_grad(lambda rate: final_loss(rate)))(0.1), monkeypatch), 1e-4
    )


def test_one_trace_lowers_to_the_path_of_each_platform():
    data, algorithm = federation(EQUAL, shape=(4, 4, 1)), algorithms.fedavg(fj.classification(Pictures()))

    def play(state, data):
        return fj.simulate(algorithm, state, data, rounds=3, batch_size=2, devices=1, key=KEY)

    traced = jax.jit(play).trace(jax.eval_shape(algorithm.init, KEY, data), data)
    programs = {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu")}
    assert [name for name, text in programs.items() if "stablehlo.convolution" in text] == ["cuda", "tpu"]
    assert not any("select_and_scatter" in text for text in programs.values())


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "gpu")
    with pytest.raises(fj.UsageError, match=r"(?s)FEDJAX_LIB_CODE_PATH 'gpu'.*accelerator, cpu"):
        algorithms.fedavg(quadratic()).init(KEY, federation(EQUAL))


@pytest.mark.parametrize(
    "read",
    [
        lambda table: table[jnp.array([[1, 4], [1, -1]])],
        lambda table: table[:, jnp.array([2, 0, 2])],
        lambda table: table[jnp.array([0, 3, 3]), jnp.array([1, 2, 2])],
        lambda table: table.at[jnp.array([9, 4, -7])].get(mode="clip"),
        lambda table: table.at[jnp.array([9, 4, -7])].get(mode="fill", fill_value=0),
        lambda table: optax.softmax_cross_entropy_with_integer_labels(table, jnp.array([0, 2, 1, 1, 0])),
        lambda table: jnp.take_along_axis(table, jnp.array([[0, 4, 4], [0, 1, 4]]), axis=0),
    ],
)
def test_the_gradient_of_an_indexing_has_no_scatter(read, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    table, gradient = jnp.arange(15.0).reshape(5, 3) / 7, jax.grad(lambda table: jnp.sin(read(table)).sum())
    assert "scatter" in str(jax.make_jaxpr(gradient)(table))
    assert "scatter" not in str(jax.make_jaxpr(accelerate_backward(gradient))(table))
    assert_close(jax.jit(accelerate_backward(gradient))(table), jax.jit(gradient)(table))


@pytest.mark.parametrize(("deterministic", "expected"), [(True, fj.DETERMINISTIC), (False, None)])
def test_a_gpu_gets_the_options_that_make_it_repeat(deterministic, expected, monkeypatch):
    data, algorithm, given = federation(EQUAL), algorithms.fedavg(quadratic()), []
    state, jit = algorithm.init(KEY, data), jax.jit

    def noting(function, **options):
        given.extend([options["compiler_options"]] if "compiler_options" in options else [])
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", noting)
    monkeypatch.setattr("fedjax_lib.core.base.compiling.device_of", lambda *_: type("Card", (), {"platform": "gpu"}))
    fj.simulate(algorithm, state, data, rounds=1, key=KEY, devices=1, deterministic=deterministic)
    assert given == [expected]


def test_a_program_with_options_is_compiled_once_for_its_analysis_and_its_call():
    program, compiled = Program(lambda x: x * 3, once=True), []

    def listen(event, duration, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    x = jnp.ones(3)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        program.memory(x), program(x)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiled) == 1


def test_another_number_of_rounds_does_not_compile_again():
    data, algorithm = federation(EQUAL), algorithms.fedavg(quadratic())
    start = algorithm.init(KEY, data)
    middle, _ = fj.simulate(algorithm, start, data, rounds=3, key=KEY, devices=1)
    with compilations() as compiled:
        pieces, _ = fj.simulate(algorithm, middle, data, rounds=999, key=KEY, devices=1)
        whole, history = fj.simulate(algorithm, start, data, rounds=1002, key=KEY, devices=1)
    assert compiled == []
    assert history["round"].tolist() == list(range(1, 1003))
    chex.assert_trees_all_equal(whole, pieces)


def layers(scanned):
    def loss(weights, batch, key):
        def layer(x, matrix):
            return jnp.tanh(jnp.sin(x @ matrix) @ matrix.T), None

        x, _ = jax.lax.scan(layer, batch["x"], weights) if scanned else (batch["x"], None)
        for matrix in () if scanned else weights:
            x, _ = layer(x, matrix)
        return x.mean(axis=(1, 2))

    return fj.Task(lambda key, batch: jnp.zeros((8, 4, 32)), loss)


def test_a_scanned_model_gets_chunks_as_narrow_as_it_needs(monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    monkeypatch.setenv("FEDJAX_LIB_DEVICE_GB", "0.05")
    data, task = federation((16,) * 64, shape=(64, 4)), layers(scanned=True)
    estimates = [width.client_footprint(each, data, 16) for each in (task, layers(scanned=False))]
    assert estimates[0] == pytest.approx(estimates[1], rel=0.1)

    algorithm, chosen = algorithms.fedavg(task), width.choose_width(task, data, 16, Execution(), 64)
    cohort = fj.make_cohort(data, range(64), key=KEY)
    program = jax.jit(algorithm.round).lower(algorithm.init(KEY, data), cohort).compile()
    assert 1 < chosen < 64
    assert 0.05e9 / 8 < program.memory_analysis().temp_size_in_bytes < 0.05e9
