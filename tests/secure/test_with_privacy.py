"""Central differential privacy on top of a secure sum."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, constant_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, networks, privacy, samplers, secure

WEIGHTS, CLIENTS, RATE = 2500, 8, 0.25
TASK = fj.Task(lambda key, batch: jnp.zeros(WEIGHTS), lambda w, batch, key: -batch["y"] * w.sum())


def run(target, uplink, rate=RATE, **options):
    """Each client moves every weight by `target`."""
    algorithm, data = algorithms.fedavg(TASK, 1.0, uplink=uplink), constant_clients(*[(3, target)] * CLIENTS)
    options |= {"sampler": samplers.poisson(rate), "rounds": 30, "devices": 1}
    return fj.simulate(algorithm, algorithm.init(KEY, data), data, key=KEY, **options)


def test_the_noise_covers_the_rounding_in_every_poisson_round_even_an_empty_one():
    # A step of 1/64 in each of 2,500 entries moves a reply by up to 50/64.
    state, history = run(0, [privacy.central(1.0, 1.0), secure.secagg(bits=10)])
    assert (history["replies"].min(), history["applied"].all()) == (0, True)
    assert np.std(state.params) == pytest.approx(30**0.5 * (1 + 50 / 64) / (RATE * CLIENTS), rel=0.05)


def test_the_protocol_sums_the_clipped_replies_and_votes_of_the_rounds_that_it_completes():
    uplink = [privacy.central(1.0, 0.0, adaptive=True), secure.secagg(compiled=False)]
    state, history = run(1, uplink, faults=fj.Faults(dropouts=0.3))
    assert set(history["aborted"]) == {0, 1}
    counted = history["replies"] * (1 - history["aborted"]) / (RATE * CLIENTS)
    np.testing.assert_allclose(state.params, counted @ history["clip_bound"] / WEIGHTS**0.5, rtol=1e-3)
    assert history["clip_bound"][-1] > history["clip_bound"][0]


def test_the_same_rounds_abort_whoever_is_drawn():
    uplink = [privacy.central(), secure.secagg()]
    few, many = (run(1, uplink, rate, faults=fj.Faults(dropouts=0.3))[1] for rate in (0.1, 0.9))
    assert few["replies"].sum() < many["replies"].sum() / 3
    assert set(few["aborted"]) == {0, 1}
    np.testing.assert_array_equal(few["aborted"], many["aborted"])


def test_aborts_over_a_lossy_link_cost_the_amplification():
    state, _ = run(1, [privacy.central(), secure.secagg(), networks.erasures(0.2)])
    assert state.server["uplink"]["central_dp"]["ledger"].exposure.max() > 1
