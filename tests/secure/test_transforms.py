"""The protocols inside a round."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    assert_close,
    compilations,
    constant_clients,
    learned,
    least_squares,
    play,
    quadratic,
    regression_clients,
)

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, datasets, secure
from fedjax_lib.core.exchange.uplink import Position
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate

STAGES = {
    "plain": list,
    "compiled": lambda: [secure.secagg(0.5)],
    "pairwise": lambda: [secure.secagg(0.5, compiled=False)],
    "turbo": lambda: [secure.turbo_aggregate(group_size=6)],
    "paillier": lambda: [secure.paillier(256, allow_small_key=True)],
    "curve": lambda: [secure.dtahe("curve", 0.5)],
    "lattice": lambda: [secure.dtahe("lattice", 0.5)],
}
PROTOCOLS = list(STAGES)[1:]

# Client 2 is empty, client 4 replies with NaN, and the cohort's last place holds nobody.
CLIENTS = regression_clients((12, 5, 0, 9, 7, 20, 4))
CLIENTS[4]["y"][0] = np.nan
DATA, PRESENT = datasets.from_clients(CLIENTS), np.arange(7) < 6


def with_statistics(uplink):
    """FedAvg that also sums a count and a total, both far beyond the clip."""
    base = fj.averaging(least_squares(), 0.1, uplink=uplink)

    def reply(local, client):
        reply, memory = base.reply(local, client)
        return reply.replace(statistics=(1001 * client.size, 1e3 * client.size)), memory

    def server_update(state, inbox):
        return base.server_update(state, inbox).with_server(sums=inbox.combined.statistics)

    hooks = {"reply": reply, "server_update": server_update, "uploads": (fj.Role.STATISTICS,)}
    return base.extend(server_state={"sums": lambda setup: (0, 0.0)}, **hooks).build("with_statistics")


def cohort_of(seed, dropouts=0.5, present=PRESENT, devices=1):
    faults = fj.Faults(dropouts=jnp.float32(dropouts))
    cohort = fj.make_cohort(DATA, range(7), key=jax.random.key(seed), faults=faults, devices=devices)
    return cohort.replace(present=jnp.asarray(present))


@functools.cache
def answers_by_seed():
    """Which of the five clients who are asked answer."""
    cohort = cohort_of(0)
    rolls = jax.jit(jax.vmap(lambda seed: cohort.replace(key=jax.random.key(seed)).participation(0).responds))(
        np.arange(300)
    )
    return np.asarray(rolls)[:, [0, 1, 3, 4, 5]].tolist()


@functools.cache
def round_of(name):
    algorithm = with_statistics(STAGES[name]())
    return functools.partial(jax.jit(algorithm.round), algorithm.init(KEY, DATA))


@functools.cache
def after(name, answers=(1, 0, 1, 1, 1), devices=1):
    return jax.device_get(round_of(name)(cohort_of(answers_by_seed().index(list(answers)), devices=devices)))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_round_is_fedavg_over_the_survivors_despite_dropouts_empty_clients_and_nan(name):
    state, plain = after(name), after("plain")
    assert [state.metrics[each] for each in ("replies", "dropouts", "rejected", "applied")] == [3, 1, 1, True]
    assert np.abs(plain.params).min() > 1e-3
    np.testing.assert_allclose(state.params, plain.params, rtol=0, atol=3 * 2**-16 * 20 / 41)
    assert state.server["sums"] == (1001 * 41, 1e3 * 41)
    np.testing.assert_array_equal(state.params, after("compiled").params)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_four_devices_give_the_same_bits_as_one(name):
    one, four = after(name), after(name, devices=4)
    assert_close(learned(four), learned(one), 0)
    assert_close(four.metrics, one.metrics, 1e-6)


@pytest.mark.parametrize("name", [name for name in PROTOCOLS if name != "paillier"])
def test_too_many_dropouts_abort_the_round_and_change_nothing(name):
    state = after(name, (1, 0, 0, 0, 0))
    assert [state.metrics[each] for each in ("replies", "aborted", "applied", "diverged")] == [1, 1, False, False]
    assert not state.params.any()


@pytest.mark.parametrize("name", PROTOCOLS)
def test_an_empty_cohort_is_no_abort_and_sends_nothing(name):
    after(name)
    cohort = cohort_of(0, present=np.zeros(7, bool))
    with compilations() as names:
        state = round_of(name)(cohort)
    assert not names
    assert [int(state.metrics[each]) for each in ("aborted", "bytes_up", "bytes_down")] == [0, 0, 0]
    assert_close(state.params, np.zeros(3), 0)


def test_the_compiled_stage_has_the_protocols_bits_aborts_and_traffic():
    aborts = []
    for seed in range(12):
        compiled, real = (round_of(name)(cohort_of(seed)) for name in ("compiled", "pairwise"))
        assert_close((learned(compiled), compiled.metrics), (learned(real), real.metrics), 0)
        aborts.append(bool(real.metrics["aborted"]))
    assert set(aborts) == {False, True}


def test_paillier_counts_its_real_traffic():
    words, slots = 3 + 1 + 2 + 4 + 4, 255 // (21 + 3)  # The delta, its carries, the count, the total and the weight.
    ciphertexts, metrics = -(-words // slots) * 64, after("paillier").metrics
    assert int(metrics["bytes_up"]) == 32 + 4 * ciphertexts + 8 * words
    assert int(metrics["bytes_down"]) == 5 * (12 + 32) + ciphertexts


def test_control_variates_model_state_and_counters_pass():
    def loss(model, batch, key):
        w, state = model
        state = {"variance": 1e4 * jnp.mean(batch["y"], where=batch["mask"]), "calls": state["calls"] + 1}
        return fj.Forward((w - batch["y"][:, None]).sum(axis=1) ** 2 / 2, state)

    task = fj.Task(lambda key, batch: (jnp.zeros(1), {"variance": 0.0, "calls": 0}), loss, layout=fj.PARAMS_AND_STATE)
    algorithm = algorithms.scaffold(task, 0.5, uplink=[secure.secagg()])
    state = play(algorithm, constant_clients((2, 1), (2, 3)), [[0, 1]], steps=12)
    moved = 2 * (1 - 0.5**12)
    assert_close((state.params, state.server["control"]), (np.array([moved]), np.array([-moved / 6])), 2**-16)
    assert state.model_state == {"variance": 2e4, "calls": 12}


def test_an_earlier_stage_gets_its_notes_and_a_bound_on_the_rounding_even_from_nobody():
    def pack(upload, client):
        return upload.replace(weight=jnp.ones(()), heaviest=1, notes={"bit": jnp.float32(0.5)})

    def unpack(arrivals):
        seen = {"bits": arrivals.notes["bit"], "rounding": arrivals.rounding, "weight": arrivals.weight}
        return arrivals.replace(metrics=arrivals.metrics | seen)

    spy = fj.Uplink("spy", position=Position.CLIP, pack=pack, unpack=unpack, metrics=("bits", "rounding", "weight"))
    algorithm = algorithms.fedavg(least_squares(), 0.1, uplink=[secure.secagg(), spy])
    for present, count in ((PRESENT, 4), (np.zeros(7, bool), 0)):
        metrics = jax.jit(algorithm.round)(algorithm.init(KEY, DATA), cohort_of(0, 0, present)).metrics
        assert (metrics["bits"], metrics["weight"]) == (count / 2, count)
        assert metrics["rounding"] == pytest.approx(2**-16 * 3**0.5)


@pytest.mark.parametrize("name", ["compiled", "pairwise", "turbo", "paillier"])
def test_large_changes_arrive_whole_and_only_they_cost_a_second_sum(name):
    algorithm = algorithms.fedavg(quadratic(), 1.0, uplink=STAGES[name]())
    plain, play_round, sent = algorithms.fedavg(quadratic(), 1.0), jax.jit(algorithm.round), []
    for size in (0.01, 1e4):
        data = constant_clients(*[(2, size * target) for target in (1, -2, 3, 4)])
        state = play_round(algorithm.init(KEY, data), fj.make_cohort(data, range(4), key=KEY))
        np.testing.assert_allclose(state.params, play(plain, data, [range(4)]).params, rtol=1e-6, atol=1e-4)
        sent.append(int(state.metrics["bytes_up"]))
    assert sent[0] < sent[1]


def test_a_traced_clip_bounds_the_delta_and_what_it_cuts_is_reported():
    data = constant_clients((1, 5))

    def run(clip):
        state = play(
            algorithms.fedavg(quadratic(), 1.0, uplink=[secure.secagg(clip=clip, compiled=False)]), data, [[0]]
        )
        return state.params, state.metrics["out_of_range"]

    assert_close(jax.jit(jax.vmap(run))(jnp.array([2.0, 8.0])), (np.array([2, 5]), np.array([1, 0])))


@pytest.mark.parametrize("name", secure.STAGES)
def test_unsound_combinations_are_refused_with_the_reason(name):
    stage = secure.STAGES[name]()
    for options, message in [
        ({"aggregator": aggregators.median(), "uplink": [stage]}, "median reads them one by one"),
        ({"uplink": [stage, fj.Uplink("top_k", position=Position.COMPRESS)]}, "would undo top_k"),
        ({"uplink": [stage, fj.Uplink("audit", needs_rows=True)]}, "audit reads them one by one"),
        ({"uplink": [stage, secure.secagg()]}, "each transform once|one transform that masks at most"),
    ]:
        with pytest.raises(fj.UsageError, match=message):
            algorithms.fedavg(quadratic(), **options)
    with pytest.raises(fj.UsageError, match="mine reads them one by one"):
        fj.averaging(quadratic()).extend(channel=fj.Channel(uplink=[stage]).keeping()).build("mine")


@pytest.mark.parametrize(
    ("stage", "places", "message"),
    [
        (secure.secagg, 4096, "bits to 19 or fewer"),
        (secure.turbo_aggregate, 2048, "bits to 19 or fewer"),
        (lambda: secure.dtahe("curve"), 33, "bits to 19 or fewer"),
        (secure.dtahe, 192, "threshold comes to 129"),
    ],
)
def test_the_first_cohort_that_is_too_large_is_refused(stage, places, message):
    algorithm, data = algorithms.fedavg(quadratic(), uplink=[stage()]), constant_clients((1, 1))
    state = algorithm.init(KEY, data)
    fits, too_large = (fj.make_cohort(data, [0] * size, key=KEY) for size in (places - 1, places))
    jax.eval_shape(algorithm.round, state, fits)
    with pytest.raises(fj.UsageError, match=message):
        jax.eval_shape(algorithm.round, state, too_large)


@pytest.mark.parametrize(
    "settings",
    [
        ["secure.name=secagg", "secure.threshold=1"],
        ["secure.name=secagg", "secure.bits=25"],
        ["secure.name=turbo_aggregate", "secure.group_size=1"],
        ["secure.name=paillier", "secure.key_bits=512"],
        ["secure.name=dtahe", "secure.clip=0"],
    ],
)
def test_a_bad_setting_is_refused_by_its_key(settings):
    with pytest.raises(fj.UsageError, match=settings[1].partition("=")[0] + " must be"):
        assemble(validate(Request.parse(settings)))
