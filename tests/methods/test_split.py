import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, Awkward, assert_close, distance, labelled_clients, learned, play

import fedjax_lib as fj
from fedjax_lib import algorithms, compression, datasets, models
from fedjax_lib.algorithms.splitting.split.costs import Pricing
from fedjax_lib.algorithms.splitting.split.sections import Cutting
from fedjax_lib.algorithms.splitting.split.turns import order_of
from fedjax_lib.core.tasks.filters import as_filter

SIZES, RATE = (7, 0, 3, 5), 0.3
CLIENTS = labelled_clients(SIZES)
DATA, TASK = datasets.from_clients(CLIENTS), fj.classification(models.MLP(3, hidden=(6, 5)))
LAYERS = "Dense_0", "Dense_1", "head"


class Wire:
    """Split learning in NumPy, in which whatever passes between the parties is weighed."""

    def __init__(self, u_shaped):
        self.u_shaped, self.bytes = u_shaped, {"bytes_up": 0, "bytes_down": 0}
        self.own = ["Dense_0", "head"] if u_shaped else ["Dense_0"]

    def send(self, way, value, travels=True):
        self.bytes[f"bytes_{way}"] += 4 * travels * sum(leaf.size for leaf in jax.tree.leaves(value))
        return value

    def turn(self, model, client, steps):
        self.send("down", [model[name] for name in self.own])
        for _ in range(steps):
            model = self.step(model, client["x"], client["y"])
        self.send("up", [model[name] for name in self.own])
        return model

    def step(self, model, x, y):
        first, middle, last = (model[name] for name in LAYERS)
        a = self.send("up", np.maximum(x @ first["kernel"] + first["bias"], 0))
        b = self.send("down", np.maximum(a @ middle["kernel"] + middle["bias"], 0), self.u_shaped)
        odds = np.exp(b @ last["kernel"] + last["bias"])
        error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[self.send("up", y, not self.u_shaped)]) / len(y)
        at_b = self.send("up", error @ last["kernel"].T, self.u_shaped) * (b > 0)
        at_a = self.send("down", at_b @ middle["kernel"].T) * (a > 0)
        return {
            name: {"kernel": model[name]["kernel"] - RATE * i.T @ g, "bias": model[name]["bias"] - RATE * g.sum(axis=0)}
            for name, i, g in zip(LAYERS, (x, a, b), (at_a, at_b, error), strict=True)
        }


def costs_of(task, data, part="first:1", u_shaped=False):
    return Pricing(Cutting(task, as_filter("client_part", part), u_shaped))(data)


@pytest.mark.parametrize(
    "form", ["relay", *(pytest.param(each, marks=pytest.mark.slow) for each in ("u_shaped", "splitfed_v2"))]
)
def test_weights_and_bytes_are_those_of_the_protocol_played_by_hand(form):
    algorithm, wire = algorithms.split(TASK, RATE, form=form), Wire(form == "u_shaped")
    state, cohort = algorithm.init(KEY, DATA), fj.make_cohort(DATA, range(4), key=KEY, epochs=2)
    start = model = jax.device_get(state.params)
    order, fronts = [client for client in order_of(cohort.participation(0)).tolist() if SIZES[client]], []
    for client in order:
        model = wire.turn(model | {"Dense_0": start["Dense_0"]} if form == "splitfed_v2" else model, CLIENTS[client], 2)
        fronts.append(model["Dense_0"])
    if form == "splitfed_v2":
        model["Dense_0"] = jax.tree.map(lambda *each: np.average(each, 0, np.take(SIZES, order)), *fronts)
    state = jax.jit(algorithm.round)(state, cohort)
    assert_close(state.params, model)
    assert {name: int(state.metrics[name]) for name in wire.bytes} == wire.bytes


@pytest.mark.slow
@pytest.mark.parametrize("form", ["relay", "u_shaped"])
def test_a_relay_is_centralised_sgd_over_the_same_batches(form):
    algorithm = algorithms.split(TASK, RATE, form=form)
    state, cohort = algorithm.init(KEY, DATA), fj.make_cohort(DATA, [0, 2, 3], key=KEY, batch_size=2, epochs=2)
    central, participation = algorithms.centralized(TASK, RATE).method, cohort.participation(0)

    @jax.jit
    def go_on(local, member):
        client = fj.Client(member.clients, member.keys, state.round, {}, cohort.data, cohort.work, member.steps)
        return client.train(central.solver.step, local)

    local = central.solver.start({"params": state.params, "model_state": None}, fj.Client(0, KEY, state.round, {}))
    for place in order_of(participation):
        local = go_on(local, fj.trees.take(participation, place))
    state = jax.jit(algorithm.round)(state, cohort)
    assert_close((state.params, state.metrics["train_loss"]), (local.params, local.mean_loss))


