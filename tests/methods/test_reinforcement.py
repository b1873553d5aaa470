import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from problems import KEY, assert_close, distance, play

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, environments, models
from fedjax_lib.algorithms.reinforcement.vertical_rl.agents import JointPolicy
from fedjax_lib.environments import CARTPOLE, Environment, episodes
from fedjax_lib.environments.policy_gradient import policy_gradient, training_keys
from fedjax_lib.experiment.building.assemble import assemble
from fedjax_lib.experiment.config.request import Request
from fedjax_lib.experiment.config.validation import validate


def countdown_step(key, left, action, steps):
    """Lasts for `steps` steps, pays 1 + the action, and then goes wrong in every way."""
    junk = jnp.where(left < 1, jnp.nan, 0)
    seen = jnp.stack([left / 4, 1.0 * action]) + jnp.where(left <= 1, jnp.nan, 0)
    return seen, left - 1, 1.0 + action + junk, left == 1


COUNTDOWN = Environment(lambda key, steps: (jnp.ones(2), steps), countdown_step, actions=2, horizon=5, discount=0.5)
BATCH = {"x": np.array([2.0, 4, 9, 3]), "seed": np.arange(4), "mask": np.array([True, True, True, False])}


def federation(source):
    return datasets.federate(source, datasets.natural())


def played(task, model, batch=BATCH):
    return episodes.play(task.environment, task.policy, model, batch["x"], training_keys(batch, KEY))


def mean_loss(task, model, batch=BATCH):
    return jnp.mean(task.loss(model, batch, KEY), where=batch["mask"])


def test_reward_to_go_discounts_and_stops_at_the_end():
    to_go = episodes.reward_to_go(np.array([1.0, 1, 1, 7, np.nan]), np.arange(5) < 3, 0.5)
    assert to_go.tolist() == [1.75, 1.5, 1, 0, 0]


@pytest.mark.parametrize(("continuous", "real"), [(False, 3), (True, 1)])
def test_the_gradient_is_the_formulas(continuous, real):
    def step(key, left, action, steps):
        return countdown_step(key, left, action.sum(), steps)

    environment = dataclasses.replace(COUNTDOWN, step=step, actions=2 - continuous, continuous=continuous)
    task = environments.from_environment(environment, [1.0]).task(models.Linear(2))
    weights, batch = np.array([[0.5, -1], [0.2, 0.7]]), {**BATCH, "mask": np.arange(4) < real}
    model = {"params": {"head": {"kernel": weights, "bias": np.zeros(2)}}}
    both = jax.jit(lambda model: (played(task, model), jax.value_and_grad(mean_loss, 1)(task, model, batch)))
    (seen, _, actions, _, alive), (loss, gradient) = jax.device_get(both(model))
    lengths, actions, expected = [2, 4, 5][:real], actions.reshape(5, 4), np.zeros((2, 2))
    assert alive.sum(axis=0).tolist() == [2, 4, 5, 3]

    def to_go(episode, time):
        return sum(0.5 ** (later - time) * (1 + actions[later, episode]) for later in range(time, lengths[episode]))

    for episode, length in enumerate(lengths):
        for time in range(length):
            baseline = np.mean([to_go(other, time) for other in range(real) if other != episode] or [0])
            outputs, action = seen[time, episode] @ weights, actions[time, episode]
            if continuous:
                deviation = np.log1p(np.exp(outputs[1])) + 1e-3
                z = (action - outputs[0]) / deviation
                score = np.array([z, (z**2 - 1) / (1 + np.exp(-outputs[1]))]) / deviation
            else:
                score = np.eye(2)[action] - np.exp(outputs) / np.exp(outputs).sum()
            expected -= (to_go(episode, time) - baseline) * np.outer(seen[time, episode], score) / real
    assert_close(gradient["params"]["head"]["kernel"], expected, 1e-4)
    assert_close(loss, -np.mean([np.sum(1 + actions[:length, episode]) for episode, length in enumerate(lengths)]))


@pytest.mark.parametrize(("continuous", "mean", "deviation"), [(False, 0.75, 0.433), (True, 0, np.log(4))])
def test_actions_follow_the_policy(continuous, mean, deviation):
    environment = dataclasses.replace(CARTPOLE, actions=2 - continuous, continuous=continuous)
    task = policy_gradient(environment, models.Table(2))
    model = {"params": {"head": {"kernel": np.log([[1, 3]])}}}
    actions = np.asarray(jax.jit(task.act)(model, np.ones((4000, 1)), KEY))
    assert [actions.mean(), actions.std()] == pytest.approx([mean, deviation], abs=0.04 * deviation)


