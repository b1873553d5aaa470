"""FedNAS against a plain loop, its identities, and the search space that it cuts architectures from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, assert_close, distance, play

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.models.darts import DARTS
from fedjax_lib.models.genotype import Genotype, derive_genotype, prune

START = {"architecture": np.float32([0.5, -0.3]), "weights": np.float32([0.2, 0.1])}
# The smallest supernet: a mixture of two weights, each on a feature of its own.
MIXTURE = fj.Task(
    init=lambda key, batch: START,
    loss=lambda p, batch, key: (batch["x"] @ (jax.nn.softmax(p["architecture"]) * p["weights"]) - batch["y"]) ** 2 / 2,
)
RNG = np.random.default_rng(0)
CLIENTS = [{"x": RNG.normal(size=(n, 2)).astype("f"), "y": RNG.normal(size=n).astype("f")} for n in (10, 6, 3)]
DATA = datasets.from_clients(CLIENTS)


def gradients(a, w, client, rows):
    """Of `MIXTURE`'s mean loss on some rows, in the logits and in the weights."""
    x, y, mix = client["x"][rows], client["y"][rows], np.exp(a) / np.exp(a).sum()
    outer = x.T @ (x @ (mix * w) - y) / max(len(rows), 1)
    return mix * (outer * w - mix @ (outer * w)), outer * mix


def trained_rows(sizes, rounds=1, **settings):
    """For each round and client, which rows moved the weights. Each example has a weight of its own."""
    ids = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    task = fj.Task(
        init=lambda key, batch: {"architecture": jnp.zeros(1), "weights": jnp.zeros(sum(sizes))},
        loss=lambda p, batch, key: p["weights"][batch["id"]],
    )
    fednas = algorithms.fednas(task, momentum=0.0, weight_decay=0.0, **settings)
    data, state, moved = datasets.from_clients([{"id": each} for each in ids]), None, []
    for _ in range(rounds):
        before = 0 if state is None else state.params["weights"]
        state = play(fednas, data, [range(len(sizes))], state, batch_size=4)
        moved.append([np.flatnonzero(np.asarray(state.params["weights"] != before)[each]) for each in ids])
    return moved


@pytest.fixture(scope="module")
def parts():
    return trained_rows((10, 6, 3), rounds=2)


def test_the_search_trains_no_weights_on_a_fixed_fifth_of_each_client(parts):
    assert [len(rows) for rows in parts[0]] == [8, 5, 3]
    assert all(map(np.array_equal, *parts))


def test_the_search_matches_numpy(parts):
    a, w = START["architecture"].astype(float), START["weights"].astype(float)
    for _ in range(2):
        returned = []
        for client, train in zip(CLIENTS, parts[0], strict=True):
            held = np.setdiff1d(np.arange(len(client["y"])), train)
            a_k, w_k, first, second, velocity = a, w, 0, 0, 0
            for step in (1, 2, 3):
                g = gradients(a_k, w_k, client, held)[0] + 0.7 * gradients(a_k, w_k, client, train)[0] + 0.01 * a_k
                first, second = 0.5 * first + 0.5 * g, 0.999 * second + 0.001 * g**2
                a_k = a_k - 0.1 * first / (1 - 0.5**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
                velocity = 0.9 * velocity + gradients(a_k, w_k, client, train)[1] + 0.05 * w_k
                w_k = w_k - 0.3 * velocity
            returned.append((a_k, w_k))
        a, w = np.average(returned, axis=0, weights=[10, 6, 3])
    settings = {"architecture_learning_rate": 0.1, "architecture_weight_decay": 0.01, "lam": 0.7, "weight_decay": 0.05}
    state = play(algorithms.fednas(MIXTURE, 0.3, **settings), DATA, [[0, 1, 2]] * 2, steps=3)
    assert_close(state.params, {"architecture": a, "weights": w}, 1e-4)
    assert int(state.metrics["bytes_up"]) == 3 * 16


def test_with_the_logits_held_still_the_search_is_fedavg():
    def weights_only(rate):
        sgd = optax.chain(optax.add_decayed_weights(3e-4), optax.sgd(rate, momentum=0.9))
        return optax.selective_transform(sgd, freeze_mask={"architecture": True, "weights": False})

    fednas = algorithms.fednas(MIXTURE, 0.3, architecture_learning_rate=0.0, held_out=0.0)
    both = fednas, algorithms.fedavg(MIXTURE, 0.3, optimizer=weights_only)
    searched, averaged = (play(each, DATA, [[0, 1], [1, 2]], epochs=3).params for each in both)
    assert_close(searched, averaged)
    assert distance(searched, START) > 0.05


def test_each_node_keeps_its_two_strongest_edges():
    weights = [  # none, skip, max_pool
        (0.90, 0.06, 0.04), (0.2, 0.4, 0.4),  # "none" never wins, and a tie goes to the earlier operation.
        (0.80, 0.05, 0.15), (0.1, 0.2, 0.7), (0.3, 0.6, 0.1),
        (0.40, 0.30, 0.30), (0.4, 0.3, 0.3), (0.4, 0.3, 0.3), (0.1, 0.1, 0.8),  # Or to the earlier node.
    ]  # fmt: skip
    logits = np.log(weights)
    logits[2] += 9  # The largest logits, and still the weakest edge.
    genotype = derive_genotype({"normal": dict(zip(("none", "skip", "max_pool"), logits.T, strict=True))})
    assert genotype == "normal: skip(0)+skip(1) max_pool(1)+skip(2) skip(0)+max_pool(3)"


def random_variables(module, images):
    """Without the initialisers, which are slow to compile."""
    shapes = jax.eval_shape(module.init, KEY, images)
    return jax.tree.map(lambda leaf: RNG.uniform(-0.5, 1, leaf.shape).astype("f"), shapes)


@pytest.mark.parametrize(
    ("settings", "genotype"),
    [
        (
            {"cells": 3, "operations": ("none", "skip", "avg_pool", "conv_3"), "norm": "batch"},
            "normal: conv_3(0)+skip(1) conv_3(0)+avg_pool(2); reducing: avg_pool(0)+conv_3(1) skip(1)+conv_3(2)",
        ),
        ({"operations": "full"}, "reducing: dil_conv_3(0)+max_pool(1) sep_conv_5(0)+dil_conv_5(1)"),
    ],
)
def test_a_supernet_with_decided_logits_is_the_derived_network(settings, genotype):
    module, images = DARTS(3, channels=2, **settings), RNG.normal(size=(4, 7, 7, 1)).astype("f")
    supernet = random_variables(module, images)

    def outputs(module, variables):
        return jax.jit(lambda v: module.apply(v, images, train=True, mutable="batch_stats")[0])(variables)

    for kind, logits in supernet["params"]["architecture"].items():
        for name, column in logits.items():
            column[:] = 0 if name == "none" else -1e4
        for edge in Genotype(genotype).edges(kind):
            logits[edge.operation][edge.row] = 1e4
    assert derive_genotype(supernet["params"]["architecture"]) == genotype
    derived, alone = prune(supernet, genotype), dataclasses.replace(module, genotype=genotype)
    expected = outputs(module, supernet)
    assert_close(outputs(module, derived), expected, 1e-4)
    del derived["derived"]
    assert_close(outputs(alone, derived), expected, 1e-4)
    assert jax.tree.map(np.shape, derived["params"]) == jax.tree.map(
        np.shape, random_variables(alone, images)["params"]
    )


def test_the_full_supernet_has_the_size_that_the_darts_code_prints():
    module = DARTS(10, channels=16, cells=8, nodes=4, operations="full", norm="batch")
    params = jax.eval_shape(module.init, KEY, np.zeros((1, 32, 32, 3), "f"))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params.pop("architecture"))) == 2 * 14 * 8
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 1_930_618


