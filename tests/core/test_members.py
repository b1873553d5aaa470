"""What a round tells of each member, and work that differs by client."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, learned, play, quadratic

import fedjax_lib as fj
from fedjax_lib import algorithms

TARGETS = np.array([2.0, 6.0, 10.0, 4.0])
DATA = constant_clients(*zip((1, 3, 2, 4), TARGETS, strict=True))


def simulated(algorithm, data=DATA, rounds=1, **options):
    return fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=rounds, key=KEY, **{"devices": 1, **options})


def with_powers():
    base = fj.averaging(quadratic(), 0.5)

    def reply(local, client):
        reply, memory = base.reply(local, client)
        return reply.with_metrics(powers=client.size ** jnp.arange(3)), memory

    return base.extend(metrics={"powers": (3,)}, reply=reply).build("powers")


@pytest.mark.parametrize("data", [DATA, fj.on_host(DATA)])
def test_each_members_loss_norm_and_own_metrics_are_in_the_history(data):
    state, history = simulated(with_powers(), data, cohort_size=3, members=True, devices=2)
    (ids,) = history["member_ids"]
    sizes = DATA.train.sizes[ids]
    assert len(set(ids)) == 3
    assert_close(history["member_train_loss"][0], TARGETS[ids] ** 2 / 2)
    assert_close(history["member_update_norm"][0], TARGETS[ids] / 2)
    assert_close(history["member_powers"][0], sizes[:, None] ** np.arange(3))
    assert_close(state.metrics["powers"], np.average(history["member_powers"][0], 0, sizes))
    assert history["member_replied"].all()


def test_records_are_given_on_request_and_change_nothing():
    options = {"rounds": 4, "cohort_size": 3, "faults": fj.Faults(dropouts=0.4)}
    plain, brief = simulated(algorithms.scaffold(quadratic()), **options)
    state, history = simulated(algorithms.scaffold(quadratic()), members=True, **options)
    assert_close(learned(state), learned(plain))
    assert not any(name.startswith("member_") for name in brief)
    assert history["member_replied"].sum(axis=1).tolist() == history["replies"].tolist() != [3] * 4
    assert (np.isnan(history["member_train_loss"]) == ~history["member_replied"]).all()


def test_a_member_of_several_exchanges_has_the_sum_of_its_steps_and_the_mean_of_the_rest():
    algorithm = algorithms.hierarchical(quadratic(), 0.5, edges=4, edge_rounds=2)
    _, history = simulated(algorithm, members=True)
    assert history["member_steps"].tolist() == [[2] * 4]
    assert_close(history["member_update_norm"][0], TARGETS[history["member_ids"][0]] * (1 / 2 + 1 / 4) / 2)


def test_stages_with_other_cohorts_share_one_history():
    everyone = fj.averaging(quadratic()).extend(sampler=fj.samplers.everyone()).build("all")
    pair = fj.averaging(quadratic()).extend(sampler=fj.Sampler("pair", lambda _: jnp.arange(2), size=lambda _: 2))
    _, history = simulated(
        fj.staged("both", [fj.Stage(everyone, 1), fj.Stage(pair.build("two"))]), rounds=2, members=True
    )
    assert history["member_ids"].tolist() == [[0, 1, 2, 3], [0, 1, -1, -1]]


@pytest.mark.parametrize(("unit", "steps"), [("steps", [3, 1, 2, 1]), ("epochs", [3, 2, 2, 2])])
def test_each_client_does_its_own_work(unit, steps):
    algorithm = algorithms.fedavg(quadratic(), 0.5, weighting="uniform")
    state, history = simulated(algorithm, batch_size=2, members=True, **{unit: [3, 1, 2, 1]})
    assert history["member_steps"][0][np.argsort(history["member_ids"][0])].tolist() == steps
    assert_close(state.params, np.mean(TARGETS * (1 - 0.5 ** np.array(steps))))


def test_each_client_has_its_own_rate_which_decays():
    rates = np.array([0.1, 0.2, 0.3, 0.4])
    algorithm = algorithms.fedavg(quadratic(), rates, learning_rate_decay=0.5, weighting="uniform")
    first = np.mean(rates * TARGETS)
    assert_close(play(algorithm, DATA, [range(4), [2]]).params, first + 0.15 * (10 - first))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (algorithms.fedavg, {"steps": [1, 2]}, "one for each of the 4 clients"),
        (algorithms.fedavg, {"epochs": [1, 0, 1, 1]}, "at least 1"),
        (algorithms.fedavg, {"epochs": [1.5, 1, 1, 1]}, "whole number"),
        (lambda task: algorithms.fedavg(task, [0.1, 0.2]), {}, "2 step sizes, and 4 clients"),
        (lambda task: algorithms.fedavg(task, [0.1, -1, 0.1, 0.1]), {}, "none negative"),
        (lambda task: algorithms.qffl(task, [0.1] * 4), {}, "one for all clients"),
    ],
)
def test_work_that_does_not_fit_is_refused(build, options, message):
    with pytest.raises(fj.UsageError, match=message):
        simulated(build(quadratic()), **options)
