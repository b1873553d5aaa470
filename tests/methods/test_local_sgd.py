"""Local and post-local SGD against NumPy, and the dealing of their examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, assert_close, distance, gradient_of, play
from regression import CLIENTS, DATA, EVERYONE, TASK, gradient

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets

PERIOD, ROUNDS = 3, 3
SOLVER = {"learning_rate": 0.1, "momentum": 0.8, "nesterov": True, "warmup_steps": 2, "decay_factor": 0.5}


def reference(switch, decay_step):
    """The model and the workers' momentum, step by step on their own full batches."""
    models, buffers = np.zeros((4, 3)), np.zeros((4, 3))
    for step in range(PERIOD * ROUNDS):
        gradients = np.array([gradient(k, models[k]) for k in EVERYONE])
        buffers = 0.8 * buffers + gradients
        models -= 0.1 * min((step + 1) / 2, 1) * (0.5 if step >= decay_step else 1) * (gradients + 0.8 * buffers)
        if step < switch or (step + 1) % PERIOD == 0:
            models[:] = models.mean(axis=0)
    return models[0], buffers


def trained(algorithm, **options):
    state, history = fj.simulate(
        algorithm, algorithm.init(KEY, DATA), DATA, rounds=ROUNDS, steps=PERIOD, key=KEY, **options
    )
    return (state.params, optax.tree.get(state.clients, "trace")), history


def test_local_sgd_keeps_momentum_local_and_counts_its_schedule_in_steps():
    result, _ = trained(algorithms.local_sgd(TASK, decay_steps=[4], redeal=False, **SOLVER), devices=1)
    assert_close(result, reference(0, 4))


@pytest.mark.parametrize(
    ("settings", "switch", "decay_step", "exchanges"),
    [
        ({"decay_steps": [4]}, 4, 4, [3, 2, 1]),
        ({"decay_steps": [4], "switch_step": 0}, 0, 4, [1, 1, 1]),
        ({"horizon": 4}, 6, np.inf, [3, 3, 1]),
    ],
)
def test_post_local_sgd_averages_after_every_step_until_the_switch(settings, switch, decay_step, exchanges):
    result, history = trained(algorithms.post_local_sgd(TASK, redeal=False, **settings, **SOLVER), devices=1)
    assert_close(result, reference(switch, decay_step))
    assert distance(reference(switch, decay_step), reference(switch + 2, decay_step)) > 1e-3
    assert list(history["bytes_up"]) == [count * 4 * 12 for count in exchanges]
    assert list(history["steps"]) == [4 * PERIOD] * ROUNDS


def test_without_momentum_and_dealing_a_round_is_uniform_fedavg():
    pair = algorithms.local_sgd(TASK, redeal=False), algorithms.fedavg(TASK, weighting="uniform")
    states = [play(algorithm, DATA, [EVERYONE] * 2, batch_size=4, steps=5) for algorithm in pair]
    assert_close(*((state.params, state.metrics["train_loss"]) for state in states))


def test_averaging_after_every_step_is_sgd_on_the_workers_joint_batch():
    pooled = {name: np.concatenate([client[name] for client in CLIENTS])[:44] for name in "xy"}
    data = datasets.from_clients([{name: column[k::4] for name, column in pooled.items()} for k in range(4)])
    w, buffer, losses = np.zeros(3), np.zeros(3), []
    for _ in range(4):
        losses.append(np.mean((pooled["x"] @ w - pooled["y"]) ** 2) / 2)
        buffer = 0.9 * buffer + gradient_of(pooled, w)
        w = w - 0.1 * buffer
    assert_close(play(algorithms.local_sgd(TASK, momentum=0.9), data, [EVERYONE] * 4, steps=1).params, w)
    state = play(algorithms.post_local_sgd(TASK, momentum=0.9), data, [EVERYONE], steps=4)
    assert_close((state.params, state.metrics["train_loss"]), (w, np.mean(losses)))


@pytest.mark.parametrize("factory", [algorithms.local_sgd, algorithms.post_local_sgd])
def test_every_epoch_deals_each_example_once_and_to_other_workers(factory):
    """An example's gradient is 1 at its own weight, so a worker's optimiser can count what it has seen."""
    task = fj.Task(init=lambda key, batch: jnp.zeros(24), loss=lambda w, batch, key: w[batch["y"]])
    counter = optax.GradientTransformation(jnp.zeros_like, lambda g, seen, _: (0 * g, seen + (g > 0)))
    data = datasets.from_clients([{"y": rows} for rows in np.arange(24, dtype=np.int32).reshape(3, 8)])
    algorithm = factory(task, optimizer=counter)
    # An epoch is batches of 3, 3 and 2 examples, and so ends in the middle of a round.
    state = play(algorithm, data, [[0, 1, 2]] * 3, batch_size=3, steps=2)
    (seen,) = jax.tree.leaves(state.clients)
    assert np.all(seen.sum(axis=0) == 2)
    assert np.all(seen.sum(axis=1) == 16)
    assert np.sum(seen == 1) > 16


def test_dealing_is_refused_where_a_device_lacks_some_examples():
    data = fj.shard(DATA)
    algorithm = algorithms.local_sgd(TASK)
    with pytest.raises(fj.UsageError, match="set redeal=False"):
        fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=1, key=KEY)


@pytest.mark.parametrize("settings", [{"switch_step": -1}, {"decay_steps": [0]}, {"warmup_steps": 1.5}, {"horizon": 0}])
def test_bad_schedules_are_refused(settings):
    with pytest.raises(fj.UsageError, match=next(iter(settings))):
        algorithms.post_local_sgd(TASK, **settings)
