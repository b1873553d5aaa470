"""The fast kernels against XLA's own, in value and in gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from problems import KEY, assert_close

from fedjax_lib.core.kernels import accelerate, accelerate_backward


@pytest.fixture(autouse=True)
def _cpu_path(monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "cpu")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_same(function, strategy, *arguments):
    def with_gradients(f):
        result, pull_back = jax.vjp(f, *arguments)
        return result, pull_back(normal(*result.shape))

    fast = accelerate(function, strategy)
    program = str(jax.make_jaxpr(fast)(*arguments))
    assert "conv_general_dilated" not in program
    assert "reduce_window" not in program
    assert_close(jax.jit(lambda: with_gradients(fast))(), jax.jit(lambda: with_gradients(function))(), 1e-4)


@pytest.mark.parametrize(
    ("strategy", "shape", "layer"),
    [
        *(
            (strategy, shape, layer)
            for strategy in ("patches", "fourier")
            for shape, layer in [
                ((2, 7, 6, 3), nn.Conv(4, (5, 5))),
                ((2, 7, 6, 3), nn.Conv(4, (3, 2), padding="VALID")),
                ((2, 3, 4, 2), nn.Conv(2, (5, 4), padding=((4, 1), (0, 3)))),
                ((2, 9, 3), nn.Conv(4, (4,), padding="CAUSAL")),
                ((1, 4, 3, 5, 2), nn.Conv(2, (3, 2, 3))),
            ]
        ),
        ("auto", (2, 8, 7, 3), nn.Conv(4, (3, 3), strides=(2, 3))),
        ("auto", (2, 8, 7, 3), nn.Conv(4, (1, 1), strides=2)),
        ("auto", (2, 8, 7, 3), nn.Conv(4, (3, 2), kernel_dilation=(2, 3))),
        ("auto", (2, 8, 7, 3), nn.Conv(4, (3, 3), padding=((-1, 0), (1, -2)))),
        ("auto", (2, 6, 5, 4), nn.Conv(6, (3, 3), feature_group_count=2, strides=2)),
        ("auto", (2, 6, 5, 3), nn.Conv(6, (3, 3), feature_group_count=3)),
        ("auto", (2, 4, 3, 3), nn.ConvTranspose(2, (3, 3), strides=(2, 2))),
    ],
)
def test_convolutions(strategy, shape, layer):
    x = normal(*shape)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), jax.eval_shape(layer.init, KEY, x))
    assert_same(layer.apply, strategy, params, x)


@pytest.mark.parametrize("strategy", ["patches", "fourier"])
def test_channels_first(strategy):
    assert_same(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), strategy, normal(2, 3, 6, 5), normal(4, 3, 3, 2))


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
@pytest.mark.parametrize(("window", "strides", "padding"), [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 1), "SAME")])
def test_pooling_breaks_ties_as_xla_does(pool, window, strides, padding):
    assert_same(lambda x: pool(x, window, strides, padding), "auto", np.round(normal(2, 7, 6, 3)))


def test_pooling_keeps_nan():
    pool = accelerate(lambda x: nn.max_pool(x, (3,), (3,)), "auto")
    assert np.isnan(pool(jnp.where(jnp.eye(3) == 1, jnp.nan, 1.0)[..., None])).all()


@pytest.mark.parametrize(
    "nest",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, w: lax.scan(lambda x, _: (jnp.tanh(f(x, w)), None), x, length=2)[0],
        lambda f: lambda x, w: lax.cond(x.sum() > -99, f, lambda x, w: x, x, w),
    ],
)
def test_nested_calls_are_reached(nest):
    def layer(x, w):
        return nn.relu(lax.conv(x, w, (1, 1), "SAME"))

    assert_same(nest(layer), "fourier", normal(2, 3, 5, 5), normal(3, 3, 3, 3))


@pytest.mark.parametrize("batch", [1, 10, 20])
@pytest.mark.parametrize("layer", [nn.Dense(10), nn.RNN(nn.OptimizedLSTMCell(64))])
def test_dense_and_recurrent_gradients_and_their_own_derivatives(layer, batch):
    x = normal(batch, 500) if isinstance(layer, nn.Dense) else normal(batch, 3, 80)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 10, jax.eval_shape(layer.init, KEY, x))
    gradient = jax.grad(lambda params, x: jnp.sin(layer.apply(params, x)).sum(), (0, 1))
    fast = accelerate_backward(gradient)
    assert "optimization_barrier" in str(jax.make_jaxpr(fast)(params, x))

    def with_second_order(f):
        result, pull_back = jax.vjp(f, params, x)
        return result, pull_back((params, x))

    assert_close(jax.jit(lambda: with_second_order(fast))(), jax.jit(lambda: with_second_order(gradient))(), 1e-4)


@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_no_weight_gradient_is_formed_inside_a_recurrence(cell):
    layer, x = nn.Bidirectional(nn.RNN(cell(16)), nn.RNN(cell(16))), normal(2, 5, 12)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 4, jax.eval_shape(layer.init, KEY, x))
    gradient = jax.grad(lambda params: jnp.sin(layer.apply(params, x)).sum())

    def rows_of_products_in_loops(function):
        loops = [eqn.params["jaxpr"] for eqn in jax.make_jaxpr(function)(params).eqns if eqn.primitive.name == "scan"]
        products = [eqn for loop in loops for eqn in loop.eqns if eqn.primitive.name == "dot_general"]
        return {product.outvars[0].aval.shape[0] for product in products}

    assert rows_of_products_in_loops(gradient) != {len(x)}
    assert rows_of_products_in_loops(accelerate_backward(gradient)) == {len(x)}
    assert_close(jax.jit(accelerate_backward(gradient))(params), jax.jit(gradient)(params), 1e-4)


def test_the_gradients_of_many_small_products():
    def loss(x, w):
        return jnp.sin(accelerate(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), "fourier")(x, w)).sum()

    gradient, arguments = jax.grad(loss, (0, 1)), (normal(2, 8, 6, 6), normal(7, 8, 3, 3) / 8)
    assert "optimization_barrier" in str(jax.make_jaxpr(accelerate_backward(gradient))(*arguments))
    assert_close(jax.jit(accelerate_backward(gradient))(*arguments), jax.jit(gradient)(*arguments), 1e-4)
