import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, gradient_of, least_squares, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.networks.devices import durations, heavy_tailed
from fedjax_lib.networks.meter import metered

CLIENTS = regression_clients([4, 7, 3, 9, 5, 6, 8, 2, 4])
DATA, TASK = datasets.from_clients(CLIENTS), least_squares()


def simulate(algorithm, rounds, **options):
    start = algorithm.init(KEY, DATA)
    return fj.simulate(algorithm, start, DATA, rounds=rounds, key=KEY, steps=2, devices=1, chunk_width=1, **options)


def change(client, w):
    v = w - 0.1 * gradient_of(CLIENTS[client], w)
    return v - 0.1 * gradient_of(CLIENTS[client], v) - w


def queues(algorithm, rounds):
    """For each round, the clients in the order of their luck, each with the time that its turn would take."""
    state, cohort = algorithm.init(KEY, DATA), fj.make_cohort(DATA, range(algorithm.sampler.size(9)), key=KEY)

    def queue(index):
        participation = cohort.redraw(algorithm.sampler, state.replace(round=index)).participation(index)
        order = jnp.argsort(jax.vmap(lambda key: jax.random.uniform(derive(key, Purpose.SAMPLING)))(participation.keys))
        return participation.clients[order], durations(participation.clients, participation.keys, 1.0, 0)[order]

    clients, turns = jax.jit(jax.vmap(queue))(jnp.arange(rounds))
    return [list(zip(*each, strict=True)) for each in zip(clients.tolist(), turns.tolist(), strict=True)]


@pytest.mark.parametrize(
    ("slots", "size", "refill"), [(4, 3, "arrival"), pytest.param(5, 2, "flush", marks=pytest.mark.slow)]
)
def test_it_matches_an_event_loop_in_numpy(slots, size, refill):
    settings = {"concurrency": slots, "buffer_size": size, "refill": refill}
    algorithm = algorithms.fedbuff(TASK, 0.1, staleness_exponent=0.7, server_learning_rate=0.8, **settings)
    w, now, flying, counts, rows = np.zeros(3), 0.0, {}, np.zeros(9), []
    for version, queue in enumerate(queues(algorithm, 12)):
        queue, began, buffer, sent = [each for each in queue if each[0] not in flying], now, [], 0
        while len(buffer) < size:
            while len(flying) < slots and (refill == "arrival" or not buffer):
                (client, turn), sent = queue.pop(0), sent + 1
                flying[client] = now + turn, version, change(client, w)
            now, start, delta = flying.pop(client := min(flying, key=lambda client: flying[client][0]))
            counts[client] += 1
            buffer.append((version - start, delta))
        w = w + 0.8 * sum(delta / (1 + staleness) ** 0.7 for staleness, delta in buffer) / size
        stalenesses = [staleness for staleness, _ in buffer]
        rows.append([now - began, np.mean(stalenesses), max(stalenesses), 12 * sent, 12 * size])

    state, history = simulate(algorithm, 12)
    found = np.stack([history[name] for name in ("seconds", "staleness", "max_staleness", "bytes_down", "bytes_up")], 1)
    assert_close((state.params, found, state.server["participation"]), (w, np.array(rows), counts))
    assert found[:, 2].max() > 1
    assert algorithm.report(state, DATA)["participation_top_tenth"] == counts.max() / (12 * size)


@pytest.mark.slow
def test_refilled_at_flush_with_a_slot_for_each_arrival_it_is_fedavg_in_weights_and_in_time():
    run = functools.partial(simulate, rounds=8, cohort_size=3, batch_size=2, faults=fj.Faults(dropouts=0.4))
    buffered, history = run(algorithms.fedbuff(TASK, concurrency=3, buffer_size=3, refill="flush"))
    waiting, expected = run(metered(algorithms.fedavg(TASK, weighting="uniform"), heavy_tailed()))
    assert_close(buffered.params, waiting.params)
    for name in ("seconds", "bytes_down", "bytes_up", "dropouts", "applied", "train_loss"):
        assert_close({name: history[name]}, {name: expected[name]})
    assert history["dropouts"].any()


def test_one_slot_and_one_arrival_is_sequential_training():
    algorithm, w = algorithms.fedbuff(TASK, 0.1, concurrency=1, buffer_size=1), np.zeros(3)
    for ((client, _),) in queues(algorithm, 10):
        w = w + change(client, w)
    state, history = simulate(algorithm, 10)
    assert_close(state.params, w)
    assert not history["max_staleness"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": 10}, "concurrency must be at most the 9 clients"),
        ({"buffer_size": 0}, "buffer_size must"),
        ({"concurrency": 2, "buffer_size": 3, "refill": "flush"}, "buffer_size must be at most the concurrency"),
        ({"aggregator": fj.Aggregator("first", lambda rows, weights: rows[0])}, "aggregator must be left out"),
        ({"uplink": [fj.Uplink("rescaled", unpack=lambda arrivals: arrivals)]}, "arrive in different rounds"),
        (
            {"terms": [fj.StatefulTerm(fj.proximal(1.0), lambda m: m.extend(uploads=(fj.Role.STATISTICS,)))]},
            "terms must",
        ),
    ],
)
def test_it_refuses(settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.fedbuff(TASK, **settings).init(KEY, DATA)
