import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from fedjax_lib.algorithms.matching.fedma.assignment import assign


@pytest.mark.parametrize("shape", [(1, 1), (12, 12), (30, 41)])
def test_the_total_is_scipys_for_random_tied_and_contested_costs(shape):
    rng, rows = np.random.default_rng(0), np.arange(shape[0])
    random, tied = rng.normal(size=(20, *shape)), rng.integers(3, size=(20, *shape))
    problems = np.concatenate([random, tied, random + 10 * random[:, :1]]).astype(np.float32)
    for costs, columns in zip(problems, np.asarray(jax.jit(jax.vmap(assign))(problems)), strict=True):
        assert len(set(columns)) == len(rows)
        assert costs[rows, columns].sum() == pytest.approx(costs[linear_sum_assignment(costs)].sum(), abs=1e-3)