def test_cartpole_moves_as_gymnax_does():
    environment, defaults = pytest.importorskip("gymnax").make("CartPole-v1")
    template = jax.eval_shape(environment.reset, KEY, defaults)[1]

    def both(state, action, length):
        theirs = template.replace(x=state[0], x_dot=state[1], theta=state[2], theta_dot=state[3], time=0)
        own = defaults.replace(length=length, polemass_length=0.1 * length)
        observation, _, reward, done, _ = environment.step_env(KEY, theirs, action, own)
        return CARTPOLE.step(KEY, state, action, length), (observation, observation, reward, done)

    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (2000, 4)) * [2.39, 3, 0.2, 3]
    ours, theirs = jax.jit(jax.vmap(both))(states, rng.integers(2, size=2000), rng.uniform(0.1, 0.9, 2000))
    assert_close(ours, theirs)
    assert (np.abs(ours[0][:, ::2]) > np.array([2.4, 0.21])).any(axis=0).all()


@pytest.mark.slow
def test_gymnax_gets_each_agents_parameters_and_keeps_its_time_limit():
    gymnax = pytest.importorskip("gymnax")
    changes = {"g": [5, 15], "max_torque": [0.1, 0.3], "max_steps_in_episode": 3}
    source = environments.from_gymnax("Pendulum-v1", 2, changes, episodes=1, horizon=4)
    task, (environment, defaults) = source.task(models.Linear(source.outputs)), gymnax.make("Pendulum-v1")
    batch = source.train
    seen, _, actions, rewards, alive = jax.jit(lambda: played(task, task.init(KEY, batch), batch))()
    assert alive.sum(axis=0).tolist() == [3, 3]
    for agent, place in enumerate(batch["x"]):
        own = defaults.replace(g=5 + 10 * place, max_torque=0.1 + 0.2 * place)
        cos, sin, spin = seen[0, agent]
        state = environment.reset(KEY, own)[1].replace(theta=np.arctan2(sin, cos), theta_dot=spin)
        after, _, reward, *_ = environment.step(KEY, state, actions[0, agent], own)
        assert_close((seen[1, agent], rewards[0, agent]), (after, reward.squeeze()), 1e-4)


@pytest.mark.slow
def test_each_agent_keeps_its_own_adam_and_all_count_alike():
    """With one action and so no gradient of the task's, a term of known gradient shows the optimiser alone."""
    environment = dataclasses.replace(COUNTDOWN, actions=1)
    task = environments.from_environment(environment, [1.0]).task(models.Table(1))
    data = datasets.from_clients([{"x": np.full(size, x), "seed": np.arange(size)} for size, x in [(1, 5.0), (3, 2.0)]])

    def pull(objective):
        return (objective.params["head"]["kernel"][0, 0] - (objective.batch["x"] - 3)) ** 2 / 2

    algorithm, state = algorithms.horizontal_rl(task, 0.5, terms=[pull]), None
    weight, moments = 0.0, [np.zeros(3), np.zeros(3)]
    for cohort in [0, 1], [0], [0, 1]:
        state, changes = play(algorithm, data, [cohort], state), []
        for agent in cohort:
            gradient = weight - [2, -1][agent]
            moments[agent] = [1, 0.9, 0.999] * moments[agent] + [1, 0.1 * gradient, 0.001 * gradient**2]
            count, first, second = moments[agent]
            changes.append(-0.5 * first / (1 - 0.9**count) / np.sqrt(second / (1 - 0.999**count)))
        weight += np.mean(changes)
    assert_close(state.params["head"]["kernel"][0, 0], weight, 1e-4)


