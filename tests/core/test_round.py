"""The round in which a method holds exchanges, questions and loops, and what the engine checks of its hooks."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, assert_close, constant_clients, learned, play, quadratic

import fedjax_lib as fj
from fedjax_lib import aggregators, algorithms, compression, privacy, secure

DATA = constant_clients((1, 2), (3, 6), (2, 10))
BASE = fj.averaging(quadratic(), 1.0)


def counting_visits(**hooks):
    """FedAvg whose clients count their visits."""

    def reply(local, client):
        return BASE.reply(local, client)[0], {"visits": client.memory["visits"] + 1}

    return BASE.extend(client_state={"visits": lambda _: 0, "note": lambda _: 0.0}, reply=reply).extend(**hooks)


def total_of_targets(message, client):
    total = client.visit(lambda total, batch: total + jnp.sum(batch["y"], where=batch["mask"]), 0.0, 2)
    return fj.Reply(statistics={"total": total, "size": client.size}), {}


def traffic(state):
    return int(state.metrics["bytes_down"]), int(state.metrics["bytes_up"])


def test_a_questions_bytes_count_and_its_replies_do_not():
    def two_trips(round, state):
        sums = round.ask(state, total_of_targets).combined.statistics
        return round.train(state).with_server(mean=sums["total"] / sums["size"])

    algorithm = BASE.extend(server_state={"mean": lambda _: 0.0}, play=two_trips).build("two_trips")
    state = play(algorithm, DATA, [[0, 1]], devices=2)
    assert_close((state.server["mean"], state.params), (5, 5))
    assert traffic(state) == (2 * 4, 2 * (8 + 4))
    assert state.metrics["replies"] == 2


@pytest.mark.parametrize("storage", [lambda data: data, fj.shard])
def test_every_exchanges_memory_is_kept_and_later_ones_read_it(storage):
    def note(message, client):
        return fj.Reply(), {"note": 10.0 * client.memory["visits"]}

    def thrice(round, state):
        state = round.train(round.train(state))
        round.ask(state, note)
        return state

    state = play(counting_visits(play=thrice).build("thrice"), storage(DATA), [[0, 2]])
    assert state.clients["visits"][:3].tolist() == [2, 0, 2]
    assert state.clients["note"][:3].tolist() == [20, 0, 20]
    assert (state.metrics["replies"], traffic(state)) == (4, (16, 16))


def looping(round, state):
    round.ask(state, lambda message, client: (fj.Reply(), {"note": 1.0}))
    state, replies = round.repeat(3, 5, lambda round, index, now: (round.train(now), round.counts["replies"]), state)
    round.record(turns=replies / 2)
    return state


def test_a_loop_adds_up_its_turns():
    state = play(counting_visits(play=looping, metrics=("turns",)).build("looping"), DATA, [[0, 1]], devices=2)
    assert state.clients["visits"].tolist() == [3, 3, 0]
    assert (state.metrics["turns"], state.metrics["replies"], traffic(state)) == (3, 6, (24, 24))


@pytest.mark.parametrize("storage", [lambda data: data, fj.shard])
@pytest.mark.parametrize("spoil", ["require", "nan"])
def test_a_round_that_does_not_count_takes_back_what_its_loop_wrote(spoil, storage):
    def spoilt(round, state):
        state = looping(round, state)
        round.require(jnp.array(spoil != "require"))
        return state.replace(params=state.params * (jnp.nan if spoil == "nan" else 1))

    algorithm = counting_visits(play=spoilt, metrics=("turns",)).build("spoilt")
    data = storage(DATA)
    state = play(algorithm, data, [[0, 1]])
    chex.assert_trees_all_equal(learned(state), learned(algorithm.init(KEY, data)))
    assert (state.metrics["applied"], state.metrics["diverged"], traffic(state)) == (False, spoil == "nan", (24, 24))


def test_a_branch_that_is_not_taken_sends_and_stores_nothing():
    def in_even_rounds(round, state):
        return round.when(state.round % 2 == 0, fj.Round.train, state)

    algorithm = counting_visits(play=in_even_rounds).build("even")
    state, history = fj.simulate(algorithm, algorithm.init(KEY, DATA), DATA, rounds=3, key=KEY, devices=1)
    assert state.clients["visits"].tolist() == [2, 2, 2]
    assert (history["bytes_up"].tolist(), history["replies"].tolist()) == ([12, 0, 12], [3, 0, 3])


def test_other_links_count_apart_and_in_the_total_beyond_32_bits():
    def relayed(round, state):
        round.over("relay").transmit("up", 4_400_000_007, jnp.array([2, 1]))
        return round.without_traffic("down").train(state)

    state = play(BASE.extend(play=relayed, metrics=("bytes_relay",)).build("relayed"), DATA, [[0, 1]])
    assert (int(state.metrics["bytes_relay"]), traffic(state)) == (13_200_000_021, (0, 13_200_000_029))


def test_bytes_follow_messages_of_a_methods_own_size_and_a_dropout_receives_its_own():
    def reply(local, client):
        return BASE.reply(local, client)[0].replace(wire_bytes=100 * client.size), {}

    algorithm = BASE.extend(reply=reply, message_bytes=lambda message, client: 7 * client.size).build("sized")
    assert traffic(play(algorithm, DATA, [[1, 2]])) == (35, 500)
    assert traffic(play(algorithm, DATA, [[1, 2]], faults=fj.Faults(dropouts=1.0))) == (35, 0)


def test_a_client_of_weight_zero_replies_if_the_channel_hears_it():
    channel = fj.Channel(np.array([0.0, 1.0, 1.0]), hears_weightless=True)
    state = play(counting_visits(channel=channel).build("heard"), DATA, [[0, 1]])
    assert (state.params, state.metrics["replies"], state.clients["visits"].tolist()) == (6, 2, [1, 1, 0])


def test_pooled_training_sends_nothing():
    def pooled(round, state):
        return round.update(state, round.train_pooled(state)[0])

    state = play(BASE.extend(play=pooled).build("pooled"), DATA, [[0]])
    assert (state.params, traffic(state)) == (pytest.approx(40 / 6), (0, 0))


NOISE = privacy.central(noise_multiplier=0.0, clip=100.0)


def private(play_round):
    return fj.averaging(quadratic(), 1.0, uplink=[NOISE]).extend(play=play_round).build("mine")


def test_a_round_of_ones_own_takes_privacy_if_it_is_one_exchange():
    def halved(round, state):
        inbox = round.exchange(state)
        return round.update(state, inbox.with_combined(delta=inbox.combined.delta / 2))

    assert_close(play(private(halved), DATA, [[0, 1]]).params, 2)


@pytest.mark.parametrize(
    ("play_round", "reason"),
    [
        (lambda round, state: round.train(round.train(state)), "one exchange a round"),
        (lambda round, state: round.repeat(2, 2, lambda r, _, s: (r.train(s), None), state)[0], "one exchange a round"),
        (lambda round, state: round.extend(channel=fj.Channel()).train(state), "one exchange a round"),
        (lambda round, state: state.replace(params=1.0 * round.exchange(state).examples), "inbox.examples"),
        (
            lambda round, state: round.train(state.replace(params=round.cohort.data.train.examples["y"][0])),
            "examples.y",
        ),
        (lambda round, state: round.with_cohort(round.cohort.only(round.members.steps > 1)).train(state), "choice of"),
        (
            lambda round, state: round.commit(round.train(state)).replace(params=1.0 * round.counts["replies"]),
            "replies",
        ),
    ],
)
def test_no_round_of_ones_own_goes_around_the_noise(play_round, reason):
    with pytest.raises(fj.UsageError, match=reason):
        play(private(play_round), DATA, [[0, 1]])


def test_no_question_goes_around_a_secure_sum():
    def openly(round, state):
        round.extend(channel=fj.Channel()).ask(state, total_of_targets)
        return round.train(state)

    algorithm = fj.averaging(quadratic(), uplink=[secure.secagg()]).extend(play=openly).build("mine")
    with pytest.raises(fj.UsageError, match="would go around secagg"):
        play(algorithm, DATA, [[0, 1, 2]])


def test_local_sgd_takes_privacy_and_a_robust_rule():
    options = {"steps": 1, "batch_size": 4}
    assert_close(play(algorithms.local_sgd(quadratic(), 1.0, uplink=[NOISE]), DATA, [[0, 1, 2]], **options).params, 6)
    robust = algorithms.local_sgd(quadratic(), 1.0, redeal=False, aggregator=aggregators.median())
    assert_close(play(robust, DATA, [[0, 1, 2]], **options).params, 6)
    with pytest.raises(fj.UsageError, match="redeal"):
        algorithms.local_sgd(quadratic(), redeal=True, uplink=[NOISE])
    with pytest.raises(fj.UsageError, match="give steps"):
        play(algorithms.local_sgd(quadratic(), uplink=[NOISE]), DATA, [[0, 1]])


def test_pfedhn_takes_an_uplink():
    task = fj.Task(lambda key, batch: jnp.zeros(64), lambda w, batch, key: ((w - batch["y"][:, None]) ** 2).mean(1))

    def trained(*uplink):
        algorithm = algorithms.pfedhn(task, 0.1, hidden=(4,), uplink=uplink)
        state = play(algorithm, DATA, [[0, 1]])
        return state, algorithm.report(state, DATA)

    plain, _ = trained()
    coded, _ = trained(compression.quantise(levels=127))
    assert_close(coded.params, plain.params, 1e-2)
    assert traffic(coded)[1] < traffic(plain)[1] / 3
    assert 0 < trained(privacy.local(noise_multiplier=2.0))[1]["epsilon"] < 10
    with pytest.raises(fj.UsageError, match="reads them one by one"):
        trained(NOISE)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"local_init": lambda message, client: message}, "local_init must return a Local; got a dict"),
        ({"step": lambda local, batch: local.with_scratch(new=0.0)}, r"step must .* scratch.new went from nothing"),
        ({"reply": lambda local, client: fj.Reply(local.delta)}, "reply must return a tuple"),
        ({"reply": lambda local, client: (local.delta, {})}, "reply must return a Reply"),
        ({"reply": lambda local, client: (fj.Reply(local.delta), {"new": 0.0})}, "reply must .*Declare its entries"),
        ({"reply": lambda local, client: (fj.Reply(local.delta), {"note": jnp.ones(2)})}, r"note went from \(\) to"),
        ({"server_update": lambda state, inbox: inbox.combined.delta}, "server_update must return a State"),
        ({"server_update": lambda state, inbox: state.replace(params=jnp.ones(2))}, "server_update must .* params"),
        ({"play": lambda round, state: state.with_server(new=0.0)}, "play must .* server.new"),
        ({"send": lambda state, client: state.params}, "send must return a Mapping; got an array"),
        ({"broadcast": ("nope",)}, "Unknown entry of server_state to broadcast 'nope'"),
        ({"step": lambda local, batch: None}, "step must return a Local"),
        ({"step": lambda local, batch: BASE.solver.descend(local, jnp.ones(2))}, "step must .* in the gradient"),
        ({"reply": lambda local, client: (fj.Reply(jnp.ones(2)), {})}, "reply must .* in its delta"),
        ({"reply": lambda local, client: (fj.Reply(), {})}, "reply must .* in its delta"),
        ({"message_bytes": lambda message, client: -3}, "message_bytes must be"),
        ({"play": lambda round, state: jax.lax.fori_loop(0, 2, lambda _, s: round.train(s), state)}, "round.repeat"),
        ({"play": lambda round, state: None}, "play must return a State"),
        ({"play": lambda round, state: state.with_metrics(train_loss=jnp.ones(2))}, "Declare an array with its shape"),
        ({"play": lambda round, state: round.when(state.round == 0, fj.Round.commit, state)}, "commits once"),
    ],
)
def test_an_error_names_the_hook(hooks, message):
    algorithm = counting_visits(**hooks).build("mine")
    with pytest.raises(fj.UsageError, match=message):
        jax.eval_shape(algorithm.round, algorithm.init(KEY, DATA), fj.make_cohort(DATA, [0], key=KEY))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"server_updat": None}, "Did you mean 'server_update'"),
        ({"client_state": {"error": jnp.zeros(2)}}, "needs an initialiser"),
        ({"metrics": "norm"}, "must be a tuple"),
    ],
)
def test_a_slip_in_extending_a_method_is_named(arguments, message):
    with pytest.raises(fj.UsageError, match=message):
        BASE.extend(**arguments)


def test_a_reply_may_hold_plain_numbers_and_its_bits_fill_whole_bytes():
    def reply(local, client):
        return fj.Reply(local.delta, metrics={"one": 1.0}, wire_bytes=10 / 8), {}

    state = play(BASE.extend(reply=reply, metrics=("one",)).build("mine"), DATA, [[0, 1]])
    assert (state.metrics["one"], int(state.metrics["bytes_up"])) == (1, 4)
