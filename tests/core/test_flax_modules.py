"""Modules as people write them train as their authors meant, or are refused with the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, assert_close, distance, labelled_clients, play
from sklearn.metrics import f1_score

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, terms

DATA = datasets.from_clients(labelled_clients((6, 5), classes=2))
BATCH = {**DATA.train.client(0), "mask": np.ones(6, bool)}


class Layers(nnx.Module):
    def __init__(self, *layers):
        self.layers = nnx.List(layers)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def linear(inputs, outputs, **options):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0), **options)


def outputs_in_training(task, batch=BATCH, key=KEY):
    return task.loss(task.init(KEY, batch), batch, key).outputs


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("kind", ["plain", "linen", "nnx", "given"])
def test_steps_too_small_for_a_narrow_weight_add_up(kind, dtype):
    """Each step is a fifth of the gap between float16's neighbours of 1."""
    ones = {"use_bias": False, "kernel_init": nn.initializers.ones, "param_dtype": dtype}
    task = {
        "plain": lambda: fj.Task(lambda *_: jnp.ones((), dtype), lambda w, batch, key: (w - batch["y"]) ** 2),
        "linen": lambda: fj.regression(nn.Dense(1, **ones)),
        "nnx": lambda: fj.regression(linear(1, 1, **ones)),
        "given": lambda: fj.regression(nn.Dense(1, use_bias=False)),
    }[kind]()
    data, algorithm = datasets.from_clients([{"x": np.ones((1, 1)), "y": [2.0]}]), algorithms.fedavg(task, 1e-4)
    start = algorithm.init(KEY, data, {"kernel": jnp.ones((1, 1), dtype)} if kind == "given" else None)
    (weight,) = jax.tree.leaves(play(algorithm, data, [[0]], start, steps=1000).params)
    assert_close(weight.item(), 2 - 0.9998**1000, 1e-3)


def test_a_module_computes_in_the_type_that_its_author_chose():
    narrow = {"param_dtype": jnp.bfloat16}
    recurrent = nn.Sequential(
        [
            nn.Embed(3, 2, **narrow),
            nn.RNN(nn.SimpleCell(3, recurrent_kernel_init=nn.initializers.ones, **narrow)),
            nn.Dense(3, **narrow),
        ]
    )
    data = datasets.from_clients([{"x": np.array([[0, 1, 2]])}])
    for module in (recurrent, nnx.Embed(3, 3, rngs=nnx.Rngs(0), **narrow)):
        algorithm = algorithms.fedavg(fj.next_token(module))
        model = algorithm.global_model(algorithm.init(KEY, data))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
        assert jax.eval_shape(algorithm.task.predict, model, data.sample()).dtype == jnp.bfloat16


class OwnNorm(nn.BatchNorm):
    def __call__(self, x, train=None):
        return super().__call__(x)


NORMALISING = {
    "linen": lambda: nn.Sequential([nn.BatchNorm(momentum=0.9), nn.Dense(2)]),
    "subclass": lambda: nn.Sequential([OwnNorm(momentum=0.9), nn.Dense(2)]),
    "nnx": lambda: Layers(nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0)), linear(1, 2)),
}


@pytest.mark.parametrize(("kind", "sizes"), [("linen", [1] * 20), ("nnx", [1] * 18 + [2])])
def test_batch_norm_learns_from_clients_of_one_example(kind, sizes):
    y = np.arange(20) % 2
    examples = {"x": (6.0 * y + np.random.default_rng(0).normal(size=20))[:, None], "y": y}
    data = datasets.from_flat(examples, sizes, test=(examples, sizes))
    algorithm = algorithms.fedavg(fj.classification(NORMALISING[kind]()), 0.3)
    state, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=400, key=KEY, devices=1)
    mean, variance = jax.tree.leaves(state.model_state)
    assert history["train_loss"][-1] < 0.05
    assert fj.evaluate(algorithm, state, data, key=KEY)["global_accuracy"] == 1
    np.testing.assert_allclose([mean[0], variance[0]], [examples["x"].mean(), examples["x"].var()], 0.15)


