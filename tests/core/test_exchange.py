"""Weights, faults, roles and traffic."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, assert_close, constant_clients, learned, play, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets

RETURNS_TARGET = algorithms.fedavg(quadratic(), 1.0)


def test_weights_are_shares_of_the_sampled_examples():
    assert_close(play(RETURNS_TARGET, constant_clients((100, 4), (300, 8), (50, 99)), [[0, 1]]).params, 7)


@pytest.mark.parametrize(
    ("weighting", "expected"), [("examples", 5.0096), ("uniform", 5.95), (np.arange(100) // 98 * 2.0, 52.5)]
)
def test_weightings(weighting, expected):
    data = constant_clients(*[(1000, 5)] * 99, (10, 100))
    assert_close(play(algorithms.fedavg(quadratic(), 1.0, weighting=weighting), data, [range(100)]).params, expected)


def test_one_step_is_gradient_descent():
    assert_close(play(algorithms.fedavg(quadratic(10.0), 0.5), constant_clients((3, 8), (3, 4)), [[0, 1]]).params, 8)


@pytest.mark.parametrize("chunk_width", [1, 2])
def test_every_client_starts_from_the_servers_model(chunk_width):
    state = play(
        algorithms.fedavg(quadratic(), 0.1),
        constant_clients((1, 1), (1, 1)),
        [[0, 1]],
        steps=2,
        chunk_width=chunk_width,
    )
    assert_close(state.params, 0.19)


def test_a_round_without_weight_changes_nothing():
    data = constant_clients((2, 1), (2, 1))
    for algorithm, clients in [
        (algorithms.fedadam(quadratic(3.0), weighting=np.zeros(2)), [0, 1]),
        (RETURNS_TARGET, []),
    ]:
        state = play(algorithm, data, [clients])
        chex.assert_trees_all_equal(learned(state), learned(algorithm.init(KEY, data)))
        assert not state.metrics["diverged"]


@pytest.mark.parametrize("chunk_width", [1, 3])
def test_a_reply_that_is_not_finite_is_dropped_and_its_client_keeps_its_state(chunk_width):
    data = constant_clients((1, 2), (5, np.inf), (1, 4))
    state = play(algorithms.scaffold(quadratic(), 1.0), data, [[0, 1, 2]], chunk_width=chunk_width)
    assert_close((state.params, state.clients["control"]), (3, np.array([-2, 0, -4])))
    assert (state.metrics["replies"], state.metrics["rejected"], state.metrics["diverged"]) == (2, 1, False)


def test_a_server_step_that_overflows_is_flagged_and_not_taken():
    state = play(algorithms.fedavg(quadratic(), 1.0, server_learning_rate=1e30), constant_clients((1, 1e15)), [[0]])
    assert (state.params, state.metrics["diverged"]) == (0, True)


def test_below_the_quorum_neither_server_nor_clients_change():
    data, scaffold = constant_clients((1, 2), (0, 0), (1, 4)), algorithms.scaffold(quadratic())
    assert play(scaffold, data, [[0, 1, 2]], quorum=2).params != 0
    state = play(scaffold, data, [[0, 1, 2]], quorum=3)
    chex.assert_trees_all_equal(learned(state), learned(scaffold.init(KEY, data)))
    assert int(state.metrics["bytes_up"]) == 2 * 8


def test_dropouts_receive_the_model_and_send_nothing():
    data = constant_clients(*[(1, 1)] * 50)
    state = RETURNS_TARGET.init(KEY, data)
    _, history = fj.simulate(RETURNS_TARGET, state, data, rounds=40, key=KEY, faults=fj.Faults(dropouts=0.3))
    assert history["dropouts"].mean() == pytest.approx(15, abs=2)
    assert len(set(history["dropouts"])) > 3
    np.testing.assert_array_equal(history["replies"], 50 - history["dropouts"])
    np.testing.assert_array_equal(history["bytes_up"], 4 * history["replies"])
    np.testing.assert_array_equal(history["bytes_down"], 4 * 50)


@pytest.mark.parametrize(
    ("work", "possible"),
    [({"epochs": 4}, {3, 6, 9}), ({"epochs": 1}, {1, 2}), ({"steps": 4}, {1, 2, 3}), ({"steps": 1}, {1})],
)
def test_stragglers_do_part_of_the_work(work, possible):
    data = constant_clients(*[(6, 1)] * 60)
    cohort = fj.make_cohort(data, range(60), key=KEY, batch_size=2, faults=fj.Faults(stragglers=1.0), **work)
    assert set(cohort.participation(jnp.int32(0)).steps.tolist()) == possible


@pytest.mark.parametrize(("drop", "expected"), [(False, 0.1), (True, 0.0)])
def test_a_stragglers_partial_work_is_averaged_or_dropped(drop, expected):
    faults = fj.Faults(stragglers=1.0, drop_stragglers=drop)
    state = play(algorithms.fedavg(quadratic(), 0.1), constant_clients((1, 1)), [[0]], epochs=2, faults=faults)
    assert_close(state.params, expected)
    assert state.metrics["stragglers"] == 1


def test_byte_counts_are_exact_beyond_32_bits():
    one_way = fj.ByteCount.of(jnp.int32(100), 44_000_000)
    assert 2 * 50 * int(one_way) == 440 * 10**9
    assert int(fj.ByteCount.of(jnp.int32(1_000_003), 4_400_000_007)) == 1_000_003 * 4_400_000_007


def running_statistics(start):
    """A task whose untrained state becomes the batch's mean, beside an integer counter."""

    def loss(model, batch, key):
        w, state = model
        state = {"mean": jnp.mean(batch["y"], where=batch["mask"]), "calls": state["calls"] + 1}
        return fj.Forward((w - batch["y"]) ** 2 / 2, state)

    return fj.Task(lambda key, batch: (0.0, {"mean": start, "calls": 0}), loss, layout=fj.PARAMS_AND_STATE)


