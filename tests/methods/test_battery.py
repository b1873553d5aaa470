"""What every method must satisfy. Methods are found through `algorithms.__all__`, and built with their defaults."""

import dataclasses
import inspect
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, Awkward, assert_close, compilations, distance, labelled_clients, learned

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets
from fedjax_lib.experiment.assemble import Experiment
from fedjax_lib.experiment.checkpoints import Checkpoints
from fedjax_lib.experiment.config import validate
from fedjax_lib.experiment.request import Request, recipes
from fedjax_lib.experiment.settings import settings_of

SIZES = (9, 0, 4, 1, 14, 6, 0, 3)
EMPTY = [1, 6]
TASK = fj.classification(Awkward())
DATA = datasets.from_clients(labelled_clients(SIZES), test=labelled_clients((3, 2, 0, 5, 1, 4, 0, 2), seed=1))
OPTIONS = {"key": KEY, "cohort_size": 6, "batch_size": 4, "epochs": 2, "max_rounds": 6}
# The quick tier plays the methods that strain the core most; CI plays all.
QUICK = {"fedavg", "scaffold", "ditto", "pfedhn", "centralized"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.xdist_group(name), *([] if name in QUICK else [pytest.mark.slow])])
        for name in algorithms.__all__
    ],
)
def method(request):
    factory = getattr(algorithms, request.param)
    algorithm = factory(TASK)
    start = algorithm.init(KEY, DATA)

    def simulate(state, rounds, devices=1, chunk_width=1):
        return fj.simulate(algorithm, state, DATA, rounds=rounds, devices=devices, chunk_width=chunk_width, **OPTIONS)

    trained, history = simulate(start, 3)
    yield types.SimpleNamespace(**locals())
    jax.clear_caches()


def cohort_of(clients, **options):
    return fj.make_cohort(DATA, clients, key=KEY, **{"batch_size": 4, "chunk_width": 1, **options})


def test_training_moves_the_state_and_keeps_its_types(method):
    chex.assert_trees_all_equal_shapes_and_dtypes(method.start, method.trained)
    chex.assert_tree_all_finite(method.trained)
    assert distance(learned(method.start), learned(method.trained)) > 1e-3
    assert list(method.history["round"]) == [1, 2, 3]
    assert method.history["applied"].all()


def test_jit_equals_eager(method):
    cohort = cohort_of([0, 1, 2])
    eager = method.algorithm.round(method.trained, cohort)
    assert_close(jax.jit(method.algorithm.round)(method.trained, cohort), eager)


def test_nothing_compiles_twice(method):
    state = jax.jit(method.algorithm.round)(method.start, cohort_of([0, 1, 2]))
    with compilations() as compiled:
        jax.jit(method.algorithm.round)(state, cohort_of([4, 3, 5]))
        method.simulate(method.trained, 2)
    assert compiled == []


@pytest.mark.parametrize(("devices", "chunk_width"), [(4, 1), (1, 4)])
def test_devices_and_chunks_change_only_rounding(method, devices, chunk_width):
    state, history = method.simulate(method.start, 3, devices, chunk_width)
    assert_close(learned(state), learned(method.trained), 1e-4)
    assert_close(history, method.history, 1e-4)


def test_empty_clients_and_order_change_nothing(method):
    play = jax.jit(method.algorithm.round)
    assert_close(play(method.trained, cohort_of([0, 4, 1])), play(method.trained, cohort_of([6, 4, 0])))


def test_padded_rows_change_nothing(method):
    step, local = jax.jit(method.algorithm.step), method.algorithm.local_init(method.trained, 0, KEY)
    batch = {name: column[:3] for name, column in DATA.train.client(0).items()}
    junk = {"x": np.full((2, 4), 50, np.float32), "y": np.zeros(2, np.int32)}
    padded = {name: np.concatenate([batch[name], junk[name]]) for name in batch}

    def numbers(local):
        return [leaf for leaf in jax.tree.leaves(local) if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]

    stepped = numbers(step(local, batch))
    assert distance([leaf for leaf in stepped if leaf.ndim], [leaf for leaf in numbers(local) if leaf.ndim]) > 1e-4
    assert_close(numbers(step(local, {**padded, "mask": np.arange(5) < 3})), stepped)
    chex.assert_trees_all_equal(numbers(step(local, {**padded, "mask": np.zeros(5, bool)})), numbers(local))


