"""Pairwise masks, Turbo-Aggregate and Paillier, as plain functions."""

import itertools
import math
import sys

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from scipy import stats

import fedjax_lib as fj
from fedjax_lib import secure
from fedjax_lib.secure import circular, pairwise, shamir
from fedjax_lib.secure.links import KeyPair, SecureLinks


def integers(clients, length=5, largest=2**19):
    return np.random.default_rng(clients).integers(-largest, largest + 1, (clients, length))


def subsets(count):
    return [set(each) for size in range(count + 1) for each in itertools.combinations(range(count), size)]


def assert_sums(outcome, inputs, included):
    assert outcome.included == tuple(sorted(included))
    np.testing.assert_array_equal(outcome.total, inputs[sorted(included)].sum(axis=0))


@pytest.fixture
def wire(monkeypatch):
    """Every message, with its sender's role."""
    seen, send = [], secure.Costs.send

    def record(costs, sender, receiver, message, copies=1):
        seen.append((sender, message))
        return send(costs, sender, receiver, message, copies)

    monkeypatch.setattr(secure.Costs, "send", record)
    return seen


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    prime, secret = 2**127 - 1, np.array([0, 5, 2**126], object)
    shares = shamir.split(secret, range(5), 3, prime)
    for holders in map(sorted, subsets(5)[1:]):
        assert (shamir.recover(shares[holders], holders, prime) == secret).tolist() == [len(holders) >= 3] * 3


def test_pairwise_masks_cancel_for_every_pattern_of_dropouts_above_the_threshold():
    inputs = integers(6)
    for gone in subsets(6):
        if len(gone) <= 2:
            assert_sums(secure.pairwise_sum(inputs, dropouts=gone, threshold=4), inputs, set(range(6)) - gone)
        else:
            with pytest.raises(secure.Aborted, match="threshold is 4"):
                secure.pairwise_sum(inputs, dropouts=gone, threshold=4)


@pytest.mark.parametrize("steps", list(itertools.product(pairwise.STEPS, repeat=2)), ids="-".join)
def test_clients_may_drop_at_any_step_and_count_once_their_input_is_in(steps):
    inputs, dropouts = integers(5), dict(zip((0, 3), steps, strict=True))
    included = [client for client in range(5) if dropouts.get(client, "unmasking") == "unmasking"]
    assert_sums(secure.pairwise_sum(inputs, dropouts=dropouts, threshold=3), inputs, included)
    with pytest.raises(secure.Aborted, match=max(steps, key=pairwise.STEPS.index)):
        secure.pairwise_sum(inputs, dropouts=dropouts)  # The default needs 4 of 5.


