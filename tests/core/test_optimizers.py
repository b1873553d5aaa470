"""Optimisers by name and from optax: their steps, their hypergradients, and those that a round cannot serve."""

from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, assert_close, constant_clients, least_squares, play, quadratic, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.core.step.optimizers import OptimizerName

ONE = constant_clients((1, 1))
WARM_UP = optax.linear_schedule(0.0, 0.1, 5)
OTHERS = {
    "adamw": optax.adamw,
    "adafactor": lambda rate: optax.adafactor(rate, multiply_by_parameter_scale=False),
    "clipped": lambda rate: optax.chain(optax.clip_by_global_norm(0.5), optax.amsgrad(rate)),
}


def by_optax(optimizer, steps):
    """The weight of `quadratic` after some steps in a plain loop."""
    w = jnp.zeros(())
    state = optimizer.init(w)
    for _ in range(steps):
        updates, state = optimizer.update(w - 1, state, w)
        w += updates
    return w


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "adam" else pytest.mark.slow)
        for name in (*get_args(OptimizerName), *OTHERS)
    ],
)
def test_hypergradients_match_finite_differences_where_an_input_is_always_zero(name):
    clients = [{**client, "x": client["x"] * [1, 0, 1]} for client in regression_clients((7, 3))]
    data, optimizer = datasets.from_clients(clients), OTHERS.get(name, name)

    def loss(rates):
        algorithm = algorithms.fedavg(
            least_squares(), rates[0], optimizer=optimizer, server_learning_rate=rates[1], server_optimizer=optimizer
        )
        options = {"rounds": 3, "batch_size": 3, "devices": 1, "chunk_width": 2}
        return fj.simulate(algorithm, algorithm.init(KEY, data), data, key=KEY, **options)[1]["train_loss"][-1]

    with jax.enable_x64():
        rates, both = np.array([0.1, 0.2]), jax.jit(jax.value_and_grad(loss))
        expected = np.array([(both(rates + step)[0] - both(rates - step)[0]) / 2e-6 for step in 1e-6 * np.eye(2)])
        assert np.abs(expected).min() > 1e-3
        assert_close(both(rates)[1], expected, 1e-6)
    if name == "adafactor":  # Its slope at zero overflows only in 32 bits.
        assert_close(both(rates)[1], expected, 1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adam(0.1), optax.sgd(optax.constant_schedule(0.1)), optax.inject_hyperparams(optax.adam)(0.1)],
    ids=["adam", "constant", "injected"],
)
def test_a_clients_steps_are_optaxs(optimizer):
    state = play(algorithms.fedavg(quadratic(), optimizer=optimizer), ONE, [[0]], steps=4)
    assert_close(state.params, by_optax(optimizer, 4))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.sgd(WARM_UP), "schedule inside"),
        (lambda rate: optax.adam(optax.cosine_decay_schedule(rate, 10)), "schedule inside"),
        (optax.inject_hyperparams(optax.sgd)(WARM_UP), "schedule inside"),
        (optax.adamw(0.1, weight_decay=WARM_UP), "schedule inside"),
        (optax.MultiSteps(optax.sgd(0.1), 4), "accumulates gradients"),
        (optax.chain(optax.sgd(0.1), optax.apply_every(4)), "accumulates gradients"),
        (optax.noisy_sgd(0.1, key=0), "the same noise"),
        (optax.contrib.prodigy(1.0), "over a long run"),
        (optax.conditionally_mask(optax.sgd(0.1), lambda step: step >= 10), "over a long run"),
        (optax.lbfgs(), "line search"),
        (optax.polyak_sgd, "needs the loss"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "pair of models"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*LookaheadParams")
def test_an_optimizer_that_a_client_cannot_follow_is_refused(optimizer, message):
    with pytest.raises(fj.UsageError, match=message):
        play(algorithms.fedavg(quadratic(), optimizer=optimizer), ONE, [[0]])


def test_the_server_has_no_loss_for_a_line_search_either():
    with pytest.raises(fj.UsageError, match="server_optimizer needs more than the gradient"):
        play(algorithms.fedavg(quadratic(), server_optimizer=optax.lbfgs()), ONE, [[0]])


@pytest.mark.parametrize("holder", ["server", "centralized", "local_sgd"])
def test_an_optimizer_whose_state_lasts_may_accumulate_and_follow_a_schedule(holder):
    optimizer = optax.MultiSteps(optax.sgd(WARM_UP), 2)
    if holder == "server":
        algorithm = algorithms.fedavg(quadratic(), 1.0, server_optimizer=optimizer)
    else:
        algorithm = getattr(algorithms, holder)(quadratic(), optimizer=optimizer)
    assert_close(play(algorithm, ONE, [[0]] * 7).params, 1 - 0.98 * 0.96)