@pytest.mark.parametrize("kind", NORMALISING)
def test_a_lone_example_far_from_the_running_statistics_gives_bounded_features(kind):
    task, batch = fj.classification(NORMALISING[kind]()), {"x": np.float32([[1e4], [5]]), "y": np.zeros(2, int)}
    model = task.init(KEY, batch)
    alone, together = (task.loss(model, {**batch, "mask": np.array([True, both])}, KEY) for both in (False, True))
    assert_close(alone.features[0], np.sqrt([8]), 1e-3)
    assert_close(together.features, np.array([[1], [-1]]), 1e-3)


@pytest.mark.parametrize("make", [fj.classification, fj.regression])
def test_batch_norm_with_time_on_its_first_axis_is_refused(make):
    """Four steps in batches of two would pass for two rows an example."""
    module = nn.Sequential([lambda x: x.T[..., None], nn.BatchNorm(), lambda x: x[0]])
    with pytest.raises(fj.UsageError, match="Keep examples on the first axis"):
        algorithms.fedavg(make(module)).init(KEY, DATA)


@pytest.mark.parametrize(
    ("outputs", "ending", "named"),
    [
        (1, nn.sigmoid, "a sigmoid"),
        (1, lambda z: nn.sigmoid(z).squeeze(-1), "a sigmoid"),
        (1, lambda z: jnp.clip(nn.sigmoid(z), 1e-7, 1 - 1e-7), "a sigmoid"),
        (1, lambda z: 1 / (1 + jnp.exp(-z)), "a sigmoid"),
        (1, lambda z: jnp.hstack([1 - nn.sigmoid(z), nn.sigmoid(z)]), "a sigmoid"),
        (1, lambda z: 0.5 * nn.sigmoid(z) + 0.5 * nn.sigmoid(2 * z), "a sigmoid"),
        (1, lambda z: 0.98 * nn.sigmoid(z) + 0.01, "a sigmoid"),
        (2, lambda z: (nn.softmax(z) * nn.sigmoid(z)).sum(-1, keepdims=True), "a softmax"),
        (1, lambda z: jnp.log(nn.sigmoid(z)), "the logarithm"),
        (2, lambda z: jnp.hstack([z, nn.sigmoid(z)])[:, :2], None),
        (1, lambda z: jnp.minimum(z, jnp.exp(z.mean())), None),
        (1, nn.hard_sigmoid, "a sigmoid"),
        (1, nn.log_sigmoid, "a log_sigmoid"),
        (1, nn.relu, "a relu"),
        (2, nn.softmax, "a softmax"),
        (2, jax.checkpoint(nn.softmax), "a softmax"),
        (2, lambda z: (nn.softmax(z) + nn.softmax(2 * z)) / 2, "a softmax"),
        (2, lambda z: jnp.exp(nn.log_softmax(z)), "an exponential"),
        (2, nn.log_softmax, None),
        (2, lambda z: jnp.log(nn.softmax(z)), None),
        (2, nn.relu, None),
        (1, nn.silu, None),
        (1, lambda z: z + nn.sigmoid(z), None),
        (1, lambda z: z / jnp.exp(z.mean()), None),
        (1, lambda z: z[:, 0], None),
    ],
)
def test_probabilities_are_not_taken_for_logits(outputs, ending, named):
    for module in (nn.Sequential([nn.Dense(outputs), ending]), Layers(linear(4, outputs), ending)):
        task = fj.classification(module)
        if named is None:
            task.check(task, DATA)
            continue
        with pytest.raises(fj.UsageError, match=f"ends in {named}.*logits"):
            algorithms.fedavg(task).init(KEY, DATA)


def test_nnx_layers_that_were_put_in_inference_mode_stay_in_it():
    def norm(**options):
        return nnx.BatchNorm(4, momentum=0.0, rngs=nnx.Rngs(0), **options)

    frozen = norm(use_running_average=True), nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
    task = fj.classification(Layers(*frozen, norm(), linear(4, 2)))
    first_mean, first_variance, second_mean, _ = jax.tree.leaves(
        task.loss(task.init(KEY, BATCH), BATCH, KEY).model_state
    )
    assert_close([first_mean, first_variance, second_mean], [np.zeros(4), np.ones(4), BATCH["x"].mean(axis=0)], 1e-4)


