"""Each file in examples/ runs, and shows what it says."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.slow
def test_hypergradients_lower_the_validation_loss():
    losses = example("tune_rates")["main"]()
    assert losses[-1] < losses[0] / 3


def test_the_mislabelled_clients_are_the_first_suspects():
    names = example("mislabelled_clients")
    assert set(names["main"]()[:4]) == set(names["MISLABELLED"])


def test_a_method_learns_in_a_loop_of_ones_own():
    assert example("own_loop")["main"]() > 0.85


def test_pfedhns_rule_is_exact_for_one_step_and_near_it_for_many():
    figures = example("pfedhn_gradients")["main"]()
    one, many = figures[1], figures[50]
    assert (one["cosine"], one["exact"]) == pytest.approx((1, one["first_order"]), 1e-3)
    assert 0.9 < many["cosine"] < 0.99