def test_qavg_is_its_formula_and_with_one_full_step_value_iteration_on_the_mean_mdp():
    source = environments.random_mdps(3, states=4, actions=2, heterogeneity=0.8)
    task, data = source.task(models.Table(2)), federation(source)
    transitions, rewards = source.train["x"], source.train["rewards"][0]

    def learned(rate, steps):
        algorithm = algorithms.horizontal_rl(task, rate, optimizer="sgd")
        return play(algorithm, data, [[0, 1, 2]] * 3, steps=steps).params["head"]["kernel"]

    iterated = averaged = np.zeros((4, 2))
    for _ in range(3):
        iterated = rewards + 0.9 * transitions.mean(axis=0) @ iterated.max(axis=1)
        tables = [averaged] * 3
        for _ in range(4):
            tables = [
                0.7 * q + 0.3 * (rewards + 0.9 * p @ q.max(axis=1)) for q, p in zip(tables, transitions, strict=True)
            ]
        averaged = np.mean(tables, axis=0)
    assert_close(learned(1.0, 1), iterated)
    assert_close(learned(0.3, 4), averaged)


def test_a_tables_return_is_its_greedy_policys():
    stay, swap = np.eye(2), np.eye(2)[::-1]
    transitions = [np.stack([stay, swap], axis=1), np.stack([stay, stay], axis=1)]
    source = environments.from_tables(transitions, [[0, 1], [3, 0]], start=[1, 0], discount=0.5)
    model = {"params": {"head": {"kernel": np.array([[0.0, 1], [1, 0]])}}}
    assert_close(jax.jit(source.task(models.Table(2)).metrics)(model, source.test)["return"], np.array([1 + 3, 2]))


@pytest.mark.slow
def test_the_exchanged_gradients_are_those_of_the_composed_network():
    task = environments.cartpole(horizon=8).task(models.MLP(2, hidden=(3,)))
    settings = {"observers": (1, 0, 2, 1), "message_size": 2, "sigma": 0.5}
    joint = algorithms.vertical_rl(task, **settings).task
    team = JointPolicy(task.policy, models.MLP(2, ()), settings["observers"], 0.5)
    batch = {**BATCH, "x": np.full(4, 0.05)}

    @jax.jit
    def both():
        model = joint.init(KEY, batch)
        exchanged = team.gradient(task.environment, model, played(joint, model, batch), batch)
        return exchanged, jax.grad(mean_loss, 1)(joint, model, batch)

    exchanged, composed = both()
    assert_close(exchanged, composed)
    assert all(np.abs(leaf).max() > 1e-4 for leaf in jax.tree.leaves(exchanged))


def test_the_teams_policy_is_its_formula_and_a_silent_agent_tells_nothing():
    task = environments.cartpole().task(models.Linear(2))
    policy = algorithms.vertical_rl(task, observers=(1, -1, 0, 1), message_size=3, sigma=0.5).task.policy
    rng, apply = np.random.default_rng(0), jax.jit(policy.apply)
    seen, noise = rng.normal(size=(5, 4)), rng.normal(size=(5, 3))
    model = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), jax.eval_shape(policy.init, KEY, seen))

    def dense(part, x):
        return x @ part["params"]["head"]["kernel"] + part["params"]["head"]["bias"]

    own = np.tanh(dense(model["decision"]["encoder"], seen[:, [2]]))
    heard = np.tanh(dense(model["support"][0], seen[:, [0, 3]])) + 0.5 * noise
    assert_close(apply(model, seen, noise), dense(model["decision"]["head"], np.hstack([own, heard])))
    silent, other = {**model, "support": jax.tree.map(np.zeros_like, model["support"])}, seen + np.array([1, 1, 0, 1])
    assert distance(apply(silent, seen, noise), apply(silent, other, noise)) == 0
    assert distance(apply(model, seen, noise), apply(model, other, noise)) > 0.1


@pytest.mark.slow
def test_a_vertical_round_is_centralized_training_and_counts_the_steps_played():
    source = environments.from_environment(COUNTDOWN, [2.0, 9.0], episodes=3)
    vertical = algorithms.vertical_rl(source.task(models.Linear(2)), 0.1, message_size=3, sigma=0.3, optimizer="sgd")
    pair = vertical, algorithms.centralized(vertical.task, 0.1)
    split, whole = (play(each, federation(source), [[0, 1]] * 2, batch_size=4) for each in pair)
    assert_close((split.params, split.metrics["train_loss"]), (whole.params, whole.metrics["train_loss"]))
    assert int(split.metrics["bytes_up"]) == int(split.metrics["bytes_down"]) == 3 * (2 + 5) * 3 * 4


