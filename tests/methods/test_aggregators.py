import jax.numpy as jnp
import numpy as np
import pytest
from problems import assert_close, constant_clients, play, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms


def combined(aggregator, returns, sizes=None):
    """Each client returns its target, after one step of size 1."""
    data = constant_clients(*zip(sizes or [1] * len(returns), returns, strict=True))
    return play(algorithms.fedavg(quadratic(), 1.0, aggregator=aggregator), data, [range(len(returns))], devices=2)


@pytest.mark.parametrize(
    ("aggregator", "returns", "expected"),
    [
        (aggregators.trimmed_mean(attackers=1), [1, 100, 2, 3, 4], 3),
        (aggregators.median(), [1, 100, 2, 7, 4], 4),
        (aggregators.median(), [1, 100, 2, np.nan, 4], 3),
        (aggregators.krum(attackers=1), [1, 100, 2, 2.5, 4], 2),
        (aggregators.krum(attackers=1), [1e30, 1, np.inf, 2, 2.5, 4], 2),
    ],
)
def test_known_answers(aggregator, returns, expected):
    assert_close(combined(aggregator, returns).params, expected)


def test_sizes_are_not_trusted_and_empty_clients_have_no_vote():
    assert_close(combined(aggregators.median(), [5, 100, 6, 0, 0], sizes=[1, 50, 1, 0, 0]).params, 6)


def test_rules_match_numpy_on_vectors():
    rows = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
    weights, usable = jnp.ones(9).at[3].set(0), np.delete(rows, 3, axis=0)
    tree = {"a": rows[:, :2], "b": rows[:, 2:]}
    squared = ((usable[:, None] - usable) ** 2).sum(-1)
    for rule, expected in [
        (aggregators.median(), np.median(usable, axis=0)),
        (aggregators.trimmed_mean(2), np.sort(usable, axis=0)[2:-2].mean(axis=0)),
        (aggregators.krum(2), usable[np.sort(squared)[:, 1:5].sum(axis=1).argmin()]),
    ]:
        assert_close(rule.combine(tree, weights), {"a": expected[:2], "b": expected[2:]})


def test_too_few_replies_skip_the_round_and_too_small_a_cohort_is_refused():
    state = combined(aggregators.trimmed_mean(1), [1, 2, np.nan])
    assert (state.params, state.metrics["applied"]) == (0, False)
    with pytest.raises(fj.UsageError, match="needs a cohort of at least 4; got 3"):
        combined(aggregators.krum(1), [1, 2, 3])


def test_an_attacker_cannot_go_around_the_rule_through_the_control_variate():
    data = constant_clients((1, 1), (1, 1), (1, 1), (1, 1), (1, 1e6))
    state = play(algorithms.scaffold(quadratic(), 0.1, aggregator=aggregators.krum(1)), data, [range(5)])
    assert_close((state.params, state.server["control"]), (0.1, -1.0))
