import gc
import subprocess
import sys
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    Awkward,
    assert_close,
    compilations,
    constant_clients,
    distance,
    labelled_clients,
    least_squares,
    play,
    quadratic,
    regression_clients,
)  # fmt: skip

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, samplers
from fedjax_lib.experiment.building.assemble import Experiment
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, Snapshot

CLIENTS = regression_clients((12, 5, 0, 9, 20))
DATA = datasets.from_clients(CLIENTS, test=CLIENTS)
FEDAVG = algorithms.fedavg(least_squares())
OPTIMISED = True  # The same bits are promised of the programs that users get.
OPTIONS = {"cohort_size": 4, "batch_size": 4, "key": KEY}


def test_it_equals_rounds_played_by_hand():
    state = FEDAVG.init(KEY, DATA)
    simulated, _ = fj.simulate(FEDAVG, state, DATA, rounds=3, **OPTIONS)
    template = fj.make_cohort(DATA, range(4), key=KEY)
    for _ in range(3):
        state = play(FEDAVG, DATA, [template.redraw(samplers.uniform(), state).clients], state, batch_size=4)
    assert_close(simulated, state)


def test_it_compiles_once_and_moves_the_data_once():
    state, _ = fj.simulate(FEDAVG, FEDAVG.init(KEY, DATA), DATA, rounds=3, **OPTIONS)
    placed = dict(DATA.placements)
    other_key = jax.random.key(1)
    with compilations() as compiled:
        state, _ = fj.simulate(FEDAVG, state, DATA, rounds=3, **{**OPTIONS, "key": other_key})
    assert compiled == []
    assert all(DATA.placements[where] is copy for where, copy in placed.items())
    assert len(state.params.devices()) == 4


def test_pieces_give_the_bits_of_the_whole_and_seeds_matter():
    data = datasets.from_clients(labelled_clients((9, 4, 14, 6, 3)))
    algorithm = algorithms.scaffold(
        fj.classification(Awkward()), lambda t: 0.1 / (1 + t), server_optimizer="adam", server_learning_rate=0.01
    )
    start, options = algorithm.init(KEY, data), {**OPTIONS, "faults": fj.Faults(0.2, 0.3)}
    whole, _ = fj.simulate(algorithm, start, data, rounds=4, **options)
    state = start
    for _ in range(4):
        state, _ = fj.simulate(algorithm, state, data, rounds=1, **options)
    chex.assert_trees_all_equal(state, whole)
    other, _ = fj.simulate(algorithm, start, data, rounds=4, **{**options, "key": jax.random.PRNGKey(1)})
    assert distance(other.params, whole.params) > 1e-3


@pytest.mark.parametrize("devices", [1, 4])
def test_the_state_stays_usable_unless_donated(devices):
    given = jnp.ones(3)
    start, _ = fj.simulate(
        FEDAVG, FEDAVG.init(KEY, DATA, params=given), DATA, rounds=3, devices=devices, donate=True, **OPTIONS
    )
    fj.simulate(FEDAVG, start, DATA, rounds=3, devices=devices, **OPTIONS)
    assert not start.params.is_deleted()
    fj.simulate(FEDAVG, start, DATA, rounds=3, devices=devices, donate=True, **OPTIONS)
    assert start.params.is_deleted()
    assert not given.is_deleted()


def test_a_state_moves_freely_between_device_counts_and_hand_made_cohorts():
    state = FEDAVG.init(KEY, DATA)
    for devices in (4, 1, 2):
        state, _ = fj.simulate(FEDAVG, state, DATA, rounds=3, devices=devices, **OPTIONS)
        state = play(FEDAVG, DATA, [[0, 1]], state)
    assert state.round == 12


def test_evaluation_joins_the_history_and_changes_no_draw():
    start = FEDAVG.init(KEY, DATA)
    state, history = fj.simulate(FEDAVG, start, DATA, rounds=4, eval_every=2, **OPTIONS)
    assert_close(state, fj.simulate(FEDAVG, start, DATA, rounds=4, **OPTIONS)[0])
    assert list(np.isnan(history["global_loss"])) == [True, False, True, False]
    assert_close(history["global_loss"][-1], fj.evaluate(FEDAVG, state, DATA, key=KEY)["global_loss"])


def test_zero_rounds_change_nothing():
    start = FEDAVG.init(KEY, DATA)
    state, history = fj.simulate(FEDAVG, start, DATA, rounds=0, max_rounds=3, **OPTIONS)
    chex.assert_trees_all_equal(state, start)
    assert len(history["train_loss"]) == 0


def test_a_cohort_larger_than_the_population_is_refused():
    with pytest.raises(fj.UsageError, match="cohort of 6 cannot be drawn from 5 clients"):
        fj.simulate(FEDAVG, FEDAVG.init(KEY, DATA), DATA, rounds=1, cohort_size=6, key=KEY)


