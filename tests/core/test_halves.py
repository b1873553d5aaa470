"""A client's half and a server's half in a loop that holds its own data. The battery tries every method."""

import jax
import numpy as np
import pytest
from problems import KEY, assert_close, gradient_of, least_squares, play, regression_clients

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, compression, datasets, networks, privacy, secure

SIZES = (12, 5, 9, 20, 7)
CLIENTS = regression_clients(SIZES)
DATA = datasets.from_clients(CLIENTS)
TASK = least_squares()


def by_halves(algorithm, cohorts, sizes=SIZES, **work):
    halves = fj.halves(algorithm, CLIENTS[0], sizes, **work)
    client = jax.jit(halves.client)
    state = halves.init(KEY)
    for ids in cohorts:
        cohort = halves.cohort(ids, KEY)
        state = halves.server(state, cohort, [client(state, cohort, k, CLIENTS[k]) for k in reversed(ids)])
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"uplink": [compression.top_k(0.5)]},
        {"uplink": [privacy.central(noise_multiplier=0.5), secure.secagg()]},
        {"uplink": [privacy.local(noise_multiplier=0.5)]},
        {"uplink": [networks.erasures(0.4)]},
        {"aggregator": aggregators.median()},
    ],
)
def test_the_halves_include_the_uplink_and_the_aggregator(parts):
    algorithm = algorithms.fedavg(TASK, 0.05, **parts)
    cohorts = [[0, 1, 2], [4, 2, 0]]
    assert_close(by_halves(algorithm, cohorts, batch_size=4), play(algorithm, DATA, cohorts, batch_size=4))


def test_scaffolds_control_knows_the_population():
    state = by_halves(algorithms.scaffold(TASK, 0.1), [[1, 2]])
    assert_close(state.server["control"], sum(gradient_of(CLIENTS[k], np.zeros(3)) for k in (1, 2)) / 5)


def test_unshuffled_batches_come_in_the_loaders_order_and_weights_follow_the_sizes():
    def descended(client):
        w = np.zeros(3)
        for start in range(0, len(client["y"]), 4):
            w -= 0.1 * gradient_of({name: column[start : start + 4] for name, column in client.items()}, w)
        return w

    state = by_halves(algorithms.fedavg(TASK, 0.1), [[1, 2]], sizes=(1, 300, 100, 1, 1), batch_size=4, shuffle=False)
    assert_close(state.params, 0.75 * descended(CLIENTS[1]) + 0.25 * descended(CLIENTS[2]))


def test_a_member_without_an_upload_has_dropped_out():
    algorithm = algorithms.scaffold(TASK)
    halves = fj.halves(algorithm, CLIENTS[0], SIZES)
    start = halves.init(KEY)
    cohort = halves.cohort([0, 3], KEY)
    state = halves.server(start, cohort, [halves.client(start, cohort, 3, CLIENTS[3])])
    alone = play(algorithm, DATA, [[3]])
    assert_close((state.params, state.clients), (alone.params, alone.clients))
    assert (state.metrics["replies"], state.metrics["dropouts"]) == (1, 1)


def test_the_loop_differentiates():
    def weight(rate, loop):
        return loop(algorithms.fedavg(TASK, rate), [[0, 1], [1, 2]]).params.sum()

    engine = jax.grad(weight)(0.1, lambda algorithm, cohorts: play(algorithm, DATA, cohorts))
    assert_close(jax.grad(weight)(0.1, by_halves), engine)


def test_mistakes_are_named():
    halves = fj.halves(algorithms.fedavg(TASK), CLIENTS[0], SIZES)
    state = halves.init(KEY)
    cohort = halves.cohort([0, 1], KEY)
    upload = halves.client(state, cohort, 0, CLIENTS[0])
    stacked = jax.tree.map(lambda column: column.reshape(3, 4, *column.shape[1:]), CLIENTS[0])
    for mistake, message in [
        (lambda: halves.client(state, cohort, 2, CLIENTS[2]), "one of the cohort's"),
        (lambda: halves.client(state, cohort, 0, stacked), "one row an example"),
        (lambda: halves.server(state, cohort, [upload, upload]), "one of each"),
        (lambda: halves.server(state, cohort, upload), "must be a list"),
        (lambda: halves.server(state, cohort, []), "is empty"),
        (lambda: halves.server(halves.server(state, cohort, [upload]), cohort, [upload]), "from this state"),
        (lambda: halves.cohort([1, 1], KEY), "distinct"),
        (lambda: fj.halves(algorithms.fedavg(TASK), CLIENTS[0], 10), "each client's number of examples"),
        (lambda: by_halves(algorithms.term(TASK), [[0]]), "not one exchange"),
        (lambda: by_halves(algorithms.hierarchical(TASK), [[0]]), "not one exchange"),
    ]:
        with pytest.raises(fj.UsageError, match=message):
            mistake()
