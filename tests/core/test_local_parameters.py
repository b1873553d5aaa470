"""Filters on every kind of model, and what a private part does to messages and to other methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from problems import KEY, Awkward, assert_close, distance, labelled_clients, play

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.core.base import parts
from fedjax_lib.core.base.trees import size_in_bytes
from fedjax_lib.core.tasks import filters
from fedjax_lib.core.tasks.layers import Anatomy
from fedjax_lib.core.transforms.local_parameters import with_private

DATA = datasets.from_clients(labelled_clients((6, 3, 5)))
COHORTS = [[0, 1], [1, 2]]


class Normed(nnx.Module):
    """Its layers run against the alphabet."""

    def __init__(self, rngs):
        self.stem, self.norm = nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.classifier = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.classifier(nnx.tanh(self.norm(self.stem(x))))


def plain_loss(w, batch, key):
    top = w["a"].T  # Touched first, and used last.
    logits = jnp.tanh(batch["x"] @ w["z"] + w["c"]) @ top
    return -jax.nn.log_softmax(logits)[jnp.arange(len(logits)), batch["y"]]


def plain_init(key, batch):
    return {"z": jax.random.normal(key, (4, 2)), "c": jnp.zeros(2), "a": jnp.arange(6.0).reshape(3, 2) / 6}


TASKS = {
    "linen": fj.classification(Awkward()),
    "nnx": fj.classification(Normed(nnx.Rngs(0))),
    "plain": fj.Task(plain_init, plain_loss),
}
LINEN_NORM = "BatchNorm_0/bias BatchNorm_0/scale batch_stats/BatchNorm_0/mean batch_stats/BatchNorm_0/var"
NNX_NORM = "norm/bias norm/scale norm/mean norm/var"


def anatomy_of(task, sample):
    return Anatomy(task, jax.tree.map(jnp.zeros_like, task.split(jax.eval_shape(task.init, KEY, sample))), sample)


def paths(kind, part):
    return {leaf.path for leaf in filters.as_filter("private", part).choose(anatomy_of(TASKS[kind], DATA.sample()))}


@pytest.mark.parametrize(
    ("kind", "part", "expected"),
    [
        ("linen", "head", "Dense_1/kernel Dense_1/bias"),
        ("linen", "body", f"Dense_0/kernel counters/calls {LINEN_NORM}"),
        ("linen", "batch_norm", LINEN_NORM),
        ("linen", "BatchNorm_0", LINEN_NORM),
        ("linen", "/BatchNorm_0", "BatchNorm_0/bias BatchNorm_0/scale"),
        ("linen", "first:1", f"Dense_0/kernel {LINEN_NORM}"),
        ("linen", ["Dense_*/kernel", "calls"], "Dense_0/kernel Dense_1/kernel counters/calls"),
        ("nnx", "head", "classifier/kernel classifier/bias"),
        ("nnx", "batch_norm", NNX_NORM),
        ("nnx", "~last:1", f"stem/kernel stem/bias {NNX_NORM}"),
        ("nnx", filters.batch_norm & filters.untrained, "norm/mean norm/var"),
        ("plain", "head", "a"),
        ("plain", "first:1", "z c"),
        ("plain", "batch_norm", ""),
        ("plain", [], ""),
    ],
)
def test_filters_choose_these_paths(kind, part, expected):
    assert paths(kind, part) == set(expected.split())


def test_a_recurrent_layer_is_one_layer():
    tokens = {"x": jnp.ones((1, 3), jnp.int32), "mask": jnp.ones(1, bool)}
    layers = anatomy_of(fj.next_token(models.CharLSTM(4, 2, (2,))), tokens).layers
    names = [{leaf.path.split("/")[0] for leaf in layer} for layer in layers]
    assert names == [{"Embed_0"}, {"OptimizedLSTMCell_0"}, {"head"}]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("Dense", "matches nothing.*Dense_0/kernel"),
        ("last:3", "has 2"),
        ("last:0", "private must"),
        (3, "private must"),
    ],
)
def test_a_part_that_the_model_lacks_is_refused(part, message):
    with pytest.raises(fj.UsageError, match=message):
        paths("linen", part)


@pytest.mark.parametrize(("kind", "shared_floats"), [("linen", 6 * 3 + 3), ("nnx", 5 * 3 + 3), ("plain", 6)])
def test_no_private_entry_is_in_a_message(kind, shared_floats):
    seen = []
    spy = fj.Uplink("spy", lambda tree, client: seen.append(size_in_bytes(tree)) or tree, frozenset(fj.Role))
    algorithm = with_private(algorithms.fedavg(TASKS[kind], uplink=[spy]), "body", new_client_epochs=0)
    state = play(algorithm, DATA, COHORTS)
    assert set(seen) == {4 * shared_floats}
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 2 * 4 * shared_floats
    assert size_in_bytes((state.params, state.model_state)) == 4 * shared_floats
    assert algorithm.global_model(state) is None
    first, second = (TASKS[kind].layout.split(algorithm.client_model(state, k, DATA, KEY))[0] for k in (0, 2))
    assert distance(parts.within(first, state.params), parts.within(second, state.params)) == 0
    assert distance(first, second) > 1e-3


def test_nothing_private_is_the_method_itself_and_everything_private_is_local_training():
    task = TASKS["plain"]
    fedadam, local = algorithms.fedadam(task), algorithms.local(task)
    shared, alone = with_private(fedadam, []), with_private(algorithms.fedavg(task), "all", new_client_epochs=0)
    assert_close(shared.global_model(play(shared, DATA, COHORTS)), play(fedadam, DATA, COHORTS).params)
    state = play(alone, DATA, COHORTS)
    assert_close(state.clients["private"], play(local, DATA, COHORTS).clients["model"])
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 0


def test_a_new_client_fits_only_its_private_part_and_only_on_training_examples():
    task, clients = TASKS["plain"], labelled_clients((6, 3, 5))
    unreadable = [{**client, "x": np.full_like(client["x"], np.nan)} for client in clients]
    data = datasets.from_clients(clients, test=unreadable)
    algorithm = with_private(algorithms.fedprox(task, 0.1, mu=1.0), "head", new_client_epochs=2)
    state, model_of = play(algorithm, data, [[0, 1]]), jax.jit(algorithm.client_model)
    expected = {**state.params, "a": plain_init(KEY, None)["a"]}
    gradient = jax.jit(jax.grad(lambda w: plain_loss(w, clients[2], KEY).mean()))
    for _ in range(2):
        expected["a"] -= 0.1 * gradient(expected)["a"]
    assert_close(model_of(state, 2, data, KEY), expected)
    assert_close(model_of(state, 1, data, KEY), {**state.params, "a": state.clients["private"]["params"]["a"][1]})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("scaffold", "reveal"),
        ("feddyn", "drift"),
        ("ditto", "of their own"),
        ("fedgen", "each client's model"),
        ("centralized", "one exchange"),
        ("fednas", "stages"),
    ],
)
def test_methods_that_need_whole_models_are_refused(name, reason):
    with pytest.raises(fj.UsageError, match=f"{name} cannot keep.*{reason}"):
        with_private(getattr(algorithms, name)(TASKS["linen"]), "head").init(KEY, DATA)