def test_no_episode_is_in_two_splits():
    data = datasets.federate(environments.cartpole(3, episodes=10), datasets.natural(), validation=0.2)
    assert len({*itertools.chain(*(split.examples["seed"] for split in data.splits().values()))}) == 60
    assert "length 0.61" in str(datasets.describe(data))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "least"), [("horizontal_rl", 150), ("vertical_rl", 150), ("qavg", 8)])
def test_the_recipes_learn_and_their_stored_policies_act(recipe, least, tmp_path):
    fj.run(recipe, "rounds=12", "execution.devices=1", "output.report=false", out=tmp_path / "run", quiet=True)
    run = fj.load(tmp_path / "run")
    assert run.summary["test"]["global_return"] > least
    falling = np.repeat([[0, 0, 0.15, 2.0], [0, 0, -0.15, -2.0]], 100, axis=0)
    with pytest.raises(fj.UsageError, match=r"run\.task\.act"):
        run.probabilities(falling)
    if recipe != "qavg":
        to_the_right = run.task.act(run.model(), falling, KEY).reshape(2, -1).mean(axis=1)
        np.testing.assert_allclose(to_the_right, [1, 0], atol=0.2)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm()(nn.Dense(2)(x))


POLES = environments.cartpole(2, episodes=2, horizon=2)
POLICY, CLASSIFIER = POLES.task(models.Linear(2)), fj.classification(models.Linear(2))
MDPS = environments.random_mdps(actions=2)


def start(algorithm, source=POLES):
    return jax.eval_shape(lambda: algorithm.init(KEY, federation(source)))


def with_faults(algorithm):
    cohort = fj.make_cohort(federation(POLES), [0, 1], key=KEY, faults=fj.Faults(stragglers=0.5))
    jax.eval_shape(algorithm.round, start(algorithm), cohort)


def with_step(step):
    environments.from_environment(dataclasses.replace(CARTPOLE, step=step), [0.5])


REFUSALS = {
    "needs an environment:": lambda: algorithms.horizontal_rl(CLASSIFIER),
    "with episodes": lambda: algorithms.vertical_rl(MDPS.task(models.Table(2))),
    "without gaps": lambda: algorithms.vertical_rl(POLICY, observers=[0, 0, 2, 2]),
    "from 0": lambda: algorithms.vertical_rl(POLICY, observers=[-1] * 4),
    "each of the 4 numbers": lambda: start(algorithms.vertical_rl(POLICY, observers=[0, 1])),
    "message_size": lambda: algorithms.vertical_rl(POLICY, message_size=0),
    "every agent at every step": lambda: with_faults(algorithms.vertical_rl(POLICY)),
    "2 outputs": lambda: start(algorithms.horizontal_rl(POLES.task(models.Linear(3)))),
    "untrained state": lambda: start(algorithms.horizontal_rl(POLES.task(Normalised()))),
    "dropout": lambda: POLES.task(models.MLP(2, dropout=0.5)),
    "compute_dtype": lambda: POLES.task(models.Linear(2), compute_dtype="bfloat16"),
    "one source": lambda: start(algorithms.horizontal_rl(POLICY), MDPS),
    "longest": lambda: environments.cartpole(shortest=1.0),
    "discount": lambda: environments.cartpole(discount=1.5),
    "one row an agent": lambda: environments.from_environment(CARTPOLE, 0.5),
    "step must return": lambda: with_step(lambda key, state, action, length: (state, 1.0, False)),
    "must have the shapes": lambda: with_step(lambda key, state, action, length: (state, state, state, False)),
    "adding up to 1": lambda: environments.from_tables(np.ones((1, 2, 2, 2)), np.ones((2, 2))),
    "rewards must": lambda: environments.from_tables(MDPS.train["x"], np.ones(2)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_mistakes_are_refused(message):
    with pytest.raises(fj.UsageError, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.environment=Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("data.parameters={lenght=1}", "Did you mean 'length'"),
        ("data.parameters={length=[1]}", "A range is"),
        ("data.parameters={length='long'}", "parameters.length must be a finite number"),
    ],
)
def test_mistakes_in_a_gymnax_config_are_refused(setting, message):
    pytest.importorskip("gymnax")
    with pytest.raises(fj.UsageError, match=message):
        assemble(validate(Request.parse(["data.name=gymnax", setting])))
