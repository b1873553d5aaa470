import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_lib import Role
from fedjax_lib.secure.encoding import Contents, FixedPoint


def summed(encoding, rows):
    """The decoded sum of contents with one row a client, their words, and the counts of entries out of range."""

    @jax.jit
    def run(rows):
        encoded, clipped = jax.vmap(encoding.encode)(rows, jax.random.split(jax.random.key(0), len(rows.weight)))
        return encoding.decode(jax.tree.map(lambda words: words.sum(axis=0), encoded)), encoded.words, clipped

    return jax.device_get(run(rows))


def deltas(rows):
    return Contents({Role.DELTA: jnp.asarray(rows, jnp.float32)}, {}, jnp.ones(len(rows)))


def test_each_entry_moves_by_less_than_a_step_and_large_ones_are_clipped_and_counted():
    rows = np.random.default_rng(0).normal(0, 4, (10, 1000)).astype(np.float32)
    total, (words, _), clipped = summed(FixedPoint(8.0, 20), deltas(rows))
    assert np.abs(words / 2**16 - rows.clip(-8, 8)).max() < 2**-16
    assert np.abs(total.payload[Role.DELTA] - rows.clip(-8, 8).sum(axis=0, dtype=float)).max() < 10 * 2**-16
    assert clipped.tolist() == (np.abs(rows) > 8).sum(axis=1).tolist()
    assert clipped.min() > 0


@pytest.mark.parametrize("bits", [4, 12, 20])
def test_without_a_clip_nothing_is_cut_and_the_last_word_tells_who_carries(bits):
    rows = np.array([[8, -8, 0.25], [8.5, -1e4, 0], [0, 3, -3e11]], np.float32)
    total, words, clipped = summed(FixedPoint(None, bits), deltas(rows))
    np.testing.assert_allclose(total.payload[Role.DELTA], rows.sum(axis=0), rtol=1e-6, atol=3 * 8 / 2 ** (bits - 1))
    assert (words[-1].tolist(), clipped.tolist()) == ([0, 1, 1], [0, 0, 0])


def test_rounding_is_unbiased_and_independent_between_clients():
    values, clients = np.linspace(-1, 1, 400, endpoint=False), 4000
    total, _, _ = summed(FixedPoint(2.0, 2), deltas(np.tile(values, (clients, 1))))
    # In steps of 1, the sum is binomial. Rounding to the nearest would be off by up to 2,000.
    assert np.abs(total.payload[Role.DELTA] - clients * values).max() < 5 * np.sqrt(clients / 4)


@pytest.mark.parametrize("bits", [6, 20])
def test_statistics_notes_and_model_state_survive_far_outside_the_clip(bits):
    floats = np.array([[3e11, -1234.5678, 1e-4, 0.5], [1e11, 0.25, 2e-4, -0.5]], np.float32)
    whole = {
        "counts": np.array([[2**30, -(2**31), 16_777_217, -1], [2**30 - 1, 5, 2, -1]], np.int32),
        "unsigned": np.array([2**32 - 2, 1], np.uint32),
        "small": np.array([100, -7], np.int8),
        "flags": np.array([[True, False, True], [True, False, False]]),
    }
    payload = {Role.STATISTICS: whole | {"floats": floats}, Role.MODEL_STATE: floats, Role.AUXILIARY: floats[:, 1]}
    rows = Contents(payload, {"bit": floats[:, 3]}, np.array([1.0, 0.3], np.float32))
    total, words, clipped = summed(FixedPoint(1.0, bits), rows)
    assert max(np.abs(each).max() for each in words) <= 2 ** (bits - 1)
    assert not clipped.any()
    for actual, each in zip(jax.tree.leaves(total), jax.tree.leaves(rows), strict=True):
        assert actual.dtype == each.dtype
        expected = each.sum(axis=0, dtype=each.dtype).astype(float)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=2e-6 * (each.dtype.kind == "f"))


def test_a_statistic_beyond_even_the_wide_range_is_counted():
    rows = Contents({Role.STATISTICS: jnp.array([1e13, 1.0])}, {}, jnp.ones(2))
    assert summed(FixedPoint(8.0, 20), rows)[2].tolist() == [1, 0]