@pytest.mark.slow
def test_splitfed_v1_is_fedavg_but_for_its_traffic():
    task, options = fj.classification(Awkward()), {"momentum": 0.5, "weight_decay": 0.01}
    work = {"batch_size": 2, "steps": 5, "faults": fj.Faults(dropouts=0.4)}
    ours, theirs = (
        play(algorithm, DATA, [range(4)], **work)
        for algorithm in (algorithms.split(task, form="splitfed_v1", **options), algorithms.fedavg(task, **options))
    )
    assert_close(learned(ours), learned(theirs))
    responds = np.asarray(fj.make_cohort(DATA, range(4), key=KEY, **work).participation(0).responds)
    assert 0 < responds.sum() < 3
    examples = np.dot(responds, [2 + 2 + 2 + 1 + 2, 0, 2 + 1 + 2 + 1 + 2, 2 + 2 + 1 + 2 + 2])
    front = 4 * (4 * 6 + 4 * 6)  # The kernel, and BatchNorm's four vectors.
    assert int(ours.metrics["bytes_down"]) == 3 * front + examples * 4 * 6
    assert int(ours.metrics["bytes_up"]) == responds.sum() * front + examples * 4 * (6 + 1)


@pytest.mark.slow
def test_a_turn_that_is_not_finite_is_undone_also_on_sharded_data():
    spoilt = datasets.from_clients([*CLIENTS[:3], {**CLIENTS[3], "x": CLIENTS[3]["x"] * np.nan}])
    algorithm = algorithms.split(TASK, RATE, form="splitfed_v2")
    expected = play(algorithm, DATA, [[0, 1, 2]])
    state = play(algorithm, fj.shard(spoilt), [range(4)])
    assert_close(state.params, expected.params)
    assert (state.metrics["replies"], state.metrics["rejected"]) == (2, 1)
    assert distance(expected.params, algorithm.init(KEY, DATA).params) > 0.01


def test_the_order_is_drawn_anew_in_each_round():
    cohort = fj.make_cohort(DATA, range(4), key=KEY)
    orders = jax.jit(jax.vmap(lambda index: order_of(cohort.participation(index))))(jnp.arange(400))
    assert len(np.unique(orders, axis=0)) == 24


def test_the_report_gives_the_clients_arithmetic_and_the_break_even():
    algorithm = algorithms.split(TASK)
    report = algorithm.report(jax.eval_shape(lambda: algorithm.init(KEY, DATA)), DATA)
    front, back = 2 * 4 * 6, 3 * (6 * 5 + 5 * 3)  # The first layer needs no gradient of its inputs.
    assert report["client_flops_share"] == pytest.approx(front / (front + back))
    assert report["break_even_examples"] == pytest.approx(2 * (7 * 5 + 6 * 3) / (2 * 6 + 1))


def test_a_convolution_is_cut_after_its_pooling():
    task = fj.classification(models.CNN(3, channels=(4,), kernel_size=3, hidden=()))
    costs = costs_of(task, datasets.from_clients(labelled_clients([2], shape=(6, 6, 1))))
    assert (costs.up, costs.down) == (4 * 3 * 3 * 4 + 4, 4 * 3 * 3 * 4)
    front, back = 2 * 6 * 6 * 4 * 9, 3 * 36 * 3
    assert costs.client_flops_share == pytest.approx(front / (front + back))


def test_a_normalisation_that_is_the_servers_gets_only_its_input():
    costs = costs_of(fj.classification(Awkward()), DATA, "Dense_0")
    assert (costs.up, costs.down, costs.client_bytes) == (4 * 6 + 4, 4 * 6, 4 * 4 * 6)


def test_a_skip_connection_crosses_too_and_narrow_numbers_count_as_such():
    class Skipping(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)
            self.third, self.last = nnx.Linear(2, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)

        def __call__(self, x):
            early = self.first(x)
            return self.last(self.third(self.second(early)) + early)

    task = fj.classification(Skipping(nnx.Rngs(0)), compute_dtype="bfloat16")
    assert costs_of(task, DATA, "first:2").down == 2 * (6 + 2)
    assert costs_of(task, DATA, ["first:2", "last:1"], u_shaped=True).down == 2 * (2 + 6)  # It stays at the client.


def test_every_turn_of_a_recurrent_layer_counts():
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.RNN(nn.SimpleCell(5))(nn.Dense(2)(x))[:, -1])

    costs = costs_of(fj.classification(Recurrent()), datasets.from_clients(labelled_clients([2], shape=(7, 4))))
    front, back = 2 * 7 * 4 * 2, 3 * (7 * (2 + 5) * 5 + 5 * 3)
    assert (costs.down, costs.client_flops_share) == (4 * 7 * 2, pytest.approx(front / (front + back)))


@pytest.mark.parametrize(
    ("form", "part"),
    [("relay", "all"), ("relay", []), ("relay", "last:1"), ("u_shaped", "last:1"), ("u_shaped", ["first:2", "head"])],
)
def test_a_cut_that_leaves_a_party_nothing_or_is_out_of_order_is_refused(form, part):
    with pytest.raises(fj.UsageError, match=r"client_part must be the first layers.*Dense_0; Dense_1; head"):
        algorithms.split(TASK, form=form, client_part=part).init(KEY, DATA)


@pytest.mark.parametrize(
    "setting", [{"form": "ring"}, {"clip_norm": 1.0}, {"uplink": [compression.quantise()]}, {"terms": [fj.proximal(1)]}]
)
def test_what_needs_the_whole_model_is_refused(setting):
    with pytest.raises(fj.UsageError, match=next(iter(setting))):
        algorithms.split(TASK, **setting)
