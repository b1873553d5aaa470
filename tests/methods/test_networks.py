"""The meter, the models of devices, and the links that lose uploads."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, labelled_clients, learned, play, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, compression, datasets, models, networks, privacy, secure
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.networks.devices import durations, slowness
from fedjax_lib.networks.links import Passage, losing
from fedjax_lib.networks.meter import load_of
from fedjax_lib.secure import pairwise

DATA = constant_clients((2, 1.0), (6, 3.0), (0, 0.0), (4, -2.0))
EVERYONE = [0, 1, 2, 3]
# A second for an example, or for a byte down; two for a byte up.
EVEN = networks.mobile(1.0, download_rate=8.0, upload_rate=4.0, latency=0.5, compute_power=3.0, spread=0.0)


def cost_of(state):
    return float(state.metrics["seconds"]), float(state.metrics["joules"])


def experiment(*words):
    return assemble(validate(Request.parse(["model.name=linear", "execution.devices=1", *words])))


def passages(stage, clients, draws=4000, size=3000, places=10, steps=5):
    """What a link makes of many uploads of each of `clients`: whether they arrive, their bytes and their change."""

    def cross(client, key):
        packet = fj.Upload({fj.Role.DELTA: jnp.ones(())}, 1.0, 1.0, places=places, size=size)
        packet = stage.pack(packet, fj.Client(client, key, 0, {}, DATA, fj.Work(steps=5), steps))
        return ~packet.lost, packet.size, packet.payload[fj.Role.DELTA]

    def all_draws(client):
        return jax.vmap(cross, (None, 0))(client, jax.random.split(KEY, draws))

    return jax.device_get(jax.jit(jax.vmap(all_draws))(jnp.array(clients)))


def test_a_round_costs_its_slowest_member_and_changes_nothing_else():
    plain = algorithms.scaffold(quadratic())
    state, expected = (
        play(each, DATA, [EVERYONE], batch_size=4, epochs=2) for each in (networks.metered(plain, EVEN), plain)
    )
    chex.assert_trees_all_equal(learned(state), learned(expected))
    # Two floats travel each way, and the three clients go through 4, 12 and 8 examples.
    assert cost_of(state) == (8 + 12 + 16 + 1, 3 * (8 + 16) + 3 * 24)


def test_drop_outs_cost_their_download_and_the_counted_steps_prevail():
    cohort = fj.make_cohort(DATA, EVERYONE, key=KEY, batch_size=2, faults=fj.Faults(dropouts=1.0))

    @partial(jax.jit, static_argnums=(2, 3))
    def cost(cohort, steps, down, up):
        counts = {"steps": steps, "bytes_down": fj.ByteCount.of(1, down), "bytes_up": fj.ByteCount.of(1, up)}
        return EVEN.cost(load_of(cohort, 0, counts))

    assert cost(cohort, 0, 12, 0) == (4.5, 12)
    assert cost(cohort.replace(faults=None), 12, 0, 0) == (12, 3 * 24)  # Twice the 6 steps that were planned.


def test_devices_keep_their_speeds_and_turns_are_heavy_tailed():
    clients = jnp.arange(20_000)
    factors = np.asarray(jax.jit(slowness)(clients, 0.7, 0))
    np.testing.assert_allclose(np.log(factors).std(axis=1), 0.7, rtol=0.03)
    assert abs(np.corrcoef(np.log(factors))[0, 1]) < 0.03
    assert_close(jax.jit(slowness)(clients[::-1], 0.7, 0)[:, ::-1], factors)
    assert not np.allclose(jax.jit(slowness)(clients, 0.7, 1), factors)

    def turns_and_cost(cohort):
        load = load_of(cohort, 0, dict.fromkeys(["bytes_down", "bytes_up"], fj.ByteCount.of(0, 0)))
        return durations(cohort.clients, load.keys, 0.7, 0), networks.heavy_tailed(2.0, spread=0.7, power=3.0).cost(
            load
        )

    data = datasets.from_flat({"y": np.zeros(19_999, np.float32)}, [1] * 19_999 + [0])
    turns, cost = jax.jit(turns_and_cost)(fj.make_cohort(data, np.arange(20_000), key=KEY))
    noise = np.asarray(turns) / factors[0]
    np.testing.assert_allclose([noise.mean(), noise.std(), np.median(noise)], [1, 1, np.log(2)], rtol=0.04)
    np.testing.assert_allclose(cost, (2 * turns[:-1].max(), 6 * turns[:-1].sum()), rtol=1e-5)


@pytest.mark.slow
def test_the_meter_stays_through_variation_and_compression_lowers_it():
    def halved(method):
        return method.extend(channel=fj.Channel(uplink=[compression.half()]))

    algorithm = fj.measuring_drift(networks.metered(algorithms.fedavg(quadratic()), EVEN).varied(halved))
    state = play(algorithm, DATA, [EVERYONE])
    assert cost_of(state) == (4 + 6 + 4 + 1, 3 * (4 + 4) + 3 * 12)
    assert state.metrics["client_drift"] > 0


@pytest.mark.slow
def test_every_stage_is_metered_however_it_is_entered():
    first, second = algorithms.fedavg(quadratic()), algorithms.scaffold(quadratic())
    entered = fj.Stage(first, enter=lambda state, data, key: first.init(key, data, state.params))
    algorithm = networks.metered(fj.staged("three", [fj.Stage(first, 1), fj.Stage(second, 1), entered]), EVEN)
    _, history = fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, rounds=3, key=KEY, devices=1)
    assert list(history["seconds"]) == [19, 31, 19]


@pytest.mark.slow
def test_mixed_architectures_are_metered_and_lose_uploads():
    tasks = [fj.classification(models.MLP(3, hidden=hidden)) for hidden in [(4,), (5, 4)]]
    algorithm = networks.metered(algorithms.fedproto(tasks, uplink=[networks.erasures([1.0, 1.0, 0.0])]), EVEN)
    metrics = play(algorithm, datasets.from_clients(labelled_clients([4, 5, 6])), [[0, 1, 2]]).metrics
    assert (metrics["lost"], metrics["replies"]) == (2, 1)
    assert_close(metrics["joules"], 3 * 15 + int(metrics["bytes_down"]) + 2 * int(metrics["bytes_up"]))


def test_a_second_clock_is_refused():
    plain = algorithms.fedavg(quadratic())
    for clocked in networks.metered(plain, EVEN), plain.varied(lambda method: method.extend(metrics=("seconds",))):
        with pytest.raises(fj.UsageError, match="own clock"):
            networks.metered(clocked, EVEN)
    hidden = dataclasses.replace(networks.metered(plain, EVEN), round=plain.round)
    with pytest.raises(fj.UsageError, match="own clock"):
        jax.eval_shape(lambda: networks.metered(hidden, EVEN).init(KEY, DATA))


def test_a_lost_upload_costs_its_bytes_and_its_client_keeps_its_state():
    link = networks.erasures([0.0, 1.0, 0.0, 0.0])
    state = play(networks.metered(algorithms.scaffold(quadratic(), 0.1, uplink=[link]), EVEN), DATA, [EVERYONE])
    assert_close(state.params, 0.1 * (1 - 2) / 2)
    assert_close(state.clients["control"], np.array([-1, 0, 0, 2]))
    assert_close(state.server["control"], (-1 + 2) / 3)
    assert [int(state.metrics[name]) for name in ("replies", "lost", "rejected", "bytes_up")] == [2, 1, 0, 24]
    assert cost_of(state) == (8 + 6 + 16 + 1, 3 * (8 + 16) + 3 * 12)


@pytest.mark.parametrize("aggregation", ["received_mean", "inverse_probability"])
def test_only_inverse_probabilities_are_unbiased_over_all_arrival_patterns(aggregation):
    chances, shares, changes = np.array([0.9, 0.3, 1.0, 0.6]), np.array([2, 6, 0, 4]) / 12, np.array([1, 3, 0, -2]) / 10
    patterns = np.arange(16)[:, None] >> np.arange(4) & 1 == 1

    def after(pattern):
        link = losing(
            "fated", lambda _, client: Passage(pattern[client.id], jnp.array(chances)[client.id]), aggregation
        )
        state = play(algorithms.fedavg(quadratic(), 0.1, uplink=[link]), DATA, [EVERYONE])
        return state.params, state.metrics["applied"], state.metrics["diverged"]

    steps, applied, diverged = jax.jit(lambda patterns: jax.lax.map(after, patterns))(patterns)
    assert list(applied) == list(patterns @ shares > 0)
    assert not diverged.any()
    mean = np.where(patterns, chances, 1 - chances).prod(axis=1) @ steps
    assert np.isclose(mean, shares @ changes, atol=1e-6) == (aggregation == "inverse_probability")
    if aggregation == "received_mean":
        assert_close(steps, patterns @ (shares * changes) / np.maximum(patterns @ shares, 1e-9))


def test_erasures_follow_each_clients_rate():
    arrives, _, change = passages(networks.erasures([0.1, 0.5, 0.0, 0.9], "inverse_probability"), EVERYONE)
    np.testing.assert_allclose(arrives.mean(axis=1), [0.9, 0.5, 1, 0.1], atol=0.025)
    assert_close(change[:, 0], 1 / np.array([0.9, 0.5, 1, 0.1]))


def test_packets_are_sent_again_and_every_try_counts():
    arrives, size, change = passages(networks.packets(0.4, "inverse_probability", tries=3, packet_bytes=700), [0])
    chance = (1 - 0.4**3) ** 5
    np.testing.assert_allclose([arrives.mean(), size.mean()], [chance, 3000 * (1 + 0.4 + 0.16)], rtol=0.03)
    assert (size.min(), size.max() <= 9000) == (3000, True)
    assert_close(change[0, 0], 1 / chance)


def test_fading_and_the_deadline_follow_the_formulas():
    network = networks.rayleigh(power=0.02, slack=0.1, aggregation="inverse_probability")
    distances = np.asarray(jax.jit(network.cell.distances)(jnp.arange(4)), float)
    assert 50 < distances.min() < distances.max() < 250
    ready, link = 1 - np.exp(-10 * (0.1 + 2 * 0.01)), np.exp(-3 * 1e6 * 4e-21 / (0.02 * 1e-4 * distances**-3.5))
    arrives, size, change = passages(network.link, EVERYONE, steps=3)
    np.testing.assert_allclose(arrives.mean(axis=1), ready * link, atol=0.025)
    np.testing.assert_allclose(size.mean(axis=1), ready * 3000, rtol=0.03)
    np.testing.assert_allclose(change[:, 0], 1 / (ready * link), rtol=1e-4)


@pytest.mark.slow
def test_secure_aggregation_treats_a_lost_upload_as_a_drop_out():
    def after(rates, threshold):
        uplink = [networks.erasures(rates), secure.secagg(threshold)]
        return play(algorithms.fedavg(quadratic(), 0.1, uplink=uplink), DATA, [EVERYONE])

    one, after = jnp.array([0.0, 1, 0, 0]), jax.jit(after)
    survived, aborted, whole = after(one, 0.5), after(one, 0.9), after(0 * one, 0.9)
    assert_close(survived.params, 0.1 * (2 - 8) / 6, 1e-4)
    assert (aborted.params, aborted.metrics["aborted"], whole.metrics["aborted"]) == (0, 1, 0)
    # The client has sent its masked input, and only the shares that it would reveal afterwards are missing.
    assert int(whole.metrics["bytes_up"]) - int(survived.metrics["bytes_up"]) == 3 * pairwise._SHARE_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", [privacy.central, privacy.local])
def test_a_lost_upload_is_charged_to_the_privacy_budget(mechanism):
    @jax.jit
    def after(rate):
        uplink = [mechanism(clip=1.0, noise_multiplier=1.0), networks.erasures(rate)]
        return play(algorithms.fedavg(quadratic(), 0.1, uplink=uplink), DATA, [EVERYONE])

    lost, whole = after(1.0), after(0.0)
    chex.assert_trees_all_equal(lost.server["uplink"], whole.server["uplink"])
    assert (lost.metrics["lost"], lost.metrics["applied"]) == (3, mechanism is privacy.central)
    assert lost.params != whole.params


UNBIASED = networks.erasures(0.1, "inverse_probability")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda task: networks.erasures(1.5), "loss_rate must"),
        (lambda task: networks.erasures([0.1, -0.1]), "loss_rate must"),
        (lambda task: networks.erasures(0.1, "mean"), "aggregation"),
        (lambda task: networks.erasures([0.1, 0.99], "inverse_probability"), "at least 0.05"),
        (lambda task: passages(networks.erasures([0.1, 0.2]), [0]), "2 chances for 4 clients"),
        (lambda task: passages(networks.packets(0.9, "inverse_probability", tries=1), [0]), "at least 0.05"),
        (lambda task: passages(networks.rayleigh(power=1e-3, aggregation="inverse_probability").link, [0]), "0.05"),
        (lambda task: networks.packets(tries=0), "tries"),
        (lambda task: networks.mobile(upload_rate=0), "upload_rate"),
        (lambda task: networks.heavy_tailed(spread=-1), "spread"),
        (lambda task: networks.rayleigh(nearest=300), "nearest"),
        (lambda task: networks.metered(algorithms.fedavg(task), "mobile"), "network must"),
        (lambda task: networks.metered(algorithms.fedavg(task), networks.rayleigh()), r"uplink=\[network.link\]"),
        (lambda task: algorithms.fedavg(task, uplink=[networks.erasures(), networks.packets()]), "one link"),
        (lambda task: algorithms.fedavg(task, uplink=[networks.erasures(), secure.turbo_aggregate()]), "on the host"),
        (lambda task: algorithms.scaffold(task, uplink=[UNBIASED]), "keep state"),
        (lambda task: algorithms.fedavg(task, uplink=[UNBIASED], aggregator=aggregators.median()), "one by one"),
        (lambda task: algorithms.fedavg(task, uplink=[UNBIASED, secure.secagg()]), "bounds of secagg"),
        (lambda task: algorithms.dp_fedavg(task, uplink=[UNBIASED]), "bounds of central_dp"),
        (lambda task: experiment("algorithm.name=local", "network.name=rayleigh"), "network.name must be 'none'"),
        (lambda task: experiment("network.name=mobile", "network.latency=-1"), "network.latency must"),
    ],
)
def test_unsound_settings_are_refused(build, message):
    with pytest.raises(fj.UsageError, match=message):
        build(quadratic())


@pytest.mark.slow
def test_a_config_names_a_network_and_a_link():
    run = experiment("network.name=mobile", "link.name=erasures", "link.loss_rate=0.5", "seed=3")
    _, history = run.play(run.init(), 2)
    assert run.config.network.seed == 3
    assert (history["lost"] + history["replies"] == 10).all()
    assert min(history[name].min() for name in ("lost", "seconds", "joules")) > 0
