"""Google's fedjax, with its jit backend: its pmap backend calls functions that JAX no longer has."""

import haiku as hk
import jax
import numpy as np
import optax
from workloads import Conv, Dense, Dropout, Pool

jax.tree_map = jax.tree.map  # fedjax 0.0.17 still calls it by its old name.

import fedjax  # noqa: E402


def prepare(workload, clients):
    @hk.transform
    def loss(batch):
        x = batch["x"]
        for index, layer in enumerate(workload.layers):
            match layer:
                case Conv(channels, size, same):
                    x = jax.nn.relu(hk.Conv2D(channels, size, padding="SAME" if same else "VALID")(x))
                case Pool(size):
                    x = hk.max_pool(x, (1, size, size, 1), (1, size, size, 1), "VALID")
                case Dropout(rate):
                    x = hk.dropout(hk.next_rng_key(), rate, x)
                case Dense(width):
                    x = hk.Linear(width)(x.reshape(len(x), -1))
                    x = x if index == len(workload.layers) - 1 else jax.nn.relu(x)
        return optax.softmax_cross_entropy_with_integer_labels(x, batch["y"]).mean()

    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        jax.jit(jax.grad(lambda params, batch, key: loss.apply(params, key, batch))),
        fedjax.optimizers.sgd(workload.learning_rate),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size=workload.batch, num_epochs=1),
    )
    state = algorithm.init(loss.init(jax.random.PRNGKey(0), clients[0]))
    rng = np.random.default_rng(0)
    data = [fedjax.ClientDataset(client) for client in clients]
    keys = list(jax.random.split(jax.random.PRNGKey(0), workload.cohort))

    def play(rounds):
        nonlocal state
        for _ in range(rounds):
            cohort = rng.choice(len(data), workload.cohort, replace=False)
            state, _ = algorithm.apply(state, [(k, data[k], key) for k, key in zip(cohort, keys, strict=True)])
        jax.block_until_ready(state.params)

    return play
