"""Clients of different architectures and precisions."""

import tomllib

import chex
import jax
import numpy as np
import pytest
from problems import KEY, assert_close, distance, labelled_clients, learned, play
from two_layers import CLIENTS, DATA, SIZES, average, first_weights, logits_of, sgd_step, two_layers

import fedjax_lib as fj
from fedjax_lib import algorithms
from fedjax_lib.core.transforms.quantised_weights import round_weights
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import to_toml, validate
from fedjax_lib.experiment.stored.checkpoints import Checkpoints, Snapshot

RATE, WIDTHS = 0.3, (2, 5)


def separately(tasks, **options):
    methods = [fj.averaging(task, RATE, **options) for task in tasks]
    return fj.mixed("separately", methods)


@pytest.fixture(scope="module")
def algorithm():
    return separately([two_layers(width) for width in WIDTHS])


@pytest.fixture(scope="module")
def state(algorithm):
    return play(algorithm, DATA, [[0, 1, 2]])


def test_each_architecture_is_trained_by_its_own_clients_and_counted_by_its_own_size(state):
    narrow = average([sgd_step(first_weights(2), CLIENTS[k], RATE) for k in (0, 2)], SIZES[[0, 2]])
    assert_close(state.params, (narrow, sgd_step(first_weights(5), CLIENTS[1], RATE)))
    assert int(state.metrics["bytes_down"]) == int(state.metrics["bytes_up"]) == 4 * 7 * (2 + 5 + 2)
    assert (state.metrics["replies"], state.metrics["steps"]) == (3, 3)


def test_each_architecture_is_scored_on_all_examples_and_each_client_with_its_own(algorithm, state):
    def accuracy(index, examples):
        return np.mean(logits_of(state.params[index], examples["x"]).argmax(axis=-1) == examples["y"])

    scores, each = fj.evaluate(algorithm, state, DATA, key=KEY), [accuracy(i, DATA.test.examples) for i in (0, 1)]
    assert each[0] != each[1]
    assert_close([scores[f"global_architecture{i}_accuracy"] for i in (0, 1)], each)
    assert_close(scores["global_accuracy"], np.mean(each))
    assert_close(scores["client_accuracy"], np.array([accuracy(k % 2, DATA.test.client(k)) for k in range(4)]))


def test_a_client_can_be_stepped_by_hand(algorithm, state):
    stepped = jax.jit(algorithm.step)(algorithm.local_init(state, 3, KEY), CLIENTS[3])
    assert_close(stepped.local.params, sgd_step(state.params[1], CLIENTS[3], RATE))


def test_a_varied_algorithm_keeps_its_architectures_and_its_servers_examples():
    original = algorithms.feddf([two_layers(2), two_layers(5)], pool=CLIENTS[0])
    varied = original.varied(lambda method: method.extend(client_state={"copy": lambda setup: setup.params["head"]}))
    state = varied.init(KEY, DATA)
    assert [table.shape for table in state.clients["copy"]] == [(4, 2, 3), (4, 5, 3)]
    assert_close(state.server["pool"]["x"], CLIENTS[0]["x"])


def test_a_client_predicts_with_its_own_architecture(algorithm, state):
    outputs = algorithm.task.predict(algorithm.client_model(state, 3, DATA, KEY), CLIENTS[3])
    assert_close(outputs, logits_of(state.params[1], CLIENTS[3]["x"]))
    with pytest.raises(fj.UsageError, match="one for each architecture"):
        algorithm.task.predict(algorithm.global_model(state), CLIENTS[3])


def test_training_can_start_from_given_weights(algorithm, state):
    chex.assert_trees_all_equal(algorithm.init(KEY, DATA, list(state.params)).params, state.params)


def test_the_quorum_counts_all_architectures_and_one_without_replies_stays_as_it_is():
    algorithm = separately([two_layers(2), two_layers(5)], server_optimizer="adam", server_learning_rate=0.1)
    start, cohort = algorithm.init(KEY, DATA), fj.make_cohort(DATA, [0, 1, 2], key=KEY, quorum=2)

    def after(state, *present):
        return jax.jit(algorithm.round)(state, cohort.replace(present=np.array(present, bool)))

    chex.assert_trees_all_equal(learned(after(start, 0, 1, 0)), learned(start))
    both = after(start, 1, 1, 0)
    assert distance(both.params[1], start.params[1]) > 0.01
    one = after(both, 1, 0, 1)
    assert distance(one.params[0], both.params[0]) > 0.01
    chex.assert_trees_all_equal(*((each.params[1], each.server["optimizer"][1]) for each in (one, both)))


