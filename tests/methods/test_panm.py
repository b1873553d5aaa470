import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, gradient_of, least_squares, quadratic, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.algorithms.topologies.panm.similarity import cosine, higher_group
from fedjax_lib.core.data import About

GROUPS = np.arange(12) % 2
KIN = (GROUPS[:, None] == GROUPS) & ~np.eye(12, dtype=bool)
TWO_GROUPS = constant_clients(*[(2, 10 * group - 5) for group in GROUPS]).replace(about=About(groups=GROUPS))


def states(algorithm, data, rounds, **options):
    cohort, played = fj.make_cohort(data, range(data.num_clients), key=KEY, **options), [algorithm.init(KEY, data)]
    for _ in range(rounds):
        played.append(jax.jit(algorithm.round)(played[-1], cohort))
    return played[1:]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.9, 0.92, 0.88, 0.1, 0.91, 0.12, 0.08, 0.11], [1, 1, 1, 0, 1, 0, 0, 0]),
        ([0.1, 0.12, 0.08, 0.9, 0.11, 0.92, 0.88, 0.91], [0, 0, 0, 1, 0, 1, 1, 1]),
        ([0.9, 0.92, 0.88, np.nan, 0.91, 0.12, 0.08, 0.11], [1, 1, 1, 0, 1, 0, 0, 0]),
        ([0.5, 0.62, 0.41, 0.53, 0.47, 0.55, 0.36, 0.51], [1, 1, 1, 1, 0, 0, 0, 0]),
        ([0.5] * 8, [1, 1, 1, 1, 0, 0, 0, 0]),
    ],
    ids=["two groups", "the strangers are higher", "an empty place", "one group", "all equal"],
)
@pytest.mark.parametrize("scale", [1, 1e8])
def test_hard_em_finds_the_higher_group_or_changes_nothing(scores, expected, scale):
    scores = scale * np.array(scores, np.float32)
    assert jax.jit(higher_group)(scores, np.isfinite(scores), np.arange(8) < 4).tolist() == expected


def test_the_cosine_with_zero_is_zero():
    value, gradient = jax.jit(jax.value_and_grad(cosine))(jnp.zeros(2), jnp.ones(2))
    assert value == 0
    assert np.isfinite(gradient).all()


@pytest.mark.slow
@pytest.mark.parametrize("similarity", ["loss", "gradient"])
def test_stage_one_follows_its_formulas(similarity):
    """With enough candidates every peer is scored, so no draw matters."""
    clients, start = regression_clients((12, 5, 9, 20, 7, 11, 8)), np.array([1.0, -1.0, 0.5])
    task = fj.Task(init=lambda key, batch: jnp.asarray(start), loss=least_squares().loss)
    panm = algorithms.panm(task, 0.4, neighbours=2, candidates=6, similarity=similarity, alpha=0.3)

    def cosines(rows):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return units @ units.T

    models = np.tile(start, (7, 1))
    for state in states(panm, datasets.from_clients(clients), 4):
        updates = -0.4 * np.array([gradient_of(client, w) for client, w in zip(clients, models, strict=True)])
        models = models + updates
        losses = np.array([np.mean((each["x"] @ models.T - each["y"][:, None]) ** 2 / 2, axis=0) for each in clients])
        scores = 1 / losses if similarity == "loss" else 0.3 * cosines(updates) + 0.7 * cosines(models - start)
        chosen = np.argsort(np.where(np.eye(7), np.inf, -scores))[:, :2]
        models = (models + models[chosen].sum(axis=1)) / 3
        assert_close(state.clients["model"]["params"], models)
        assert [np.flatnonzero(bag).tolist() for bag in np.asarray(state.clients["bag"])] == np.sort(chosen).tolist()
        assert int(state.metrics["bytes_up"]) == 7 * 6 * (12 if similarity == "loss" else 24)


@pytest.mark.slow
def test_stage_one_never_loses_a_true_neighbour_and_stage_two_finds_the_rest():
    """At a step size of 1 every model is its group's target, so the loss is an oracle."""
    panm = algorithms.panm(quadratic(), 1.0, neighbours=2, candidates=3, selection_rounds=15, match_every=2)
    played = states(panm, TWO_GROUPS, 60, faults=fj.Faults(dropouts=0.1))
    bags = np.array([state.clients["bag"] for state in played])
    right = (bags & KIN).sum(axis=2)
    assert (np.diff(right, axis=0) >= 0).all()
    assert right[0].sum() < right[14].sum() == bags[14].sum() == 24
    assert panm.report(played[14], TWO_GROUPS) == pytest.approx({"neighbour_precision": 1, "neighbour_recall": 0.4})
    assert (bags[-1] == KIN).all()
    assert [int(state.metrics["bytes_probe"]) > 0 for state in played[13:19]] == [1, 1, 1, 0, 1, 0]
    assert [int(state.metrics["bytes_model"]) > 0 for state in played[13:19]] == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("matching", ["oracle", pytest.param("random", marks=pytest.mark.slow)])
def test_the_baselines_draw_from_a_fixed_bag(matching):
    panm = algorithms.panm(quadratic(), 1.0, matching=matching)
    (state,) = states(panm, TWO_GROUPS, 1)
    strangers = (5 - (2 * GROUPS - 1) * np.asarray(state.clients["model"]["params"])) / 2.5
    assert set(strangers) == {0} if matching == "oracle" else {1, 2} <= set(strangers) <= {0, 1, 2, 3}
    assert int(state.metrics["bytes_up"]) == 12 * 3 * 4
    expected = {"neighbour_precision": 1 if matching == "oracle" else 5 / 11, "neighbour_recall": 1}
    assert panm.report(state, TWO_GROUPS) == pytest.approx(expected)


def test_the_oracle_needs_true_groups():
    with pytest.raises(fj.UsageError, match="no true groups"):
        algorithms.panm(quadratic(), matching="oracle").init(KEY, constant_clients((1, 0), (1, 1)))


@pytest.mark.parametrize(
    "settings",
    [{"neighbours": 0}, {"candidates": 1.5}, {"selection_rounds": 0}, {"alpha": 2}, {"similarity": "cos"}],
    ids=str,
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(fj.UsageError, match=next(iter(settings))):
        algorithms.panm(quadratic(), **settings)
