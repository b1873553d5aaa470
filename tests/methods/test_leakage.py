import jax
import numpy as np
import pytest
from problems import KEY
from sklearn.metrics import roc_auc_score

from fedjax_lib.algorithms.splitting.vertical import leakage

RNG = np.random.default_rng(0)
MASK = np.arange(12) < 10
ROWS = np.where(np.arange(12)[:, None] == 4, 0, RNG.normal(size=(12, 3)) + 50 * ~MASK[:, None]).astype(np.float32)
POSITIVE = np.arange(12) % 3 == 2
NORMS = np.linalg.norm(ROWS, axis=1)


@pytest.mark.parametrize("rows", [40, 600])
def test_auc_takes_mid_ranks_and_skips_padding(rows):
    scores, positive, mask = RNG.integers(5, size=rows) / 2, RNG.random(rows) < 0.3, RNG.random(rows) < 0.8
    area, weight = jax.jit(leakage.auc)(scores, positive, mask)
    assert (area, weight) == (pytest.approx(roc_auc_score(positive[mask], scores[mask])), 1)
    assert jax.jit(leakage.auc)(scores, positive, mask & positive) == (0.5, 0)


def test_the_norm_and_direction_measures():
    def leak(scores, rows):
        return max(area := roc_auc_score(POSITIVE[rows], scores[rows]), 1 - area)

    cosines = ROWS @ ROWS[2] / np.maximum(NORMS * NORMS[2], 1e-9)
    assert jax.jit(leakage.norm_leak)(ROWS, POSITIVE, MASK).values == pytest.approx(leak(NORMS, MASK))
    direction = jax.jit(leakage.direction_leak)
    assert direction(ROWS, POSITIVE, MASK).values == pytest.approx(leak(cosines, MASK & (np.arange(12) != 2)))
    assert direction(ROWS, np.arange(12) == 2, MASK).weights == 0


def test_gradients_of_logits_give_every_label_away():
    labels, chances = np.arange(12) % 3, RNG.dirichlet(np.ones(3), 12)
    direct = jax.jit(leakage.direct_leak)
    assert direct(chances - np.eye(3)[labels], np.where(MASK, labels, labels - 1), MASK) == (1, 10)
    assert direct(chances[:, :1] - POSITIVE[:, None], POSITIVE.astype(int), MASK) == (1, 10)


@pytest.mark.parametrize("defence", ["isotropic", "max_norm"])
def test_a_defence_keeps_the_mean_and_has_the_stated_variance(defence):
    def draws(rows):
        sent = jax.vmap(lambda key: leakage.defend(defence, rows, MASK, key, 2.0))(jax.random.split(KEY, 20_000))
        return sent.sum(), sent

    gradient, sent = jax.device_get(jax.jit(jax.grad(draws, has_aux=True))(ROWS))
    largest = NORMS[MASK].max() ** 2
    expected = NORMS**2 + 2 * largest if defence == "isotropic" else largest * (NORMS > 0)
    np.testing.assert_allclose(sent.mean(axis=0)[MASK], ROWS[MASK], atol=0.08)
    np.testing.assert_allclose((sent**2).sum(axis=2).mean(axis=0)[MASK], expected[MASK], rtol=0.05)
    assert (sent[:, ~MASK] == ROWS[~MASK]).all()
    assert np.isfinite(gradient).all()