def test_model_state_is_averaged_and_integers_stay_integers():
    state = play(algorithms.fedavg(running_statistics(0.0)), constant_clients((1, 0), (3, 4)), [[0, 1]], batch_size=1)
    assert state.model_state["mean"] == 3
    assert (state.model_state["calls"].dtype, state.model_state["calls"]) == (jnp.int32, round(2.5))


def test_model_state_bypasses_the_server_optimiser():
    algorithm = algorithms.fedavg(running_statistics(0.01), server_optimizer=optax.adam(0.1))
    assert_close(play(algorithm, constant_clients((2, 0.005)), [[0]]).model_state["mean"], 0.005, 1e-8)


def test_uplink_stages_act_on_their_roles_and_bytes_follow():
    def halve(tree, client):
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float16), tree)

    stages = [fj.Uplink("clip", lambda tree, client: fj.trees.clip(tree, 1.0)), fj.Uplink("half", halve)]
    state = play(algorithms.scaffold(quadratic(), 1.0, uplink=stages), constant_clients((1, 5)), [[0]])
    assert_close((state.params, state.server["control"]), (1, -5))
    assert (state.params.dtype, int(state.metrics["bytes_up"])) == (jnp.float32, 2 + 4)


def test_a_protection_that_a_role_would_go_around_is_refused():
    noise = fj.Uplink("noise", lambda tree, client: tree, protects=True)
    with pytest.raises(fj.UsageError, match="noise does not cover the auxiliary"):
        algorithms.scaffold(quadratic(), uplink=[noise])
    with pytest.raises(fj.UsageError, match="noise does not cover the model_state"):
        play(algorithms.fedavg(running_statistics(0.0), uplink=[noise]), constant_clients((1, 1)), [[0]])
    with pytest.raises(fj.UsageError, match="median does not cover the statistics"):
        fj.averaging(quadratic(), aggregator=aggregators.median()).extend(uploads=(fj.Role.STATISTICS,)).build("mine")


def test_memory_follows_the_chunk_and_not_the_cohort():
    task = fj.Task(lambda key, batch: jnp.zeros(100_000), lambda w, batch, key: batch["y"] * jnp.sum(w**2))
    data, algorithm = constant_clients(*[(1, 1)] * 500), algorithms.fedavg(task)
    cohort = fj.make_cohort(data, range(500), key=KEY, chunk_width=2)
    compiled = jax.jit(algorithm.round).lower(algorithm.init(KEY, data), cohort).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * 400_000


def test_clipping_has_a_finite_gradient_at_zero():
    assert_close(fj.trees.clip(jnp.array([3.0, 4.0]), 1.0), np.array([0.6, 0.8]))
    assert_close(jax.jacobian(lambda v: fj.trees.clip(v, 1.0))(jnp.zeros(2)), np.eye(2))


def test_example_weights_scale_the_loss():
    data = datasets.from_clients([{"y": np.array([1.0, 3.0]), "example_weight": np.array([2.0, 0.0])}])
    assert_close(play(RETURNS_TARGET, data, [[0]]).params, 1)
