import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from problems import KEY, Awkward, assert_close, distance, least_squares, play, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, augment, compression, datasets, models, networks
from fedjax_lib.algorithms.splitting.vhfl.server_columns import held_inputs

CLIENTS = regression_clients((6, 3, 8), features=5)
DATA, TASK = datasets.from_clients(CLIENTS), least_squares(5)
RATE, ENCODER_RATE = 0.1, 0.04


def linear_vhfl(encoder_learning_rate=ENCODER_RATE, **options):
    """The server has the last three inputs, and maps them to two numbers."""
    settings = {"server_columns": [2, 3, 4], "embedding_size": 2, "encoder": nn.Dense(2, use_bias=False)}
    algorithm = algorithms.vhfl(TASK, RATE, encoder_learning_rate=encoder_learning_rate, **settings, **options)
    state = algorithm.init(KEY, DATA)
    return algorithm, state.replace(params={**state.params, "federated": jnp.array([0.5, -0.2, 1.0, -1.0, 0.3])})


def by_hand(state, clients, steps):
    """One round of the protocol, with the tables `U` and `G` that travel."""
    v, replies = np.asarray(state.params["encoder"]["kernel"], float), []
    for client in clients:
        z, w = client["x"][:, 2:], np.asarray(state.params["federated"], float)
        u = z @ v[2:]
        inputs, g = np.hstack([client["x"][:, :2], u, np.zeros((len(u), 1))]), np.zeros_like(u)
        for _ in range(steps):
            errors = (inputs @ w - client["y"]) / len(u)
            g += np.outer(errors, w[2:4])
            w = w - RATE * inputs.T @ errors
        replies.append((w, np.vstack([np.zeros((2, 2)), z.T @ g])))
    w, gradient = (np.average(each, 0, [len(client["y"]) for client in clients]) for each in zip(*replies, strict=True))
    return {"federated": w, "encoder": {"kernel": v - ENCODER_RATE * gradient}}


def test_a_round_is_the_protocol_played_by_hand_and_lost_uploads_count_only_as_traffic():
    algorithm, start = linear_vhfl(uplink=[networks.erasures([0.0, 1.0, 0.0])])
    state = play(algorithm, DATA, [range(3)], start, steps=3)
    assert_close(state.params, by_hand(start, CLIENTS[::2], 3))
    assert distance(state.params["encoder"], start.params["encoder"]) > 0.01
    assert int(state.metrics["bytes_down"]) == int(state.metrics["bytes_up"]) == 4 * (3 * 5 + 17 * 2)
    assert_close(play(algorithm, DATA, [[1, 1, 1]], start, steps=3).params, start.params, 0)


@pytest.mark.slow
def test_one_full_step_is_one_of_gradient_descent_on_the_joint_model():
    task = fj.regression(models.MLP(1, hidden=(4,)))
    algorithm = algorithms.vhfl(task, RATE, encoder_learning_rate=RATE, embedding_size=2)
    state = algorithm.init(KEY, DATA)

    def loss(params):
        return algorithm.task.loss((params, state.model_state), DATA.train.examples, KEY).losses.mean()

    expected = fj.trees.add(state.params, jax.jit(jax.grad(loss))(state.params), -RATE)
    assert_close(play(algorithm, DATA, [range(3)], state).params, expected)


@pytest.mark.slow
def test_with_no_embedding_or_one_of_zeros_it_is_fedavg_without_the_servers_columns():
    blanked = datasets.from_clients([{**client, "x": client["x"] * np.float32([1, 1, 0, 0, 0])} for client in CLIENTS])
    work, (silent, state) = {"batch_size": 2, "epochs": 2}, linear_vhfl(encoder_learning_rate=0.0, momentum=0.5)
    fedavg, weights = algorithms.fedavg(TASK, RATE, momentum=0.5), state.params["federated"]
    expected = play(fedavg, blanked, [range(3)], fedavg.init(KEY, blanked, weights), **work)
    state = state.replace(params={"federated": weights, "encoder": fj.trees.zeros_like(state.params["encoder"])})
    assert_close(play(silent, DATA, [range(3)], state, **work).params["federated"], expected.params)
    without = algorithms.vhfl(TASK, RATE, momentum=0.5, embedding_size=0)
    state = play(without, DATA, [range(3)], without.init(KEY, DATA, {"federated": weights, "encoder": None}), **work)
    assert_close((state.params["federated"], state.metrics), (expected.params, expected.metrics))


def test_a_named_column_takes_all_its_inputs_and_bounds_the_embedding(tmp_path):
    rows = [f"{hour},{['sun', 'rain', 'snow'][hour % 3]},{hour / 7},{hour % 2}" for hour in range(12)]
    (path := tmp_path / "trips.csv").write_text("\n".join(["hour,sky,wind,late", *rows]))
    data = datasets.federate(datasets.from_path(path, label="late"), datasets.iid(2))
    task = fj.classification(models.Linear(2))
    holding = algorithms.vhfl(task, server_columns=["Sky"]).init(KEY, data).model_state["holding"]
    assert (holding.held.tolist(), holding.width) == ([False, True, True, True, False], 3)
    with pytest.raises(fj.UsageError, match=r"server_columns: .* 'skies'"):
        held_inputs(["skies"], np.zeros((1, 5)), data.about.encoding)


def test_an_images_columns_are_columns_of_pixels():
    assert held_inputs(None, np.zeros((1, 2, 4, 1)), None)[..., 0].tolist() == [[False, False, True, True]] * 2


@pytest.mark.parametrize("columns", [[], [5], [-1], list(range(5)), ["temp"]])
def test_columns_that_the_data_lacks_or_that_leave_a_party_nothing_are_refused(columns):
    with pytest.raises(fj.UsageError, match="server_columns"):
        held_inputs(columns, np.zeros((1, 5)), None)


@pytest.mark.parametrize(
    "setting",
    [
        {"server_columns": "temp"},
        {"encoder": 32},
        {"encoder": nn.Dense(3)},
        {"encoder": Awkward(4)},
        {"uplink": [compression.quantise()]},
    ],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(fj.UsageError, match=next(iter(setting))):
        algorithms.vhfl(TASK, **setting).init(KEY, DATA)


def test_an_augmentation_is_refused():
    with pytest.raises(fj.UsageError, match="augmentation"):
        algorithms.vhfl(fj.classification(models.Linear(2), augment=augment.flip()))