def test_an_nnx_module_learns_its_mode_from_a_field():
    class Told(nnx.Module):
        def __init__(self):
            self.training = True

        def __call__(self, x):
            return x * self.training

    task = fj.classification(Layers(linear(4, 2), Told()))
    assert outputs_in_training(task).all()
    assert not task.predict(task.init(KEY, BATCH), BATCH).any()


@pytest.mark.parametrize("deterministic", [None, False])
def test_attention_drops_weights_only_in_training(deterministic):
    def task(rate):
        attention = nn.MultiHeadAttention(1, dropout_rate=rate, deterministic=deterministic)
        return fj.classification(nn.Sequential([lambda x: x[..., None], attention, lambda x: x[..., 0]]))

    dropping, whole = task(0.5), task(0.0)
    model = whole.init(KEY, BATCH)
    assert_close(dropping.predict(model, BATCH), whole.predict(model, BATCH))
    assert distance(outputs_in_training(dropping), outputs_in_training(whole)) > 0.01


@pytest.mark.parametrize("stream", ["dropout", "own"])
@pytest.mark.parametrize("split", [True, False])
def test_dropout_in_a_scan_draws_a_mask_a_step_unless_told_to_share_one(stream, split):
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, nn.Dropout(0.5, rng_collection=stream)(x)

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"variable_broadcast": "params", "in_axes": 1, "out_axes": 1}
            return nn.scan(Cell, split_rngs={"params": False, stream: split}, **options)()(0.0, x)[1]

    batch = {"x": np.ones((1, 5, 64), np.float32), "y": np.zeros((1, 5, 64))}
    masks = np.asarray(outputs_in_training(fj.regression(Scanned()), batch))[0]
    assert len(np.unique(masks, axis=0)) == (5 if split else 1)


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.remat(nn.Dropout)])
def test_other_masks_are_those_that_flax_derives_from_the_steps_key(dropout):
    module = nn.Sequential([dropout(0.5, deterministic=False), lambda x: x[:, :2]])
    assert_close(outputs_in_training(fj.classification(module)), module.apply({}, BATCH["x"], rngs={"params": KEY}), 0)


class Sowing(nn.Module):
    collection: str

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2)(x)
        self.sow(self.collection, "size", jnp.mean(x**2))
        return x


class Loss(nnx.Variable):
    pass


class NnxSowing(Layers):
    def __call__(self, x):
        self.size = nnx.data(Loss(jnp.mean(x**2)))
        return super().__call__(x)


def test_a_sown_loss_is_refused_and_other_sown_values_are_passed_over():
    for module in (Sowing("losses"), Sowing("aux_loss"), NnxSowing(linear(4, 2))):
        with pytest.raises(fj.UsageError, match=r"sows '.*', which would not be trained on"):
            algorithms.fedavg(fj.classification(module)).init(KEY, DATA)
    state = play(algorithms.fedavg(fj.classification(Sowing("diagnostics"))), DATA, [[0, 1]])
    assert state.metrics["applied"]
    assert state.model_state is None


def test_padding_tokens_count_in_no_score_by_class_and_no_term():
    x, y = np.array([[1, 2, 3, 0, 0], [2, 1, 0, 0, 0]]), np.array([[2, 3, 3, 0, 0], [3, 1, 0, 0, 0]])
    task, successors = fj.next_token(nn.Embed(4, 4), pad_id=0), {"embedding": np.eye(4)[[1, 2, 3, 1]]}

    def trained(width):
        examples = {"x": x[:, :width], "y": y[:, :width]}
        data = datasets.from_clients([examples], test=examples)
        algorithm = algorithms.fedavg(task, 0.5, terms=[terms.not_true_distillation(5.0)])
        start = algorithm.init(KEY, data, successors)
        return algorithm, start, data, play(algorithm, data, [[0]], start, steps=3).params

    *scored, padded = trained(5)
    scores = fj.evaluate(*scored, key=KEY, extras=["recall", "macro_f1"])
    assert np.isnan(scores["global_recall_0"])
    assert_close(scores["global_macro_f1"], f1_score([2, 3, 3, 3, 1], [2, 3, 1, 3, 2], average="macro"))
    assert_close(padded, trained(3)[-1])
