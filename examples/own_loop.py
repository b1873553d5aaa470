"""Compressed SCAFFOLD on an Equinox model, in a loop that has its own loader and chooses its own clients."""

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import fedjax_lib as fj
from fedjax_lib import algorithms, compression

CLIENTS = 10
COHORT = 4
EXAMPLES = 150


def equinox_task(model):
    """The model's arrays are what is trained, and the rest of it stays here."""
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def predict(arrays, batch):
        return jax.vmap(eqx.combine(arrays, rest))(batch["x"])

    def loss(arrays, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(predict(arrays, batch), batch["y"])

    return fj.Task(init=lambda key, batch: arrays, loss=loss, predict=predict)


def main(rounds=60):
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    used = CLIENTS * EXAMPLES
    rows_of = np.argsort(y[:used]).reshape(CLIENTS, EXAMPLES)  # So each client has one or two digits.

    def load(clients):
        return {"x": x[rows_of[clients]], "y": y[rows_of[clients]]}

    key = jax.random.key(0)
    task = equinox_task(eqx.nn.MLP(64, 10, width_size=32, depth=1, key=key))
    scaffold = algorithms.scaffold(task, learning_rate=0.1, uplink=[compression.quantise()])
    halves = fj.halves(scaffold, example=load(0), sizes=[EXAMPLES] * CLIENTS, batch_size=30)

    @jax.jit
    def play_round(state, clients, examples):
        cohort = halves.cohort(clients, key)
        uploads = jax.vmap(halves.client, (None, None, 0, 0))(state, cohort, clients, examples)
        return halves.server(state, cohort, uploads)

    state = halves.init(key)
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        clients = rng.choice(CLIENTS, COHORT, replace=False)
        state = play_round(state, clients, load(clients))

    logits = task.predict(scaffold.global_model(state), {"x": x[used:]})
    accuracy = float(np.mean(logits.argmax(axis=1) == y[used:]))
    print(
        f"Test accuracy after {rounds} rounds: {accuracy:.1%}, with {int(state.metrics['bytes_up']):,} bytes up in each"
    )
    return accuracy


if __name__ == "__main__":
    main()
