import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, Plain, assert_close, distance, labelled_clients, play

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.algorithms.matching import shuffle_error
from fedjax_lib.models.position_aware import PositionAware

CLIENTS = labelled_clients((9, 4))
DATA = datasets.from_clients(CLIENTS)
IMAGES = labelled_clients((6,), shape=(4, 4, 1))[0]


def wave(units, amplitude, periods=1):
    return amplitude * np.sin(2 * np.pi * periods * np.arange(units) / units)


def random_model(task, batch):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, KEY, batch)
    return jax.tree.map_with_path(
        lambda path, leaf: rng.uniform(0.5 if path[-1].key == "var" else -1, 1, leaf.shape).astype(np.float32), shapes
    )


@pytest.mark.parametrize("encoding", ["multiplicative", "additive"])
@pytest.mark.parametrize(("norm", "first"), [("none", "Conv_0"), ("batch", "BatchNorm_0")])
def test_the_encoding_folds_into_the_weights_of_hidden_layers(encoding, norm, first):
    task = fj.classification(models.CNN(3, channels=(5,), kernel_size=3, hidden=(7,), norm=norm), convolution="native")
    model, folded = random_model(task, IMAGES), random_model(task, IMAGES)
    for layer in (folded["params"][first], folded["params"]["Dense_0"]):
        s = wave(len(layer["bias"]), 0.3, 2).astype(np.float32)
        layer |= {"bias": layer["bias"] + s} if encoding == "additive" else {k: v * (1 + s) for k, v in layer.items()}

    def everything(task, model):
        features = task.features(model, IMAGES)
        scores = task.metrics(model, IMAGES), task.loss(model, IMAGES, KEY).losses
        return task.predict(model, IMAGES), features, task.head(model, features, IMAGES), scores

    run = jax.jit(everything, static_argnums=0)
    assert_close(run(PositionAware(encoding, 0.3, 2).added_to(task), model), run(task, folded), 1e-4)


def test_a_round_equals_numpy():
    algorithm = algorithms.pans(fj.regression(models.MLP(1, hidden=(5,))), 0.1, amplitude=0.5)
    start = algorithm.init(KEY, DATA)
    (b, w), (c, v) = ((np.asarray(layer["bias"]), np.asarray(layer["kernel"])) for layer in start.params.values())
    x, y = (np.concatenate([client[field] for client in CLIENTS]) for field in "xy")
    hidden = np.maximum((x @ w + b) * (1 + wave(5, 0.5)), 0)
    error = 2 * (hidden @ v + c - y[:, None]) / len(y)
    inner = error @ v.T * (hidden > 0) * (1 + wave(5, 0.5))
    expected = {
        "Dense_0": {"bias": b - 0.1 * inner.sum(axis=0), "kernel": w - 0.1 * x.T @ inner},
        "head": {"bias": c - 0.1 * error.sum(axis=0), "kernel": v - 0.1 * hidden.T @ error},
    }
    assert_close(play(algorithm, DATA, [[0, 1]], start).params, expected)


def test_they_work_under_another_method_and_vanish_at_amplitude_zero():
    task = fj.classification(Plain())

    @jax.jit
    def trained(amplitude):
        aware = task if amplitude is None else PositionAware(amplitude=amplitude).added_to(task)
        return play(algorithms.scaffold(aware), DATA, [[0, 1]], chunk_width=1).params

    assert_close(trained(0.0), trained(None))
    assert distance(trained(0.5), trained(None)) > 1e-3


def test_shuffle_error_is_zero_for_a_plain_network_and_rises_with_the_amplitude():
    task = fj.classification(models.CNN(3, (5,), 3, hidden=(7,), norm="batch"), convolution="native")
    model = random_model(task, IMAGES)
    error = jax.jit(
        lambda amplitude: shuffle_error(PositionAware(amplitude=amplitude).added_to(task), model, IMAGES, KEY)
    )
    assert error(0.0) < 1e-5 < 1e-2 < error(0.05) < error(0.1) < error(0.3)


def test_shuffle_error_of_the_layer_in_an_nnx_model():
    """Hidden units that copy the input, read by an identity: shuffling leaves only the encodings out of place."""
    eye = {"kernel_init": lambda key, shape, dtype: jax.numpy.eye(4), "rngs": nnx.Rngs(0)}
    task = fj.classification(
        nnx.Sequential(nnx.Linear(4, 4, **eye), PositionAware("additive", 2.0), nnx.Linear(4, 4, **eye))
    )
    order, s = np.asarray(jax.random.permutation(jax.random.split(KEY, 1)[0], 4)), wave(4, 2.0)
    error = jax.jit(lambda: shuffle_error(task, task.init(KEY, CLIENTS[0]), CLIENTS[0], KEY))()
    assert error > 1
    assert_close(error, np.linalg.norm(s[order] - s))


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (Plain(), {"amplitude": 1.0}, "amplitude .* below 1"),
        (Plain(), {"encoding": "rotary"}, "encoding"),
        (Plain(), {"periods": 3}, "periods is 3, .* all 6 units"),
        (nn.Dense(3), {}, "this model has none"),
    ],
)
def test_encodings_that_cannot_work_are_refused(module, settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.pans(fj.classification(module), **settings).init(KEY, DATA)
