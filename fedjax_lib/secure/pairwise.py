"""Secure aggregation by pairwise masks, with recovery from drop-outs (Bonawitz et al., IACR ePrint 2017/281)."""

import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base.types import Count
from fedjax_lib.secure import shamir
from fedjax_lib.secure.links import KEY_BYTES, TAG_BYTES, KeyPair, SecureLinks
from fedjax_lib.secure.protocol import (
    CLIENT,
    SERVER,
    Aborted,
    Costs,
    Dropouts,
    Outcome,
    as_inputs,
    attendance,
    library,
    require_enough,
    require_room,
    threshold_of,
)

ROOM = 2**31 - 1
STEPS = ("keys", "shares", "input", "unmasking")
_PRIME = 2**521 - 1
_SHARE_BYTES = shamir.width_of(_PRIME)
Products = list[tuple[Count, ...]]


def pairwise_sum(
    inputs: ArrayLike, *, dropouts: Dropouts = (), threshold: int | None = None, round: int = 0
) -> Outcome:
    """The sum of the inputs that arrive, while the server sees only masked ones.

    Args:
        inputs: Whole numbers, one row a client.
        dropouts: The clients who never send their input, or a mapping to the first step that each misses:
            "keys", "shares", "input" or "unmasking". One who misses only the last is still in the sum.
        threshold: With fewer clients at any step it raises `Aborted`. By default more than two thirds.
        round: The round's index, to which the derived keys are bound. All keys are fresh in any case.
    """
    inputs = as_inputs(inputs)
    costs = Costs()
    require_room(inputs, ROOM)
    threshold = threshold_of(threshold, len(inputs))
    present = attendance(len(inputs), dropouts, STEPS)

    with costs.working(CLIENT):
        clients = {index: Participant(index, threshold, round, costs) for index in present["keys"]}
    directory = {index: costs.send(CLIENT, SERVER, client.public_keys) for index, client in clients.items()}
    require_enough("keys", directory, threshold, costs)
    for index in directory:
        costs.send(SERVER, CLIENT, b"".join(keys for peer, keys in directory.items() if peer != index))

    with costs.working(CLIENT):
        letters = {index: clients[index].share(directory) for index in present["shares"]}
    for outbox in letters.values():
        for letter in outbox.values():
            costs.send(CLIENT, SERVER, letter)
    require_enough("shares", letters, threshold, costs)
    inboxes = {
        index: {peer: costs.send(SERVER, CLIENT, letters[peer][index]) for peer in letters if peer != index}
        for index in letters
    }

    total = np.zeros(inputs.shape[1], np.uint32)
    survivors = present["input"]
    for index in survivors:
        with costs.working(CLIENT):
            masked = clients[index].mask(inputs[index], inboxes[index])
        with costs.working(SERVER):
            total += costs.send(CLIENT, SERVER, masked)
    require_enough("input", survivors, threshold, costs)

    costs.send(SERVER, CLIENT, np.array(survivors, np.uint32), copies=len(survivors))
    with costs.working(CLIENT):
        revealed = {index: clients[index].reveal(survivors) for index in present["unmasking"]}
    for shares in revealed.values():
        costs.send(CLIENT, SERVER, shares)
    require_enough("unmasking", revealed, threshold, costs)

    with costs.working(SERVER):
        holders = list(revealed)[:threshold]
        seeds = shamir.recover([shamir.from_bytes(revealed[each], _SHARE_BYTES) for each in holders], holders, _PRIME)
        for index, seed in zip(letters, seeds, strict=True):
            secret = seed.to_bytes(KEY_BYTES, "little")
            if index in survivors:
                total -= _expand(secret, len(total), costs)
            else:  # The masks that it would have added cancel those that the survivors share with it.
                peers = {peer: directory[peer] for peer in survivors}
                total += _pair_masks(KeyPair(index, secret), peers, round, len(total), costs)
    return Outcome(total.view(np.int32).astype(np.int64), tuple(survivors), costs)