def test_an_empty_round_is_harmless(method):
    cohort = cohort_of([0, 1, 2]).replace(clients=jnp.array([*EMPTY, 0]), present=jnp.array([True, True, False]))
    state = jax.jit(method.algorithm.round)(method.trained, cohort)
    chex.assert_trees_all_equal(learned(state), learned(method.trained))
    chex.assert_tree_all_finite(state)
    assert (state.round, state.metrics["applied"], state.metrics["diverged"]) == (4, False, False)
    assert int(state.metrics["bytes_up"]) == 0


def test_replies_that_are_not_finite_are_flagged_and_change_nothing(method):
    examples = {**DATA.train.examples, "x": np.full_like(DATA.train.examples["x"], np.nan)}
    poisoned = DATA.replace(train=DATA.train.replace(examples=examples))
    cohort = fj.make_cohort(poisoned, [0, 1, 2], key=KEY, batch_size=4, chunk_width=1)
    state = jax.jit(method.algorithm.round)(method.trained, cohort)
    chex.assert_trees_all_equal(learned(state), learned(method.trained))
    assert state.metrics["diverged"]


def test_resuming_from_a_checkpoint_is_exact(method, tmp_path):
    checkpoints = Checkpoints(tmp_path, Experiment(validate(Request({}, {})), method.algorithm, DATA))
    checkpoints.save(method.trained)
    resumed, _ = method.simulate(checkpoints.restore(method.start, pytest.fail), 1)
    chex.assert_trees_all_equal(method.simulate(resumed, 2)[0], method.simulate(method.start, 6)[0])


def test_evaluation_scores_the_model_that_each_client_uses(method):
    scores = fj.evaluate(method.algorithm, method.trained, DATA, key=KEY)
    assert ("global_loss" in scores) == (method.algorithm.global_model(method.trained) is not None)
    model = method.algorithm.client_model(method.trained, 3, DATA, KEY)
    assert_close(scores["client_loss"][3], TASK.metrics(model, DATA.test.client(3))["loss"].mean())


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_round_lowers_for_accelerators_without_the_host(method, platform):
    algorithm = method.factory(dataclasses.replace(TASK, convolution="native"))
    leaves, structure = jax.tree.flatten((method.start, cohort_of([0, 2, 3, 4, 5], devices=4, chunk_width=2)))

    @jax.jit
    def flat_round(*leaves):
        return jax.tree.leaves(algorithm.round(*structure.unflatten(leaves)))

    exported = jax.export.export(flat_round, platforms=[platform])(*leaves)
    assert (exported.platforms, exported.nr_devices) == ((platform,), 4)
    assert not any(word in exported.mlir_module() for word in ("callback", "infeed", "outfeed", "host_transfer"))


def test_every_real_hyperparameter_can_be_traced(method):
    reals = {
        name: jnp.float32(setting.default)
        for name, setting in settings_of(method.factory).items()
        if isinstance(setting.default, float)
    }

    def loss_after_training(reals):
        algorithm = method.factory(TASK, **reals)
        return fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, rounds=2, **OPTIONS)[1]["train_loss"][-1]

    assert jax.eval_shape(jax.grad(loss_after_training), reals).keys() == reals.keys()
    assert jax.eval_shape(jax.vmap(loss_after_training), jax.tree.map(lambda x: x.repeat(3), reals)).shape == (3,)


@pytest.mark.parametrize("name", algorithms.__all__)
def test_it_is_documented_has_a_recipe_and_refuses_bad_numbers(name):
    factory = getattr(algorithms, name)
    assert inspect.getdoc(factory)
    assert factory(TASK).name == name
    assert name in recipes()
    assert validate(Request.parse([name])).algorithm.name == name
    for key, setting in settings_of(factory).items():
        assert setting.help, key
        if isinstance(setting.default, float):
            for bad in (-1.0, float("nan")):
                with pytest.raises(fj.UsageError, match=key):
                    factory(TASK, **{key: bad})
