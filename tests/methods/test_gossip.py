import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, distance, gradient_of, least_squares, play, regression_clients

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, peers
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import to_toml, validate

CLIENTS = regression_clients()
DATA, EVERYONE = datasets.from_clients(CLIENTS), range(4)
# A triangle with a tail. One way round, it needs an edge back from the tail.
EDGES, ARCS = [(0, 1), (1, 2), (2, 0), (2, 3)], [(0, 1), (1, 2), (2, 0), (2, 3), (3, 0)]
METROPOLIS = np.array([[5, 4, 3, 0], [4, 5, 3, 0], [3, 3, 3, 3], [0, 0, 3, 9]]) / 12
PUSH = np.array([[3, 0, 2, 3], [3, 3, 0, 0], [0, 3, 2, 0], [0, 0, 2, 3]]) / 6


def by_the_formulas(rule, rounds, rate=0.1):
    x, y = np.zeros((4, 3)), np.ones((4, 1))
    for _ in range(rounds):
        step = rate * np.array([gradient_of(client, w) for client, w in zip(CLIENTS, x / y, strict=True)])
        if rule == "push_sum":
            x, y = PUSH @ (x - step), PUSH @ y
        else:
            x = METROPOLIS @ x - step if rule == "dpsgd" else METROPOLIS @ (x - step)
    return x / y, y[:, 0]


@pytest.mark.parametrize("rule", ["adapt_then_mix", "dpsgd", "push_sum"])
def test_each_rule_follows_its_formula(rule):
    pushes = rule == "push_sum"
    gossip = algorithms.gossip(least_squares(), 0.1, rule=rule, edges=ARCS if pushes else EDGES, directed=pushes)
    state, (models, masses) = play(gossip, DATA, [EVERYONE] * 4), by_the_formulas(rule, 4)
    assert_close(state.clients["model"]["params"], models)
    assert_close(state.clients.get("mass", np.ones(4)), masses)
    assert_close(gossip.global_model(state), models.mean(axis=0))
    assert state.metrics["consensus_distance"] == pytest.approx(models.var(axis=0).sum(), 1e-4)
    assert int(state.metrics["bytes_up"]) == (5 * 16 if pushes else 8 * 12)


@pytest.mark.parametrize("weighting", ["uniform", pytest.param("examples", marks=pytest.mark.slow)])
def test_a_complete_graph_is_fedavg(weighting):
    settings = {"weighting": weighting, "momentum": 0.5, "terms": [fj.proximal(0.3)]}
    gossip = algorithms.gossip(least_squares(), 0.05, graph="complete", **settings)
    fedavg = algorithms.fedavg(least_squares(), 0.05, **settings)
    ours, theirs = (play(each, DATA, [EVERYONE] * 3, batch_size=4, epochs=2) for each in (gossip, fedavg))
    assert_close(ours.clients["model"]["params"], np.tile(theirs.params, (4, 1)))
    assert distance(theirs.params, np.zeros(3)) > 0.1


def test_mixing_keeps_the_mean_and_shrinks_the_rest_by_zeta():
    data, models = datasets.from_clients(CLIENTS * 2), np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    gossip = algorithms.gossip(least_squares(), 0.0)
    state = gossip.init(KEY, data).replace(clients={"model": fj.Model(models)})
    state, zeta = play(gossip, data, [range(8)], state), (1 + 2 * np.cos(2 * np.pi / 8)) / 3
    assert_close(state.params, models.mean(axis=0))
    assert 0 < state.metrics["consensus_distance"] <= zeta**2 * models.var(axis=0).sum()


@pytest.mark.slow
def test_a_held_out_client_predicts_with_the_mean():
    data = datasets.from_clients([*CLIENTS, CLIENTS[0]]).replace(held_out=1, population=4)
    gossip = algorithms.gossip(least_squares(), 0.1, edges=[*EDGES, (3, 4)])
    state, (models, _) = play(gossip, data, [EVERYONE]), by_the_formulas("adapt_then_mix", 1)
    assert_close(gossip.client_model(state, 3, data, KEY), models[3])
    assert_close(gossip.client_model(state, 4, data, KEY), models.mean(axis=0))


@pytest.mark.slow
def test_the_gradient_in_the_step_size_is_right():
    def outcome(rate):
        gossip = algorithms.gossip(least_squares(), rate, rule="push_sum", edges=ARCS, directed=True)
        cohort = fj.make_cohort(DATA, EVERYONE, key=KEY, devices=2)
        state = jax.lax.fori_loop(0, 3, lambda _, state: gossip.round(state, cohort), gossip.init(KEY, DATA))
        return jnp.sum(state.clients["model"]["params"] ** 2)

    above, below = (np.sum(by_the_formulas("push_sum", 3, rate)[0] ** 2) for rate in (0.1001, 0.0999))
    assert jax.jit(jax.grad(outcome))(0.1) == pytest.approx((above - below) / 0.0002, 1e-3)


@pytest.mark.slow
def test_memory_grows_with_the_edges():
    count, gossip = 10_000, algorithms.gossip(least_squares(), graph="star")
    data = datasets.from_flat({"x": np.ones((count, 3), np.float32), "y": np.ones(count, np.float32)}, [1] * count)
    program = jax.jit(gossip.round).lower(gossip.init(KEY, data), fj.make_cohort(data, range(count), key=KEY)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1000 * count


@pytest.mark.slow
@pytest.mark.parametrize("edges", ["[[0, 1], [1, 2]]", "edges.txt"])
def test_a_config_gives_its_own_graph(edges, tmp_path, monkeypatch):
    (tmp_path / "edges.txt").write_text("0 1\n1 2\n")
    monkeypatch.chdir(tmp_path)
    config = validate(Request.parse(["gossip", "partition.clients=3", f"algorithm.edges={edges}"]))
    monkeypatch.chdir(tmp_path.parent)  # As when a run resumes elsewhere.
    ends, middle = assemble(validate(Request(tomllib.loads(to_toml(config)), {}))).init().server["graph"]
    assert (ends.senders.tolist(), middle.senders.tolist()) == ([[1], [1]], [[0, 2]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graph": "rign"}, "Did you mean 'ring'"),
        ({"directed": True}, "Set rule='push_sum'"),
        ({"graph": peers.ring(directed=True), "rule": "dpsgd"}, "Set rule='push_sum'"),
        ({"graph": "star", "directed": True}, "directed must be left out"),
        ({"graph": "ring", "edges": EDGES}, "graph must be left out"),
        ({"degree": 3}, "degree is only for"),
        ({"graph_seed": 3}, "graph_seed is only for"),
        ({"edges": "nowhere.csv"}, "not a file"),
        ({"link_failures": 1.5}, "link_failures"),
        ({"server_learning_rate": 0.5}, "has no server"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(fj.UsageError, match=message):
        algorithms.gossip(least_squares(), **settings)