@pytest.mark.parametrize(("protocol", "modulus"), [(secure.pairwise_sum, 2**32), (secure.circular_sum, 2**31 - 1)])
def test_what_clients_send_is_uniform_and_fresh(protocol, modulus, wire):
    for _ in range(2):
        assert not protocol(np.zeros((8, 500), int)).total.any()
    sent = [each.ravel() for role, each in wire if role == "client" and isinstance(each, np.ndarray)]
    assert len(sent) >= 16
    assert all(stats.kstest(each / modulus, "uniform").pvalue > 1e-12 for each in sent)
    assert not np.array_equal(sent[0], sent[len(sent) // 2])


def test_a_client_reveals_one_kind_of_share_once_and_only_among_enough_survivors():
    clients = [pairwise.Participant(index, 2, 0, secure.Costs()) for index in range(3)]
    letters = [client.share(dict(enumerate(each.public_keys for each in clients))) for client in clients]
    clients[0].mask(np.zeros(1, int), {1: letters[1][0], 2: letters[2][0]})
    with pytest.raises(secure.Aborted, match="Only 1"):
        clients[0].reveal([0, 0, 7])
    assert len(clients[0].reveal([0, 1])) == 3 * 66
    with pytest.raises(secure.Aborted, match="only once"):
        clients[0].reveal([0, 2])


def test_a_letter_opens_only_for_its_receiver_unchanged_and_in_its_context():
    keys = [KeyPair(owner) for owner in range(3)]
    directory = {each.owner: each.public for each in keys}
    first, second, third = (SecureLinks(each, directory, b"round 1") for each in keys)
    letter = first.seal(1, b"share")
    assert second.open(0, letter) == b"share"
    altered, later = bytes([letter[0] ^ 1]) + letter[1:], SecureLinks(keys[1], directory, b"round 2")
    for link, sender, text in [(third, 0, letter), (first, 1, letter), (second, 0, altered), (later, 0, letter)]:
        with pytest.raises(InvalidTag):
            link.open(sender, text)


@pytest.mark.parametrize(("clients", "size"), [(8, 4), (7, 4), (5, 4), (6, 3), (2, 4)])
def test_turbo_aggregate_sums_exactly_when_each_group_keeps_half(clients, size):
    inputs, order = integers(clients), np.random.default_rng(1).permutation(clients)
    groups = [set(order[at : at + size]) for at in range(0, clients, size)]
    for gone in subsets(clients):
        if len(gone) < clients and all(len(group & gone) <= size // 2 for group in groups):
            outcome = secure.circular_sum(inputs, dropouts=gone, group_size=size, seed=1)
            assert_sums(outcome, inputs, set(range(clients)) - gone)
        else:
            with pytest.raises(secure.Aborted):
                secure.circular_sum(inputs, dropouts=gone, group_size=size, seed=1)


def test_turbo_aggregates_work_grows_with_the_cohort_and_pairwise_work_with_its_square():
    assert [circular.default_group_size(m) for m in (1, 16, 32, 64, 128, 256, 1000)] == [4, 4, 6, 6, 8, 8, 10]
    for clients in (8, 16):
        turbo, pairs = (run(integers(clients)).costs.operations for run in (secure.circular_sum, secure.pairwise_sum))
        # Masks, dealt pairs, pairs that all groups but the first hand on, and the final group's.
        assert turbo["messages"] == clients + 4 * clients + 4 * (clients - 4) + 4
        assert (pairs["key agreements"], pairs["vector operations"]) == (
            2 * clients * (clients - 1),
            clients**2 + clients,
        )


@pytest.mark.parametrize(("protocol", "room"), [(secure.pairwise_sum, 2**31 - 1), (secure.circular_sum, 2**30 - 1)])
def test_a_sum_may_fill_its_modulus_and_may_not_wrap(protocol, room):
    assert protocol([[room - 1, 1 - room], [1, -1]]).total.tolist() == [room, -room]
    with pytest.raises(fj.UsageError, match="fewer bits"):
        protocol([[room], [1]])


@pytest.fixture(scope="module")
def key():
    return secure.PaillierKey(256, allow_small_key=True)


def test_paillier_gives_the_weighted_sum_at_the_extremes_too(key):
    inputs, weights = integers(4, 23, 2**20 - 1), np.array([200, 0, 54, 1])
    inputs[:, ::4], inputs[:, 1::4] = 2**20 - 1, -(2**20)
    np.testing.assert_array_equal(secure.paillier_sum(inputs, weights, key=key).total, weights @ inputs)
    assert_sums(secure.paillier_sum(inputs, dropouts=[2], key=key), inputs, [0, 1, 3])
    assert_sums(secure.paillier_sum(inputs, dropouts=range(4), key=key), inputs, [])


def test_a_packed_ciphertext_is_paillier_by_the_textbook_and_never_repeats(key):
    n, packing = key.modulus, secure.Packing(key.modulus, 2, value_bits=4, capacity=3)
    (first,), (second,) = (packing.encrypt([-3, 5]).chunks for _ in range(2))
    assert (n.bit_length(), first != second) == (256, True)
    assert (pow(first, key._totient, n * n) - 1) // n * pow(key._totient, -1, n) % n == (8 - 3) + ((8 + 5) << 6)


def test_paillier_packs_a_linear_mnist_model_into_131_ciphertexts():
    assert math.ceil(7850 / secure.Packing(2**2047 + 1, 7850, capacity=6000).slots) == 131


def test_paillier_refuses_overflow_negative_weights_and_mixed_or_small_keys(key):
    other = secure.PaillierKey(256, allow_small_key=True)
    ours, theirs = (secure.Packing(each.modulus, 1, capacity=3).encrypt([1]) for each in (key, other))
    twice = secure.add_encrypted([ours], [2])
    assert key.decrypt(secure.add_encrypted([twice, ours], [1, 1])).tolist() == [3]
    for call, message in [
        (lambda: ours.packing.encrypt([2**20]), "Raise value_bits"),
        (lambda: secure.add_encrypted([twice], [2]), "overflows"),
        (lambda: secure.add_encrypted([ours, ours], [2, -1]), "none negative"),
        (lambda: secure.add_encrypted([ours, theirs], [1, 1]), "one key"),
        (lambda: other.decrypt(ours), "another key"),
        (lambda: secure.PaillierKey(1024), "allow_small_key"),
    ]:
        with pytest.raises(fj.UsageError, match=message):
            call()


@pytest.mark.parametrize("protocol", [secure.pairwise_sum, secure.circular_sum, secure.paillier_sum, secure.linear_sum])
def test_bad_inputs_are_refused(protocol):
    for inputs in ([[0.5]], [1, 2], np.zeros((0, 3), int)):
        with pytest.raises(fj.UsageError, match="inputs must be whole numbers, one row a client"):
            protocol(inputs)
    for dropouts in ([2], [-1], [True, False]):
        with pytest.raises(fj.UsageError, match="dropouts must name clients from 0 to 1"):
            protocol([[1], [2]], dropouts=dropouts)


def test_without_the_extra_the_message_names_it_and_what_needs_no_library_works(monkeypatch):
    libraries = {"cryptography", "nacl", "lightphe", "gmpy2"}
    for name in libraries | {name for name in sys.modules if name.partition(".")[0] in libraries}:
        monkeypatch.setitem(sys.modules, name, None)
    assert secure.circular_sum([[1], [2]]).total == 3
    assert fj.Trait.RUNS_ON_THE_HOST not in secure.secagg().traits
    for call in (
        lambda: secure.secagg(compiled=False),
        secure.paillier,
        secure.dtahe,
        lambda: secure.intersect([1], [1]),
    ):
        with pytest.raises(fj.UsageError, match=r"fedjax-lib\[crypto\]"):
            call()