def simulated(algorithm, data, **options):
    options |= {"rounds": 3, "key": KEY, "cohort_size": 3, "batch_size": 4, "eval_every": 3}
    _, history = fj.simulate(algorithm, algorithm.init(KEY, data), data, **options)
    return {name: np.nan_to_num(column) for name, column in history.items()}


@pytest.fixture(scope="module")
def unmixed():
    return simulated(algorithms.fedproto(two_layers(), RATE), DATA, devices=1)


@pytest.mark.parametrize(
    "store",
    [lambda data: data, *(pytest.param(store, marks=pytest.mark.slow) for store in (fj.on_host, fj.shard))],
    ids=["replicated", "host", "sharded"],
)
def test_copies_of_one_architecture_change_nothing_wherever_their_memory_is(unmixed, store):
    assert_close(simulated(algorithms.fedproto([two_layers()] * 2, RATE), store(DATA)), unmixed)


@pytest.mark.slow
def test_mixed_distillation_is_the_same_on_sharded_data():
    tasks, (validation,) = [two_layers(2), two_layers(5)], labelled_clients([20], seed=2)
    options = {"distillation_steps": 4, "distillation_batch_size": 8, "validate_every": 2, "drop_worst": "chance"}
    algorithm = algorithms.feddf(tasks, RATE, validation=validation, **options)
    assert_close(simulated(algorithm, fj.shard(DATA)), simulated(algorithm, DATA, devices=1), 1e-4)


def test_rounding_has_the_levels_of_its_bits_and_leaves_rounded_weights_and_vectors_alone():
    params = {"kernel": np.float32([[-3, -1.2, 0.4, 2.5, 1.9]]), "bias": np.float32([0.123])}
    for bits, kernel in {1: [-1.8, -1.8, 1.8, 1.8, 1.8], 2: [-3, -1, 1, 3, 1]}.items():
        rounded = jax.jit(round_weights, static_argnums=1)(params, bits)
        assert_close(rounded, {**params, "kernel": np.array([kernel])})
        assert_close(jax.jit(round_weights, static_argnums=1)(rounded, bits), rounded)


def test_low_precision_clients_train_straight_through_and_upload_only_their_bits():
    def binary(w):
        return {name: np.sign(leaf) * np.abs(leaf).mean() for name, leaf in w.items()}

    tasks = [fj.quantised(two_layers(5), bits=1), two_layers(5, dtype="bfloat16")]
    state, w = play(algorithms.feddf(tasks, RATE, distillation_steps=0), DATA, [[0, 1]]), first_weights(5)
    step = sgd_step(binary(w), CLIENTS[0], RATE)
    assert_close(state.params[0], binary({name: w[name] + step[name] - binary(w)[name] for name in w}))
    assert state.params[1]["head"].dtype == "float32"
    assert int(state.metrics["bytes_down"]) == 35 * 4 + 35 * 4
    assert int(state.metrics["bytes_up"]) == (3 + 4) + (2 + 4) + 35 * 4


def test_a_reply_that_an_uplink_stage_has_changed_is_counted_in_full():
    shift = fj.Uplink("shift", lambda delta, client: jax.tree.map(lambda leaf: leaf + 0.01, delta))
    algorithm = algorithms.feddf(fj.quantised(two_layers(5), bits=1), distillation_steps=0, uplink=[shift])
    assert int(play(algorithm, DATA, [[0]]).metrics["bytes_up"]) == 35 * 4


def configured(*arguments):
    return validate(Request.parse(["algorithm.name=feddf", "model.hidden=4", "partition.validation=0.1", *arguments]))


def test_a_config_lists_architectures_and_its_state_survives_a_checkpoint(tmp_path):
    config = configured('algorithm.architectures=[{}, {hidden=[3], bits=2}, {name="linear", compute_dtype="bfloat16"}]')
    experiment = assemble(config)
    assert (
        validate(Request(tomllib.loads(to_toml(experiment.config)), {})).model_dump() == experiment.config.model_dump()
    )
    state = experiment.init()
    assert [params["head"]["kernel"].shape for params in state.params] == [(4, 10), (3, 10), (64, 10)]
    checkpoints = Checkpoints(tmp_path, experiment)
    checkpoints.save(Snapshot(state, {}))
    restored = checkpoints.load(0, jax.tree.map(jax.numpy.zeros_like, state)).state
    chex.assert_trees_all_equal(learned(restored), learned(state))


@pytest.mark.parametrize(
    ("entry", "message"), [("{hiden=[3]}", "Did you mean 'model.hidden'"), ("{bits=0}", "bits must be a whole number")]
)
def test_a_bad_architecture_is_named(entry, message):
    with pytest.raises(fj.UsageError, match=f"algorithm.architectures has .*{message}"):
        assemble(configured(f"algorithm.architectures=[{entry}]"))
