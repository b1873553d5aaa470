"""Under `local` and FedProto, a client that has never trained catches up before it is scored."""

import jax
import numpy as np
import pytest
from problems import KEY, assert_close, labelled_clients, play, quadratic

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models


def test_a_newcomer_takes_as_many_steps_as_the_average_client_has():
    """After `n` steps the loss is `0.9 ** (2 n) / 2`. Client 2 is never sampled, and client 3 has nothing to learn."""
    clients = [{"y": np.ones(size)} for size in (1, 1, 1, 0)]
    data, local = datasets.from_clients(clients, test=[clients[0]] * 4), algorithms.local(quadratic(), 0.1)

    def steps_taken(state, algorithm=local):
        return np.log(2 * fj.evaluate(algorithm, state, data, key=KEY)["client_loss"]) / np.log(0.81)

    once, often = (play(local, data, cohorts, steps=4) for cohorts in ([[0]], [[0]] * 4 + [[1]] * 2))
    assert_close(steps_taken(local.init(KEY, data)), np.zeros(4))
    assert_close(steps_taken(once), np.array([4, 4, 4, 0]), 1e-3)
    assert_close(steps_taken(often), np.array([16, 8, 8, 0]), 1e-3)
    briefly = algorithms.local(quadratic(), 0.1, new_client_epochs=3)
    assert_close(steps_taken(often, briefly), np.array([16, 8, 3, 0]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [[6], [6, 4]])
def test_under_fedproto_it_gets_the_model_that_taking_part_would_give(widths):
    data = datasets.from_clients(labelled_clients((8, 8)))
    tasks = [fj.classification(models.MLP(3, hidden=(width, 5))) for width in widths]
    algorithm = algorithms.fedproto(tasks, 0.1)
    before = play(algorithm, data, [[0]], steps=5)
    after = play(algorithm, data, [[1]], before, steps=5)
    newcomer, member = (jax.jit(algorithm.client_model)(state, 1, data, KEY) for state in (before, after))
    newcomer, member = (model.each[1] if len(widths) > 1 else model for model in (newcomer, member))
    assert_close((newcomer.network, newcomer.prototypes.valid), (member.network, member.prototypes.valid))
