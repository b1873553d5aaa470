"""A GPU writes to repeated indices in any order, so a method has no scatter whose result depends on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import Plain, classifying
from programs import equations, equations_of_a_round

from fedjax_lib import algorithms
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.data import NOBODY

SIZES = (9, 4, 6, 3, 5, 2, 7, 4)
METHODS = ["afl", "digital_twin", "dp_fedavg", "fedma", "gdrfa", "glfc", "gossip", "panm", "pfedhn"]


def depends_on_order(equation):
    name = equation.primitive.name
    if name not in ("scatter", "scatter-add") or equation.params["unique_indices"] or equation.invars[1].aval.size == 1:
        return False
    return name == "scatter" or jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)


@pytest.mark.parametrize("name", METHODS)
def test_no_scatter_of_a_round_depends_on_order(name, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", "accelerator")
    found = equations_of_a_round(getattr(algorithms, name), *classifying(Plain(), {}, SIZES, SIZES))
    assert [each for each in found if depends_on_order(each)] == []


@pytest.mark.parametrize(
    "indices",
    [[2], [1] * 8, [1] * 9, [4, 0, 4, NOBODY, 2, 4, NOBODY, 0], [-1, 4, 5, 6, -9, 0], [0, 1, 2, 3, 4], []],
    ids=str,
)
@pytest.mark.parametrize("trailing", [(), (2, 3)])
def test_add_at_is_an_indexed_add_with_its_gradient(indices, trailing):
    rng, indices = np.random.default_rng(0), jnp.array(indices, jnp.int32)
    array, rows = (jnp.float32(rng.normal(size=(length, *trailing))) for length in (5, len(indices)))

    def outcome(add):
        result, pull_back = jax.vjp(lambda array, rows: add(array, indices, rows), array, rows)
        return result, *pull_back(array)

    expected = outcome(lambda array, indices, rows: array.at[indices].add(rows, mode="drop"))
    for found, wanted in zip(outcome(add_at), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert not any(map(depends_on_order, equations(lambda: outcome(add_at))))


def test_add_at_keeps_a_nan_to_its_own_index():
    result = add_at(jnp.zeros(3), jnp.array([1, 0, 2, 1, NOBODY]), jnp.array([1, jnp.nan, 2, 3, jnp.inf]))
    np.testing.assert_array_equal(result, [np.nan, 4, 2])
