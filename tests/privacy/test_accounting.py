"""Epsilon for given rounds, against published values and dp-accounting's own accountants."""

import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_lib.errors import UsageError
from fedjax_lib.privacy.accounting import Amplification, Terms, calibrate, epsilon
from fedjax_lib.privacy.ledger import PrivacyLedger

DELTA = 1e-5


def poisson(rate, places=1000, noise=1.0):
    return Terms(Amplification.POISSON, rate, places, 1000, noise)


def uniform(places, noise=1.0):
    return Terms(Amplification.UNIFORM, 0.0, places, 1000, noise)


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ({}, 0),
        ({Terms(noise=1.0): 1}, 4.377),
        ({Terms(noise=10.0): 100}, 4.377),
        ({poisson(0.01, 60): 1000}, 1.828),
        ({poisson(0.1, 200): 100}, 7.047),
        ({uniform(100): 100}, 83.94),  # 14.05 would have forgotten that replacing a client moves the sum by 2 C.
        ({poisson(0.1, noise=0.0): 1}, math.inf),
    ],
)
def test_known_values(rounds, expected):
    assert expected * 0.9999 <= epsilon(rounds, 0, DELTA) <= expected * 1.01


def test_a_cut_cohort_and_unamplified_rounds_are_composed_as_the_library_does():
    cut = dp_accounting.TruncatedSubsampledGaussianDpEvent(1000, 0.1, 115, 2.0)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3).compose(cut, 30)
    expected = accountant.compose(dp_accounting.GaussianDpEvent(5.0)).get_epsilon(DELTA)
    assert epsilon({poisson(0.1, 115, 2.0): 30}, 1 / 25, DELTA) == pytest.approx(expected, rel=0.01)
    assert epsilon({poisson(0.1, 1000, 2.0): 30}, 1 / 25, DELTA) < 0.9 * expected


def test_both_kinds_of_sampling_cost_more_than_either():
    one, other = {poisson(0.05): 20}, {uniform(10, 3.0): 20}
    assert epsilon(one | other, 0, DELTA) > epsilon(one, 0, DELTA) + epsilon(other, 0, DELTA)


@pytest.mark.parametrize("sampling", [Terms(), poisson(0.1, 200), uniform(50)])
def test_calibrated_noise_spends_nearly_all_of_the_target_and_no_more(sampling):
    noise = calibrate(sampling, 50, 3.0, DELTA)
    assert 2.98 < epsilon({sampling._replace(noise=noise): 50}, 0, DELTA) <= 3


def test_a_target_beyond_the_accountant_is_refused():
    with pytest.raises(UsageError, match="target_epsilon is too small"):
        calibrate(uniform(50), 50, 1e-3, DELTA)


def test_rounds_that_find_no_row_in_the_ledger_are_charged_without_amplification():
    def charge(ledger, noise):
        return ledger.charged(poisson(0.1, noise=noise), jnp.array([0, 2]), jnp.array([1, 0]), jnp.ones((), bool)), None

    ledger, _ = jax.lax.scan(charge, PrivacyLedger.blank(3), jnp.array([*range(1, 17), 20, 1], float))
    np.testing.assert_array_equal(ledger.rounds, [2] + [1] * 15)
    np.testing.assert_allclose(ledger.exposure, [1 / 400, 0, 0])
    assert ledger.played == 18