def traffic(asked: Count, left: Count, revealing: Count, length: int) -> tuple[Products, Products]:
    """The bytes up and down, each a sum of products, when all drop-outs are before the input."""
    keys = 2 * KEY_BYTES
    letter = 2 * _SHARE_BYTES + TAG_BYTES
    up: Products = [(asked, keys), (asked, asked - 1, letter), (left, length, 4), (revealing, asked, _SHARE_BYTES)]
    return up, [(asked, asked - 1, keys + letter), (revealing, left, 4)]


class Participant:
    """One client's side. Its methods are the protocol's steps, and what they return is all that the server sees."""

    def __init__(self, index: int, threshold: int, round: int, costs: Costs) -> None:
        self._index = index
        self._threshold = threshold
        self._round = round
        self._costs = costs
        self._for_masks = KeyPair(index)
        self._for_letters = KeyPair(index)
        self._own_seed = secrets.token_bytes(KEY_BYTES)
        self._has_revealed = False
        self.public_keys = self._for_masks.public + self._for_letters.public

    def share(self, directory: Mapping[int, bytes]) -> dict[int, bytes]:
        """A letter for each peer, with its shares of this client's own seed and of its key for masks."""
        self._directory = directory
        for_letters = {peer: keys[KEY_BYTES:] for peer, keys in directory.items()}
        self._links = SecureLinks(self._for_letters, for_letters, b"fedjax_lib secagg letters %d" % self._round)
        self._costs.operations["key agreements"] += len(directory) - 1
        both = shamir.from_bytes(self._own_seed + self._for_masks.secret, KEY_BYTES)
        rows = shamir.split(both, list(directory), self._threshold, _PRIME)
        shares = {peer: shamir.to_bytes(row, _SHARE_BYTES) for peer, row in zip(directory, rows, strict=True)}
        self._held = {self._index: shares.pop(self._index)}
        return {peer: self._links.seal(peer, text) for peer, text in shares.items()}

    def mask(self, values: np.ndarray, inbox: Mapping[int, bytes]) -> np.ndarray:
        """The input under its own mask, and under one for each peer whose letter came."""
        self._held |= {peer: self._links.open(peer, letter) for peer, letter in inbox.items()}
        peers = {peer: self._directory[peer] for peer in inbox}
        pair_masks = _pair_masks(self._for_masks, peers, self._round, len(values), self._costs)
        return values.astype(np.uint32) + _expand(self._own_seed, len(values), self._costs) + pair_masks

    def reveal(self, survivors: Sequence[int]) -> bytes:
        """Its share of each survivor's own seed, and of each other peer's key. Both together would unmask a peer."""
        alive = set(survivors) & set(self._held)
        if self._has_revealed:
            raise Aborted(f"Client {self._index} reveals its shares only once.", self._costs)
        require_enough("input", alive, self._threshold, self._costs)
        self._has_revealed = True
        held = sorted(self._held.items())
        return b"".join(both[:_SHARE_BYTES] if peer in alive else both[_SHARE_BYTES:] for peer, both in held)


def _pair_masks(keys: KeyPair, peers: Mapping[int, bytes], round: int, length: int, costs: Costs) -> np.ndarray:
    """The sum of the masks that a client shares with its peers. Of each pair, the lower adds and the higher takes."""
    total = np.zeros(length, np.uint32)
    for peer, public in peers.items():
        mask = _expand(keys.agree(peer, public[:KEY_BYTES], b"fedjax_lib secagg masks %d" % round), length, costs)
        (np.add if keys.owner < peer else np.subtract)(total, mask, out=total)
    costs.operations["key agreements"] += len(peers)
    return total


def _expand(seed: bytes, length: int, costs: Costs) -> np.ndarray:
    """A seed's ChaCha20 key stream."""
    ciphers = library("cryptography.hazmat.primitives.ciphers")
    stream = ciphers.Cipher(ciphers.algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
    costs.operations["vector operations"] += 1
    return np.frombuffer(stream.update(bytes(4 * length)), "<u4")