def test_retraining_is_fedavg_on_the_derived_network_from_new_weights():
    module = DARTS(2, channels=1, nodes=1, operations=("none", "skip", "conv_3"))
    clients = [{"x": RNG.normal(size=(n, 4, 4, 1)).astype("f"), "y": np.arange(n) % 2} for n in (6, 3)]
    data, task = datasets.from_clients(clients), fj.classification(module, convolution="native")
    fednas = algorithms.fednas(task, search_rounds=7, retrain_learning_rate=lambda t: 0.1 / (1 + t))
    searched = fednas.init(KEY, data).replace(round=jnp.int32(7))
    logits = {"none": jnp.ones(2), "skip": jnp.array([0.5, 0]), "conv_3": jnp.array([0, 0.5])}
    searched = searched.replace(params={**searched.params, "architecture": {"reducing": logits}})

    start = fj.advance(fednas, searched, data, KEY)
    assert start.design == "reducing: skip(0)+conv_3(1)"
    assert distance(start.params["stem"], searched.params["stem"]) > 0.01
    found = fj.classification(dataclasses.replace(module, genotype=start.design), convolution="native")
    fedavg = algorithms.fedavg(found, lambda t: 0.1 / (1 + t), momentum=0.9, weight_decay=3e-4)
    expected = play(fedavg, data, [[0, 1]] * 2, fedavg.init(KEY, data, start.params), epochs=2)
    retrained = play(fednas, data, [[0, 1]] * 2, start, epochs=2)
    assert_close(retrained.params, expected.params)
    assert int(retrained.metrics["bytes_up"]) == int(expected.metrics["bytes_up"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: algorithms.fednas(MIXTURE, held_out=1.0), "held_out"),
        (lambda: algorithms.fednas(MIXTURE, search_rounds=0), "search_rounds"),
        (lambda: algorithms.fednas(MIXTURE, retrain_learning_rate=-1.0), "retrain_learning_rate"),
        (lambda: algorithms.fednas(fj.Task(lambda *_: jnp.ones(2), MIXTURE.loss)).init(KEY, DATA), "models.DARTS"),
        (lambda: DARTS(2, operations=["none"]), "operations"),
        (lambda: DARTS(2, operations=["conv_7"]), "operations"),
        (lambda: DARTS(2, genotype="normal: skip(0)"), "the reducing cell"),
        (lambda: DARTS(2, genotype="reducing: skip(0)+conv_3(2)"), "node below 2"),
        (lambda: DARTS(2, genotype="reducing: none(0)"), "one of: skip"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(fj.UsageError, match=message):
        build()
