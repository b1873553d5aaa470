"""A cohort of sharded clients that keep nothing is spread evenly over the devices, wherever its examples lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, Awkward, assert_close, labelled_clients, learned

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.core.placement import balancing
from fedjax_lib.core.placement.devices import DEVICE_AXIS

SIZES = (9, 0, 4, 1, 14, 6, 3, 3, 7, 2, 5) * 4
DATA = datasets.from_clients(labelled_clients(SIZES), validation=labelled_clients(SIZES[::-1], seed=1))
TASK = fj.classification(Awkward())
ON_ONE_DEVICE = [0, 2, 3, 4, 5, 6, 7, 8]


def counting_devices(method):
    """`method`, whose server notes how many clients each device trained."""

    def reply(local, client):
        reply, memory = method.reply(local, client)
        return reply.replace(statistics=jax.nn.one_hot(jax.lax.axis_index(DEVICE_AXIS), 4)), memory

    def server_update(state, inbox):
        return state.with_server(trained=inbox.combined.statistics)

    hooks = {"reply": reply, "server_update": server_update, "uploads": (fj.Role.STATISTICS,)}
    return method.extend(server_state={"trained": lambda setup: jnp.zeros(4)}, **hooks)


@pytest.mark.parametrize(("memory", "expected"), [({}, [2, 2, 2, 2]), ({"kept": fj.zero_params}, [8, 0, 0, 0])])
def test_only_a_memory_ties_a_client_to_its_device(memory, expected):
    data, algorithm = fj.shard(DATA), counting_devices(fj.averaging(TASK).extend(client_state=memory)).build("counting")
    state = jax.jit(algorithm.round)(algorithm.init(KEY, data), fj.make_cohort(data, ON_ONE_DEVICE, key=KEY))
    assert state.server["trained"].tolist() == expected


def validating(method):
    def reply(local, client):
        def add(total, batch):
            return total + jnp.sum(batch["x"], where=batch["mask"][:, None])

        reply, memory = method.reply(local, client)
        return reply.replace(metrics={"train_loss": client.visit(add, jnp.zeros(()), 4, "validation")}), memory

    return method.extend(reply=reply).build("validating")


@pytest.mark.parametrize("path", ["cpu", pytest.param("accelerator", marks=pytest.mark.slow)])
def test_moved_examples_train_as_they_do_at_home(path, monkeypatch):
    """A device sends three members in a turn, so some of these cohorts need several."""
    monkeypatch.setattr(balancing, "_members_a_turn", lambda share: 3)
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", path)
    algorithm, sharded = validating(fj.averaging(TASK)), fj.shard(DATA)

    def player(data):
        start, cohort = algorithm.init(KEY, data), fj.make_cohort(data, [0] * 7, batch_size=4, key=KEY)
        play = jax.jit(lambda ids: algorithm.round(start, cohort.replace(clients=ids, present=ids >= 0)))
        return lambda ids: play(np.array(ids, np.int32))

    moved, at_home = player(sharded), player(DATA)
    for ids in (ON_ONE_DEVICE[:7], [43, 1, 12, 4, 4, 30, -1], [37, -1, -1, -1, -1, -1, -1]):
        state, expected = moved(ids), at_home(ids)
        assert state.metrics["applied"]
        assert_close((learned(state), state.metrics), (learned(expected), expected.metrics))


@pytest.mark.slow
def test_gradients_pass_through_a_balanced_round():
    def moved_by(rate, data):
        algorithm = algorithms.fedavg(TASK, rate)
        state, _ = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=2, cohort_size=6, key=KEY)
        return fj.trees.dot(state.params, state.params)

    assert_close(*(jax.grad(moved_by)(0.1, data) for data in (fj.shard(DATA), DATA)), 1e-4)


def test_clients_stay_at_home_where_one_is_far_larger_than_the_rest():
    data = fj.shard(datasets.from_flat({"y": np.zeros(10_099)}, [10_000] + [1] * 99))
    assert balancing.is_worth_moving(fj.shard(DATA), 8)
    assert not balancing.is_worth_moving(data, 8)
