import jax
import numpy as np
import pytest
from problems import KEY, assert_close

import fedjax_lib as fj
from fedjax_lib import models

IMAGES, TOKENS = np.zeros((2, 32, 32, 3), np.float32), np.array([[3, 1, 4, 0, 0], [1, 5, 2, 6, 0]], np.int32)


@pytest.mark.parametrize(
    ("module", "x", "parameters", "features"),
    [
        (models.CNN(10), IMAGES[:, :28, :28, :1], 1_663_370, 512),
        (models.LeNet(10), IMAGES, 62_006, 84),
        (models.VGG9(10), IMAGES, 3_491_530, 512),
        (models.ResNet(10, 8), IMAGES, 78_042, 64),
        (models.ResNet(10, 18, "group"), IMAGES, 11_173_962, 512),
        (models.ResNet(10, 20), IMAGES, 272_474, 64),
        (models.ResNet(10, 56), IMAGES, 855_770, 64),
        (models.MobileNet(1000, version=1), IMAGES, 4_231_976, 1024),
        (models.MobileNet(1000), IMAGES, 3_504_872, 1280),
        (models.MobileNet(1000, multiplier=0.5, norm="batch", stem_stride=2), IMAGES, 1_968_680, 1280),
        (models.CharLSTM(90), TOKENS, 720 + 4 * 256 * (265 + 513) + 257 * 90, 256),
    ],
)
def test_models_have_their_published_sizes(module, x, parameters, features):
    task, batch = fj.classification(module), {"x": x, "y": None}
    model = jax.eval_shape(lambda: task.init(KEY, batch))
    assert sum(leaf.size for leaf in jax.tree.leaves(model["params"])) == parameters
    assert jax.eval_shape(lambda model: task.features(model, batch), model).shape[-1] == features


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (models.ResNet(3, 8, width=2), np.random.default_rng(0).random((2, 8, 8, 1), np.float32)),
        (models.CNN1D(3, norm="group"), np.random.default_rng(0).random((2, 9, 2), np.float32)),
        (models.TextClassifier(3, vocabulary=7), TOKENS),
        (models.CharLSTM(7, hidden=(4,)), TOKENS),
    ],
)
def test_the_head_of_the_features_is_the_model(module, x):
    task, batch = fj.classification(module), {"x": x, "y": None}

    @jax.jit
    def both():
        model = task.init(KEY, batch)
        return task.head(model, task.infer("features", model, batch), batch), module.apply(model, x)

    assert_close(*both())


def test_padding_does_not_change_a_texts_class():
    module = models.TextClassifier(3, vocabulary=7)
    variables = module.init(KEY, TOKENS)
    assert_close(module.apply(variables, TOKENS[:1, :3]), module.apply(variables, TOKENS[:1]))


def test_models_refuse_what_they_cannot_take():
    with pytest.raises(fj.UsageError, match="depth"):
        models.ResNet(10, 21)
    with pytest.raises(fj.UsageError, match="version"):
        models.MobileNet(10, version=3)
    with pytest.raises(fj.UsageError, match="at least 16 pixels"):
        models.LeNet(10).init(KEY, IMAGES[:, :15, :15])