def test_a_state_for_other_clients_is_refused():
    scaffold = algorithms.scaffold(quadratic())
    with pytest.raises(fj.UsageError, match="made for 1 clients, and the data has 2"):
        play(scaffold, constant_clients((1, 1), (1, 1)), [[1]], scaffold.init(KEY, constant_clients((1, 1))))


def test_a_sampler_can_read_the_state_repeat_clients_and_leave_places_empty():
    def draw(sampling):
        return fj.Draw(jnp.array([1, 1, 0]), jnp.arange(3) <= sampling.state.round)

    sampler, data = (
        fj.Sampler("growing", draw, size=lambda clients: 3, repeats=True),
        constant_clients((1, 6), (1, 3)),
    )
    algorithm = algorithms.fedavg(quadratic(), 1.0)
    state, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=3, sampler=sampler, key=KEY)
    assert list(history["replies"]) == [1, 2, 3]
    assert_close(state.params, 4)
    scaffold = algorithms.scaffold(quadratic())
    with pytest.raises(fj.UsageError, match="none may appear twice"):
        fj.simulate(scaffold, scaffold.init(KEY, data), data, rounds=1, sampler=sampler, key=KEY)


def test_a_method_that_owns_its_sampler_refuses_any_other():
    algorithm = fj.averaging(least_squares()).extend(sampler=samplers.everyone()).build("all_hands")
    state = algorithm.init(KEY, DATA)
    assert fj.simulate(algorithm, state, DATA, rounds=1, key=KEY)[1]["replies"] == 4
    assert play(algorithm, DATA, [range(5)]).round == 1
    with pytest.raises(fj.UsageError, match="only with its own sampler"):
        fj.simulate(algorithm, state, DATA, rounds=1, sampler=samplers.uniform(), key=KEY)
    with pytest.raises(fj.UsageError, match="draws 5 clients, not 2"):
        fj.simulate(algorithm, state, DATA, rounds=1, cohort_size=2, key=KEY)
    with pytest.raises(fj.UsageError, match="drawn by 'hand'"):
        play(algorithm, DATA, [[0, 1]])


def test_stages_change_shapes_and_resume_from_a_checkpoint(tmp_path):
    """A scalar is learned, becomes a vector whose length it decides, and is then personalised."""
    data = constant_clients((2, 3), (2, 3))
    wide = fj.Task(lambda key, batch: jnp.zeros(1), lambda w, batch, key: (w.sum() - batch["y"]) ** 2 / 2)
    second = algorithms.fedavg(wide, 0.1)

    def widen(state, data, key):
        return second.init(key, data).replace(params=jnp.zeros(1 + round(float(state.params))))

    algorithm = fj.staged(
        "grow", [fj.Stage(algorithms.fedavg(quadratic(), 1.0), rounds=2), fj.Stage(second, enter=widen)]
    )
    start = algorithm.init(KEY, data)
    whole, history = fj.simulate(algorithm, start, data, rounds=4, key=KEY, max_rounds=4)
    assert (whole.stage, list(history["round"])) == (1, [1, 2, 3, 4])
    assert_close(algorithm.global_model(whole), np.full(4, 0.3 + 0.18))
    checkpoints = Checkpoints(tmp_path, Experiment(validate(Request({}, {})), algorithm, data))
    for played in (2, 3):
        checkpoints.save(Snapshot(fj.simulate(algorithm, start, data, rounds=played, key=KEY, max_rounds=4)[0], {}))
        restored = checkpoints.load(played, start).state
        chex.assert_trees_all_equal(
            fj.simulate(algorithm, restored, data, rounds=4 - played, key=KEY, max_rounds=4)[0], whole
        )


def test_a_stage_starts_from_the_global_model_before_it():
    data, task = constant_clients((1, 2), (1, 4)), quadratic()
    algorithm = fj.staged(
        "warm", [fj.Stage(algorithms.fedavg(task, 1.0), rounds=1), fj.Stage(algorithms.ditto(task, 0.5))]
    )
    state, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, rounds=2, key=KEY)
    assert_close(algorithm.client_model(state, 1, data, KEY), 3.5)
    assert list(np.isnan(history["personal_train_loss"])) == [True, False]
    assert algorithm.step(algorithm.local_init(state, 0, KEY), {"y": jnp.ones(1)}).local.params == 2


def test_compiled_programs_are_freed_with_their_algorithm():
    algorithm = algorithms.fedavg(least_squares())
    fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, rounds=3, **OPTIONS)
    watched = weakref.ref(algorithm)
    del algorithm
    gc.collect()
    assert watched() is None


def test_importing_makes_no_array_and_changes_no_setting(tmp_path):
    script = """
import jax, pkgutil, importlib
before = dict(jax.config.values)
import fedjax_lib as fj
for package in (fj, fj.algorithms, fj.datasets):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
assert {name: jax.config.values[name] for name in before} == before
print(fj.use_all_cores(3))  # It would raise had any array been made.
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout == "3\n", result.stderr
