"""TERM, q-FFL and AFL against their formulas in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from logistic import START, TASK, clients_of, descend, gradient, losses, player
from problems import KEY, assert_close, constant_clients, distance, play
from scipy.special import logsumexp, softmax

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets
from fedjax_lib.algorithms.fairness._common.losses import tilted
from fedjax_lib.algorithms.fairness._common.minimax import project

CLIENTS = clients_of((9, 1, 0, 0), (2, 3, 1, 8), (0, 0, 5, 1), (0, 0, 0, 0))
DATA, SIZES, RATE = datasets.from_clients(CLIENTS), np.array([10, 14, 6]), 0.5
COHORTS = [[0, 1, 2], [2, 3, 0], [1, 2, 3]]


@functools.cache
def playing(name, **settings):
    return player(functools.partial(getattr(algorithms, name), learning_rate=RATE, **settings), DATA, steps=2)


def reports(cohort, w, steps=2):
    """The members that have examples, their losses, and their changes."""
    members = [k for k in cohort if k < 3]
    changes = [descend(CLIENTS[k], w, RATE, steps) - w for k in members]
    return members, np.array([losses(CLIENTS[k], w).mean() for k in members]), np.array(changes)


@pytest.mark.parametrize(("tilt", "rate"), [(0.0, 1.0), (3.0, 1.0), (-3.0, 1.0), (1000.0, 1.0), (3.0, 0.5)])
def test_term(tilt, rate):
    states, w, log_z = playing("term")(COHORTS, tilt=tilt, normaliser_rate=rate), START, None
    for index, cohort in enumerate(COHORTS):
        members, loss, changes = reports(cohort, w)
        shares = SIZES[members] / SIZES[members].sum()
        now = logsumexp(tilt * loss, b=shares)
        log_z = now if log_z is None else logsumexp([log_z, now], b=[1 - rate, rate])
        w = w + (shares * np.exp(tilt * loss - log_z)) @ changes
        assert_close(states.params[index], w)
        assert_close(states.metrics["tilted_loss"][index], now / tilt if tilt else shares @ loss)
    assert list(states.metrics["replies"]) == [3, 2, 2]  # Even those whose weight has underflowed.
    assert (int(states.metrics["bytes_down"].value()[0]), int(states.metrics["bytes_up"].value()[0])) == (36, 48)


def test_tilted_shares_ignore_a_constant_and_members_without_weight():
    prior, exponents = jnp.array([1.0, 3.0, 0.0]), jnp.array([0.5, -1.0, 9000.0])
    for constant in (0, 1024, -1024):
        assert_close(tilted(prior, exponents + constant)[0], np.append(softmax([0.5, np.log(3) - 1]), 0))


@pytest.mark.parametrize(
    ("q", "local_work"), [(0.0, "steps"), (2.0, "steps"), (300.0, "steps"), (2.0, "full_gradient")]
)
def test_qffl(q, local_work):
    states, w = playing("qffl", local_work=local_work)(COHORTS, q=q), START
    for index, cohort in enumerate(COHORTS):
        _, f, changes = reports(cohort, w, steps=2 if local_work == "steps" else 1)
        u = -changes / RATE
        w = w - f**q @ u / np.sum(q * f ** (q - 1) * np.sum(u**2, axis=1) + f**q / RATE)
        assert_close(states.params[index], w)


def test_qffl_rejects_a_loss_below_zero():
    task = fj.Task(init=lambda key, batch: 0.0, loss=lambda w, batch, key: w + batch["y"])
    state = play(algorithms.qffl(task, 0.1), constant_clients((3, 2), (2, -1)), [[0, 1]])
    assert_close(state.params, -2 / 21)  # One client with f = 2, u = 1 and L = 10.
    assert (state.metrics["replies"], state.metrics["rejected"]) == (1, 1)


def projected(point):
    ordered = np.sort(point)[::-1]
    levels = (np.cumsum(ordered) - 1) / np.arange(1, len(point) + 1)
    return np.maximum(point - levels[ordered > levels][-1], 0)


@pytest.mark.parametrize(("lam_rate", "local_work"), [(0.0, "full_gradient"), (5.0, "full_gradient"), (0.3, "steps")])
def test_afl(lam_rate, local_work):
    states = playing("afl", local_work=local_work)(COHORTS, lam_learning_rate=lam_rate)
    iterates, lam = [START], np.full(3, 1 / 3)
    for index, cohort in enumerate(COHORTS):
        members, loss, changes = reports(cohort, iterates[-1], steps=2 if local_work == "steps" else 1)
        iterates.append(iterates[-1] + 3 / len(members) * lam[members] @ changes)
        lam = projected(lam + lam_rate * 3 / len(members) * np.bincount(members, loss, 3))
        assert_close(states.params[index], iterates[-1])
        assert_close(states.server["lam"][index], np.append(lam, 0))
    last = jax.tree.map(lambda column: column[-1], states)
    assert_close(algorithms.afl(TASK).global_model(last), np.mean(iterates[1:], axis=0))
    assert_close(algorithms.afl(TASK, publish="last").global_model(last), iterates[-1])


def test_afl_finds_the_minimax_model():
    states = playing("afl", local_work="full_gradient")([[0, 1, 2]] * 3000, lam_learning_rate=0.1)
    w, lam = states.params[-1], states.server["lam"][-1][:3]
    loss = np.array([losses(client, w).mean() for client in CLIENTS[:3]])
    assert_close(lam @ [gradient(client, w) for client in CLIENTS[:3]], np.zeros(3), 1e-4)
    assert_close(lam @ loss, loss.max(), 1e-4)
    assert distance(lam, np.full(3, 1 / 3)) > 0.05


def test_the_projection():
    allowed = jnp.array([True, True, True, False])
    assert_close(project(jnp.array([0.8, 0.6, -0.2, 5.0]), allowed), np.array([0.6, 0.4, 0, 0]))
    assert_close(project(jnp.array([0.5, 0.25, 0.25, 0]) + 4096, allowed), np.array([0.5, 0.25, 0.25, 0]))


def test_the_gradient_with_respect_to_the_tilt():
    def weights(tilt):
        term, cohort = algorithms.term(TASK, RATE, tilt=tilt), fj.make_cohort(DATA, [0, 1, 2, 3], key=KEY)
        return term.round(term.init(KEY, DATA), cohort).params.sum()

    _, loss, changes = reports([0, 1, 2], START, steps=1)
    shares = SIZES / SIZES.sum()
    assert_close(jax.jit(jax.grad(weights))(0.0), shares * (loss - shares @ loss) @ changes.sum(axis=1))


@pytest.mark.parametrize("name", ["term", "qffl", "afl", "gdrfa", "fairfed"])
def test_unsound_parts_are_refused_with_the_reason(name):
    factory, everything = getattr(algorithms, name), frozenset(fj.Role)
    with pytest.raises(fj.UsageError, match="median would discard those weights"):
        factory(TASK, aggregator=aggregators.median())
    noise = fj.Uplink("noise", covers=everything, protects=True, position=fj.Position.CLIP)
    with pytest.raises(fj.UsageError, match="noise accounts for one release"):
        factory(TASK, uplink=[noise])


@pytest.mark.parametrize("name", ["term", "qffl", "afl", "gdrfa"])
def test_a_server_that_reads_each_loss_refuses_masks(name):
    masks = fj.Uplink(
        "masks", covers=frozenset(fj.Role), protects=True, position=fj.Position.MASK, traits={fj.Trait.HIDES_REPLIES}
    )
    with pytest.raises(fj.UsageError, match="masks protects single replies"):
        getattr(algorithms, name)(TASK, uplink=[masks])


def test_qffl_refuses_an_optimiser_whose_step_size_it_cannot_see():
    with pytest.raises(fj.UsageError, match="optimizer hides its step size"):
        algorithms.qffl(TASK, optimizer=optax.sgd(0.1))
