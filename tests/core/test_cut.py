"""Where a module's features end and its head begins."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, assert_close

import fedjax_lib as fj

BATCH = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype("f"), "y": np.arange(5) % 3, "mask": np.ones(5, bool)}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.log_softmax(nn.Dense(3, name="a")(nn.tanh(nn.Dense(7, name="b")(nn.tanh(nn.Dense(6, name="c")(x))))))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.a, self.b, self.c = (nnx.Linear(*shape, rngs=rngs) for shape in ((7, 3), (6, 7), (4, 6)))

    def __call__(self, x):
        return nn.log_softmax(self.a(nn.tanh(self.b(nn.tanh(self.c(x))))))


@pytest.mark.parametrize("module", [Linen, Nnx])
@pytest.mark.parametrize(("head", "width", "layers"), [(None, 7, {"a"}), ("b", 6, {"a", "b"})])
def test_the_head_of_the_features_is_the_model(module, head, width, layers):
    task = fj.classification(module(), head=head)
    model = task.init(KEY, BATCH)
    features = task.infer("features", model, BATCH)
    assert features.shape == (5, width)
    assert_close(task.forward(model, BATCH, KEY).features, features)
    assert_close(task.head(model, features[3:], BATCH), task.predict(model, BATCH)[3:])
    assert {path[0].key for path, read in jax.tree.leaves_with_path(task.in_head(model, BATCH)) if read} == layers


def test_an_unknown_head_is_refused_with_the_layers():
    task = fj.classification(Linen(), head="classifier")
    with pytest.raises(fj.UsageError, match="a, b, c"):
        task.predict(task.init(KEY, BATCH), BATCH)


def test_a_model_without_a_head_trains_and_says_why_it_has_no_features():
    class Rematerialised(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(nn.Dense)(3)(x)

    task = fj.classification(Rematerialised())
    model = task.init(KEY, BATCH)
    assert task.forward(model, BATCH, KEY).features is None
    with pytest.raises(fj.UsageError, match="head="):
        task.features(model, BATCH)
