import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, assert_close, constant_clients, distance, labelled_clients, play, quadratic

import fedjax_lib as fj
from fedjax_lib import algorithms, augment, datasets, models


class ByArgument(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        x = nn.BatchNorm(use_running_average=deterministic, momentum=0.0)(x)
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=deterministic)(x))


class ByField(nn.Module):
    training: bool = True

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=not self.training, momentum=0.0)(x)
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not self.training)(x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.drop = nnx.BatchNorm(4, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(self.norm(x)))


class NnxGivenKeys(Nnx):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.drop = nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return self.head(self.drop(self.norm(x), rngs=rngs))


MODULES = {
    "by argument": ByArgument,
    "by field": ByField,
    "never told": lambda: nn.Sequential([nn.BatchNorm(momentum=0.0), nn.Dropout(0.5), nn.Dense(3)]),
    "nnx given keys": lambda: NnxGivenKeys(nnx.Rngs(0)),
    "nnx": lambda: Nnx(nnx.Rngs(0)),
}


@pytest.mark.parametrize("kind", MODULES)
def test_batch_norm_skips_padding_and_dropout_differs_by_client(kind):
    task, (small, large) = fj.classification(MODULES[kind]()), labelled_clients((3, 8))
    data, local = datasets.from_clients([small, small, large]), algorithms.local(task)
    state = play(local, data, [[0, 1, 2]], chunk_width=3)
    first, second = (local.client_model(state, client, data, KEY) for client in (0, 1))
    assert_close(jax.tree.leaves(task.layout.split(first)[1]), [small["x"].mean(axis=0), small["x"].var(axis=0)])
    assert distance(first, second) > 1e-3
    # Inference uses the running statistics and no dropout, so an example's output is its own.
    assert_close(task.predict(first, large)[5:6], task.predict(first, {"x": large["x"][5:6]}))


def test_trained_models_go_straight_back_into_flax():
    clients = labelled_clients((30, 40))
    data, module = datasets.from_clients(clients), Nnx(nnx.Rngs(0))
    untouched = jax.tree.map(np.array, nnx.state(module, nnx.Param))
    algorithm = algorithms.fedavg(fj.classification(module), 0.3)
    model = algorithm.global_model(play(algorithm, data, [[0, 1]] * 10, batch_size=10))
    assert_close(nnx.state(module, nnx.Param), untouched, 0)
    nnx.update(module, model)
    module.eval()
    assert np.mean(module(clients[0]["x"]).argmax(-1) == clients[0]["y"]) > 0.7

    algorithm = algorithms.fedavg(fj.classification(ByArgument()), 0.3)
    variables = algorithm.global_model(play(algorithm, data, [[0, 1]] * 10, batch_size=10))
    assert (
        np.mean(ByArgument().apply(variables, clients[0]["x"], deterministic=True).argmax(-1) == clients[0]["y"]) > 0.7
    )
    assert_close(algorithm.global_model(algorithm.init(KEY, data, params=variables)), variables, 0)
    assert_close(algorithm.init(KEY, data, params=variables["params"]).params, variables["params"], 0)


def test_regression_recovers_a_line_from_flat_targets():
    x = np.random.default_rng(0).normal(size=(2, 20, 2))
    data = datasets.from_clients([{"x": part, "y": part @ [2.0, -1.0] + 0.5} for part in x])
    state = play(algorithms.fedavg(fj.regression(nn.Dense(1))), data, [[0, 1]] * 3, steps=50)
    assert_close(state.params, {"kernel": np.array([[2.0], [-1.0]]), "bias": np.array([0.5])}, 1e-3)


def test_one_output_is_a_binary_classifier():
    task, batch = (
        fj.classification(nn.Dense(1, use_bias=False)),
        {"x": np.array([[2.0], [2.0]]), "y": np.array([1, 0])},
    )
    scores = task.metrics({"params": {"kernel": jnp.ones((1, 1))}}, batch)
    assert_close(scores, {"accuracy": np.array([1, 0]), "loss": np.log1p(np.exp([-2.0, 2.0]))})


def test_next_token_learns_to_count_and_skips_padding():
    sequences = np.array([[1, 2, 3, 4, 1], [3, 4, 0, 0, 0], [2, 3, 4, 1, 0], [0, 0, 0, 0, 0]])
    data = datasets.from_clients([{"x": sequences}], test={"x": sequences})
    algorithm = algorithms.fedavg(fj.next_token(nn.Embed(5, 5), pad_id=0), 2.0)
    start = algorithm.init(KEY, data)
    log_probabilities = jax.nn.log_softmax(start.params["embedding"])
    per_token = -np.mean([log_probabilities[a, a % 4 + 1] for a in (1, 2, 3, 4, 3, 2, 3, 4)])
    assert_close(fj.evaluate(algorithm, start, data, key=KEY)["global_loss"], per_token)
    state = play(algorithm, data, [[0]], start, steps=50)
    assert fj.evaluate(algorithm, state, data, key=KEY)["global_accuracy"] == 1
    assert_close(state.params["embedding"][0], start.params["embedding"][0], 0)


def test_low_precision_parameters_and_their_control_variates_are_kept_in_float32():
    algorithm = algorithms.scaffold(
        fj.classification(nn.Dense(3, param_dtype=jnp.bfloat16)), jnp.float32(0.1), momentum=0.5
    )
    state = play(algorithm, datasets.from_clients(labelled_clients((5, 9))), [[0, 1]] * 2, batch_size=4)
    assert {leaf.dtype for leaf in jax.tree.leaves((state.params, state.clients))} == {jnp.dtype(jnp.float32)}
    assert state.metrics["applied"]


def test_augmentation_is_fresh_each_step_and_only_for_training():
    def jitter(batch, key):
        return {"y": batch["y"] + jax.random.uniform(key)}

    task = fj.Task(quadratic().init, quadratic().loss, augment=jitter)
    algorithm, data = (
        algorithms.fedavg(task, 1.0),
        datasets.from_clients([{"y": np.zeros(2)}], test={"y": np.zeros(2)}),
    )
    first = algorithm.step(algorithm.local_init(algorithm.init(KEY, data), 0, KEY), {"y": jnp.zeros(2)})
    assert 0 < first.params != algorithm.step(first, {"y": jnp.zeros(2)}).params
    assert fj.evaluate(algorithm, algorithm.init(KEY, data), data, key=KEY)["global_loss"] == 0


def test_image_augmentations():
    image = np.arange(1.0, 17.0, dtype=np.float32).reshape(4, 4, 1)

    def outcomes(change):
        return {each.tobytes() for each in np.asarray(change({"x": jnp.tile(image, (400, 1, 1, 1))}, KEY)["x"])}

    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    assert outcomes(augment.flip()) == {image.tobytes(), image[:, ::-1].tobytes()}
    assert outcomes(augment.crop(1)) == {padded[i : i + 4, j : j + 4].tobytes() for i in range(3) for j in range(3)}
    assert outcomes(augment.cutout(1)) == {np.where(image == value, 0, image).tobytes() for value in image.ravel()}
    assert len(outcomes(augment.chain(augment.crop(1), augment.flip()))) == 18


@pytest.mark.parametrize(
    ("module", "count"), [(models.Linear(10), 7850), (models.MLP(10), 199_210), (models.CNN(10), 1_663_370)]
)
def test_models_have_the_papers_sizes(module, count):
    shapes = jax.eval_shape(module.init, KEY, jnp.zeros((1, 28, 28, 1)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        (fj.classification(nn.Dense(3)), [0, 3], "has the label 3"),
        (fj.classification(nn.Dense(3)), [0, -1], "has the label -1"),
        (fj.classification(nn.Dense(3)), [0, 0.5], "has the label 0.5"),
        (fj.classification(nn.Dense(2)), [[1, 1], [1, 0]], "one-hot"),
        (fj.classification(nn.Sequential([lambda x: (x, x)])), [0, 1], "must return one array"),
        (fj.regression(nn.Dense(3)), [0.0, 1.0], r"gives shape \(\d+, 3\)"),
        (
            fj.Task(lambda key, batch: 0.0, lambda w, batch, key: jnp.mean(w * batch["y"])),
            [0, 1],
            "one value an example",
        ),
        (fj.Task(lambda key, batch: {"n": 0}, lambda w, batch, key: batch["y"]), [0, 1], "only floats can be trained"),
    ],
)
def test_a_task_that_does_not_fit_its_data_is_refused(task, labels, message):
    with pytest.raises(fj.UsageError, match=message):
        play(algorithms.fedavg(task), datasets.from_clients([{"x": np.ones((2, 2)), "y": np.array(labels)}]), [[0]])


def test_other_mistakes_are_named():
    with pytest.raises(fj.UsageError, match="instance of a flax"):
        fj.classification(nn.Dense)
    with pytest.raises(fj.UsageError, match="task must be a Task"):
        algorithms.fedavg(nn.Dense(3))
    with pytest.raises(fj.UsageError, match=r"the data has \['y'\]"):
        algorithms.fedavg(fj.classification(nn.Dense(3))).init(KEY, constant_clients((1, 1)))
    with pytest.raises(fj.UsageError, match="params must have the model's shapes"):
        algorithms.fedavg(quadratic()).init(KEY, constant_clients((1, 1)), params=jnp.zeros(2))


def test_bfloat16_compute_keeps_float32_weights_and_state():
    data = datasets.from_clients(labelled_clients((5, 9)))
    narrow, wide = (algorithms.fedavg(fj.classification(ByArgument(), compute_dtype=t)) for t in ("bfloat16", None))
    state, expected = (play(algorithm, data, [[0, 1]], batch_size=5) for algorithm in (narrow, wide))
    assert {leaf.dtype for leaf in jax.tree.leaves((state.params, state.model_state))} == {jnp.dtype(jnp.float32)}
    assert 1e-6 < distance(state.params, expected.params) < 1e-2
    step = str(jax.make_jaxpr(narrow.step)(narrow.local_init(state, 0, KEY), data.train.client(0)))
    assert set(re.findall(r":(\w+)\[[\d,]*\] = dot_general", step)) == {"bf16"}
