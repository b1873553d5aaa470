import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, Awkward, assert_close, labelled_clients, least_squares, play, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, compression, datasets
from fedjax_lib.compression.codecs import round_to_levels
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.errors import UsageError

FEATURES = 20
TASK, DATA = least_squares(FEATURES), datasets.from_clients(regression_clients(features=FEATURES))


def send(stage, vector, residual=None, key=KEY):
    """The upload in which `stage` sends one vector."""
    memory = None if residual is None else {"delta": residual}
    upload = fj.Upload({Role.DELTA: jnp.asarray(vector, jnp.float32)}, jnp.ones(()), 1, memory=memory)
    return stage.pack(upload, fj.Client(0, key, 0, {}))


def test_quantisation_has_no_bias_and_the_variance_of_its_formula():
    vector, levels = np.random.default_rng(0).normal(size=11).astype(np.float32), 3
    draws = jax.jit(jax.vmap(lambda key: round_to_levels(vector, key, levels, 8)))(jax.random.split(KEY, 20_000))
    spacing = np.repeat([np.linalg.norm(vector[:8]), np.linalg.norm(vector[8:])], [8, 3]) / levels
    fractions = np.abs(vector) / spacing % 1
    np.testing.assert_allclose(np.mean(draws, 0), vector, atol=0.015)
    np.testing.assert_allclose(np.cov(draws.T), np.diag(spacing**2 * fractions * (1 - fractions)), atol=0.006)
    np.testing.assert_allclose(draws / spacing, np.round(draws / spacing), atol=1e-5)


def test_quantisation_keeps_what_is_on_a_level_and_has_a_gradient_at_zero():
    stage, vector = compression.quantise(levels=5, bucket=2), jnp.array([3.0, -4, 0, 0])
    sent, gradient = jax.jit(lambda v: jax.jvp(lambda v: send(stage, v).payload["delta"], (v,), (v + 1,)))(vector)
    np.testing.assert_array_equal(sent, vector)
    np.testing.assert_array_equal(gradient, vector + 1)


def test_top_k_sends_exactly_k_on_ties():
    upload = send(compression.top_k(0.4), [1, -3, 2, 2, 0], residual=jnp.zeros(5))
    np.testing.assert_array_equal(upload.payload["delta"], [0, -3, 2, 0, 0])
    np.testing.assert_array_equal(upload.memory["delta"], [1, 0, 0, 2, 0])


def test_half_precision_rounds_in_compiled_code_and_saturates():
    vector = np.array([1 / 3, 1e-6, -1e6], np.float32)
    sent = jax.jit(lambda v: send(compression.half(), v).payload["delta"])(vector)
    np.testing.assert_array_equal(sent, [np.float16(1 / 3), np.float16(1e-6), -65504])


@pytest.mark.parametrize("name", compression.STAGES)
def test_no_code_hides_an_infinite_entry(name):
    stage = compression.STAGES[name](error_feedback=False)
    sent = jax.jit(jax.vmap(lambda v: send(stage, v).payload["delta"]))(jnp.array([[9, np.inf], [9, np.nan]]))
    assert not np.isfinite(sent).all(axis=1).any()


@pytest.mark.parametrize(
    ("stage", "length", "bits"),
    [
        (compression.quantise(127), 1000, 2 * 32 + 1000 * 8),
        (compression.quantise(16, bucket=100), 1000, 10 * 32 + 1000 * 6),
        (compression.top_k(0.07, error_feedback=False), 100, 7 * (32 + 7)),
        (compression.top_k(1e-9, error_feedback=False), 256, 32 + 8),
        (compression.half("bfloat16"), 1000, 16_000),
    ],
)
def test_sizes(stage, length, bits):
    assert jax.jit(lambda v: send(stage, v).wire_bytes)(jnp.ones(length)) == -(-bits // 8)


@pytest.mark.parametrize("stage", [compression.top_k(0.05), compression.quantise(1, error_feedback=True)])
def test_error_feedback_loses_nothing_and_stays_bounded(stage):
    deltas = jax.random.normal(KEY, (300, 100))

    def one_round(residual, inputs):
        upload = send(stage, inputs[0], residual, inputs[1])
        return upload.memory["delta"], upload.payload["delta"]

    residual, sent = jax.lax.scan(one_round, jnp.zeros(100), (deltas, jax.random.split(KEY, 300)))
    np.testing.assert_allclose(sent.sum(0) + residual, deltas.sum(0), atol=1e-3)
    assert np.linalg.norm(residual) < np.linalg.norm(deltas.sum(0)) / 3


def test_top_k_of_everything_is_fedavg():
    plain, whole = (algorithms.fedavg(TASK, 0.02, uplink=uplink) for uplink in ([], [compression.top_k(1.0)]))
    assert_close(*(play(each, DATA, [[0, 1], [1, 3]]).params for each in (plain, whole)))


def test_scaffolds_control_is_compressed_and_the_residuals_hold_what_the_server_lacks_in_every_storage():
    algorithm, results = algorithms.scaffold(TASK, 0.02, uplink=[compression.top_k(0.1)]), []
    for data in (DATA, fj.on_host(DATA), fj.shard(DATA)):
        devices = None if data.storage == "sharded" else 1
        state, history = fj.simulate(
            algorithm, algorithm.init(KEY, data), data, rounds=6, cohort_size=2, key=KEY, devices=devices
        )
        clients = state.clients.read(np.arange(4)) if data.storage == "host" else state.clients
        unsent = clients["uplink"]["top_k"]["auxiliary"]
        assert np.abs(unsent).max() > 0.1
        assert_close(state.server["control"], np.mean(clients["control"] - unsent, axis=0))
        assert list(history["bytes_up"]) == [2 * 2 * 10] * 6  # Two clients, two vectors, 2 * (32 + 5) bits.
        results.append((state.params, clients))
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_batch_statistics_and_fednovas_step_count_travel_exactly():
    data, task = datasets.from_clients(labelled_clients([7, 9])), fj.classification(Awkward())
    plain, coarse = (
        play(algorithms.fednova(task, uplink=uplink), data, [[0, 1]]) for uplink in ([], [compression.quantise(1)])
    )
    assert_close(coarse.model_state, plain.model_state)
    weights = sum(leaf.size for leaf in jax.tree.leaves(plain.params))
    saved = 4 * weights - (4 + -(-2 * weights // 8))
    assert int(plain.metrics["bytes_up"]) - int(coarse.metrics["bytes_up"]) == 2 * saved


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: compression.quantise(levels=0), "levels must be"),
        (lambda: compression.top_k(fraction=5), "fraction must be"),
        (lambda: compression.half("float8"), "Unknown dtype"),
        (lambda: algorithms.fedproto(fj.classification(Awkward()), uplink=[compression.half()]), "uploads none"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(UsageError, match=message):
        build()
