import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logistic import START, TASK, clients_of, descend, losses, player, pooled
from problems import KEY, assert_close, least_squares, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.algorithms.fairness._common.minimax import project
from fedjax_lib.algorithms.fairness.gdrfa.mixture import GroupMixture

CELLS = np.array([(9, 1, 0, 0), (2, 3, 1, 8), (0, 0, 5, 1), (1, 1, 1, 1)])
CLIENTS, RATE, STEPS, GAMMA, FLOOR = clients_of(*CELLS), 0.5, 3, 0.1, 0.01
DATA, EVERYONE = datasets.from_clients(CLIENTS), pooled(CLIENTS)
OWNERS = np.repeat(np.arange(4), CELLS.sum(axis=1))
GROUP_OF = {
    ("sensitive", "label"): 2 * EVERYONE["sensitive"] + EVERYONE["y"],
    ("client", "sensitive"): 2 * OWNERS + EVERYONE["sensitive"],
}


@functools.cache
def playing(groups, ascent="projected"):
    return player(functools.partial(algorithms.gdrfa, learning_rate=RATE, groups=groups, ascent=ascent), DATA, steps=3)


def local_models(group, lam, w):
    """Each client's chance, and its model after each step."""
    stakes = lam[group] / np.bincount(group)[group]
    chances = np.bincount(OWNERS, stakes)
    weights = [stakes[k == OWNERS] * CELLS[k].sum() / chances[k] for k in range(4)]
    models = [[descend(CLIENTS[k], w, RATE, 1 + step, weights[k]) for k in range(4)] for step in range(STEPS)]
    return chances, np.array(models)


def ascended(group, lam, gains, ascent="projected"):
    alive = np.bincount(group) > 0
    step = STEPS * GAMMA * np.bincount(group, gains) / np.maximum(np.bincount(group), 1)
    lam = np.array(project(lam + step, alive)) if ascent == "projected" else lam * np.exp(step) / (lam @ np.exp(step))
    return (1 - FLOOR) * lam + FLOOR * alive / alive.sum()


def matches(candidates, found):
    return [index for index, each in enumerate(candidates) if np.allclose(each, found.ravel(), atol=1e-6)]


@pytest.mark.parametrize(
    ("groups", "ascent"), [(("sensitive", "label"), "projected"), (("client", "sensitive"), "mirror")]
)
def test_rounds_of_everyone(groups, ascent):
    states, group = playing(groups, ascent)([range(4)] * 12, gamma=GAMMA, floor=FLOOR), GROUP_OF[groups]
    w, lam, snapshots = START, np.bincount(group) / len(group), set()
    for params, found in zip(states.params, states.server["mixture"].lam, strict=True):
        chances, models = local_models(group, lam, w)
        means = chances @ models
        (step,) = matches([ascended(group, lam, losses(EVERYONE, mean), ascent) for mean in means], found)
        assert_close(params, means[-1])
        w, lam, snapshots = params, found.ravel(), snapshots | {step}
    assert snapshots == {0, 1, 2}


def test_without_ascent_it_is_fedavg():
    states = playing(("sensitive", "label"), "projected")([range(4)] * 12, gamma=0.0, floor=0.0)
    models = [descend(client, states.params[-2], RATE, STEPS) for client in CLIENTS]
    assert_close(states.params[-1], np.average(models, axis=0, weights=CELLS.sum(axis=1)))


def test_a_drawn_cohort_is_averaged_plainly_and_a_uniform_one_is_polled():
    groups = ("sensitive", "label")
    states, group = playing(groups, "projected")([[1, 1, 2]] * 8, gamma=GAMMA, floor=FLOOR), GROUP_OF[groups]
    w, lam, left_out = START, np.bincount(group) / len(group), set()
    for params, found in zip(states.params, states.server["mixture"].lam, strict=True):
        means = local_models(group, lam, w)[1][:, [1, 1, 2]].mean(axis=1)
        polls = [4 / 3 * losses(EVERYONE, mean) * (k != OWNERS) for k in range(4) for mean in means]
        (index,) = matches([ascended(group, lam, gains) for gains in polls], found)
        assert_close(params, means[-1])
        w, lam, left_out = params, found.ravel(), left_out | {index // STEPS}
    assert len(left_out) > 2


def test_clients_are_drawn_by_their_share_of_the_mixture():
    mixture = GroupMixture.of(jnp.asarray(CELLS.reshape(4, 2, 2)), by_client=False)
    mixture = mixture.replace(lam=jnp.array([[[0.0, 0.0], [0.7, 0.3]]]))
    state = fj.State(None, None, {"mixture": mixture}, {}, 0, {})
    drawn = jax.jit(algorithms.gdrfa(TASK).sampler.draw)(fj.Sampling(KEY, state, DATA, 20_000))
    shares = np.bincount(drawn) / len(drawn)
    assert shares[0] == 0
    np.testing.assert_allclose(shares, CELLS[:, 2:] @ [0.7 / 7, 0.3 / 10], atol=0.01)


def test_what_it_cannot_count_is_refused():
    for groups in ((), ["sex"]):
        with pytest.raises(fj.UsageError, match="groups"):
            algorithms.gdrfa(TASK, groups=groups)
    numbers = datasets.from_clients(regression_clients())
    for groups, message in {"label": "needs a classifier", "sensitive": r"data\.sensitive"}.items():
        with pytest.raises(fj.UsageError, match=message):
            algorithms.gdrfa(least_squares(), groups=groups).init(KEY, numbers)
    for data, message in ((fj.on_host(DATA), "not streamed"), (DATA.replace(drift=lambda batch, _: batch), "once")):
        with pytest.raises(fj.UsageError, match=message):
            algorithms.gdrfa(TASK).init(KEY, data)
