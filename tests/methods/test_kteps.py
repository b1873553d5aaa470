"""KTEPS's loss against NumPy, its projection against the SVD, and the measure of exposure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import cross_entropy, descended, in_float64
from problems import KEY, assert_close, distance, play
from two_layers import CLIENTS, DATA, softmax, two_layers

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.algorithms.personalisation.kteps.embeddings import factorise, table_of
from fedjax_lib.algorithms.personalisation.kteps.method import hsic
from fedjax_lib.algorithms.splitting.vertical.leakage import auc

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(9, 4)).astype(np.float32)
TEXT = fj.classification(models.SentenceClassifier(2, 9, embedding=4, encoder="none", branch=6))
SENTENCES = datasets.from_clients(
    [
        {"x": np.array([[1, 2, 0], [3, 1, 2], [0, 0, 0]]), "y": np.array([0, 1, 1])},
        {"x": np.array([[5, 6, 1], [7, 0, 0]]), "y": np.array([1, 0])},
    ]
)


def square_distances(rows):
    return np.sum((rows[:, None] - rows) ** 2, axis=-1)


def bandwidth_of(rows):
    return square_distances(rows).sum() / (len(rows) * (len(rows) - 1))


def projected(table, rank):
    mean = table[1:].mean(axis=0)
    basis = np.linalg.svd(table[1:] - mean)[2][:rank].T
    return (table - mean) @ basis @ basis.T + mean


def test_a_step_descends_on_the_formula_with_the_teacher_and_the_bandwidths_fixed():
    algorithm = algorithms.kteps(two_layers(), 0.3, diversity_weight=20.0, transfer_weight=0.5)
    local = algorithm.local_init(algorithm.init(KEY, DATA), 0, KEY)
    private = jax.tree.map(lambda leaf: leaf + RNG.normal(size=leaf.shape).astype(np.float32), local.params["private"])
    local, x, y = local.replace(params={**local.params, "private": private}), CLIENTS[0]["x"], CLIENTS[0]["y"]
    start, centring = in_float64(local.params), np.eye(7) - 1 / 7
    teacher = softmax(x @ start["shared"]["body"] @ start["shared"]["head"] / 2)

    def loss(w):
        features = {name: x @ w[name]["body"] for name in ("shared", "private")}
        shared, own = (features[name] @ w[name]["head"] for name in features)
        k, other = (np.exp(-square_distances(r) / 2 / bandwidth_of(x @ start[n]["body"])) for n, r in features.items())
        diversity = np.trace(k @ centring @ other @ centring) / 6**2
        transfer = 4 * np.sum(teacher * np.log(teacher / softmax(own / 2)), axis=1).mean()
        return cross_entropy(shared, y) + cross_entropy(own, y) + 20 * diversity + 0.5 * transfer

    assert_close(jax.jit(algorithm.step)(local, CLIENTS[0]).params, descended(loss, start, 0.3))


def test_hsic_is_zero_for_constant_features_or_one_row_and_its_gradient_is_finite():
    measure, rows = jax.jit(jax.value_and_grad(hsic, (0, 1))), np.arange(9)
    assert measure(TABLE, TABLE, rows < 5)[0] > 0.01
    for others, mask in [(np.full((9, 4), 7.3, np.float32), rows < 5), (TABLE, rows < 1)]:
        value, gradients = measure(TABLE, others, mask)
        assert value == 0
        assert np.isfinite(gradients).all()


def test_projection_loses_the_discarded_singular_values_and_ignores_the_padding_row():
    rebuilt = jax.jit(lambda table, rank: factorise(table, rank).table, static_argnums=1)
    discarded = np.linalg.svd(TABLE[1:] - TABLE[1:].mean(axis=0))[1][2:]
    assert_close(np.sum((rebuilt(TABLE, 2) - TABLE)[1:] ** 2), np.sum(discarded**2))
    assert_close(rebuilt(jnp.asarray(TABLE).at[0].set(100), 2)[1:], rebuilt(TABLE, 2)[1:])
    assert_close(rebuilt(TABLE, 4), TABLE)


def test_the_projections_derivative_holds_at_a_table_that_is_projected_already():
    table, direction = projected(TABLE.astype(float), 1), RNG.normal(size=TABLE.shape)
    _, derivative = jax.jit(lambda *at: jax.jvp(lambda x: factorise(x, 1).table, *at))((table,), (direction,))
    expected = (projected(table + 1e-6 * direction, 1) - projected(table - 1e-6 * direction, 1)) / 2e-6
    assert_close(derivative, expected, 1e-4)


def test_tables_travel_as_factors_and_are_averaged_as_rebuilt():
    plain = algorithms.kteps(TEXT, 2.0, measure_exposure=True)
    star = algorithms.kteps(TEXT, 2.0, rank=2, dropped_components=1)
    whole, start = plain.init(KEY, SENTENCES), star.init(KEY, SENTENCES)
    first = np.array(table_of(whole.params), float)
    assert_close(table_of(start.params), projected(first - projected(first, 1) + first[1:].mean(axis=0), 2))

    alone = [play(plain, SENTENCES, [[k]], whole.replace(params=start.params)) for k in (0, 1)]
    mean = np.average([projected(np.array(table_of(each.params), float), 2) for each in alone], 0, [3, 2])
    state = play(star, SENTENCES, [[0, 1]], start)
    assert_close(table_of(state.params), projected(mean, 2))
    assert distance(table_of(state.params), table_of(start.params)) > 1e-2
    branch = 4 * 6 + 6 + 6 * 2 + 2
    assert int(alone[0].metrics["bytes_up"]) == 4 * (9 * 4 + branch)
    assert int(state.metrics["bytes_up"]) == int(state.metrics["bytes_down"]) == 2 * 4 * (9 * 2 + 4 * 2 + 4 + branch)
    assert [each.metrics["exposure"] for each in alone] == [1, 1]


def test_auc_counts_ties_as_half():
    scores = jnp.array([3.0, 1.0, 1.0, 0.0, 2.0])
    assert auc(scores, jnp.array([True, True, False, False, False]), jnp.ones(5, bool)).values == 4.5 / 6
    assert auc(scores, jnp.ones(5, bool), jnp.ones(5, bool)).values == 0.5


def test_the_gru_reads_no_padding_and_an_empty_sentence_is_the_zero_vector():
    module, tokens = models.SentenceClassifier(2, 9, embedding=4, hidden=2), np.array([[1, 2, 0, 0], [0, 0, 0, 0]])
    variables = jax.jit(module.init)(KEY, tokens)
    padded = jax.jit(module.apply)(variables, tokens)
    assert_close(padded, jax.jit(module.apply)(variables, tokens[:, :2]))
    assert padded[0].any()
    assert not padded[1].any()


@pytest.mark.parametrize(
    ("task", "data", "setting", "message"),
    [
        (TEXT, SENTENCES, {"rank": 0}, "rank"),
        (TEXT, SENTENCES, {"rank": 5}, "rank must be at most.*4"),
        (TEXT, SENTENCES, {"branch_layers": 4}, "has 3"),
        (two_layers(), DATA, {"rank": 1}, "table of words"),
    ],
)
def test_bad_settings_are_refused(task, data, setting, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.kteps(task, **setting).init(KEY, data)
