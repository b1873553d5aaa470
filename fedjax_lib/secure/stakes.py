"""A ledger of models, kept by stations that elect its producers with their stakes. It has one line of JSON a block.

The first block holds the public keys and the rules. Each later one is a round: every station's signed record of its
model, the producers that accepted it, the hash of the new global model, and the stakes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedjax_lib.core.base.types import PyTree
from fedjax_lib.secure.ledger import Block, canonical, first_invalid, is_signed, model_digest, next_block, signing_keys
from fedjax_lib.secure.protocol import library

FIRST_COINS = 100
_MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, ZeroDivisionError)


class Proposal(NamedTuple):
    """A station's model, the examples behind it, and the producers that accept it."""

    station: int
    examples: int
    model: PyTree
    accepted_by: list[int]


class Signers:
    """The stations' keys. One `secret` always gives the same keys, and so the same blocks."""

    def __init__(self, secret: bytes, stations: int) -> None:
        self._keys = signing_keys(stations, secret)

    def open(self, model: PyTree, stakes: list[int], producers: int, votes: list[int]) -> str:
        """The first line, which station 0 signs."""
        public_keys = [key.public_key().public_bytes_raw().hex() for key in self._keys]
        rules = {"keys": public_keys, "producers": producers, "votes": votes}
        return next_block(None, rules | {"model": model_digest(model), "stakes": stakes}, 0, self._keys[0]).line

    def extend(
        self, previous: str, producer: int, proposals: Sequence[Proposal], model: PyTree, stakes: list[int]
    ) -> str:
        """The line after `previous`."""
        last = Block.from_line(previous)
        records = [self._record(last.height + 1, proposal) for proposal in proposals]
        body = {"records": records, "model": model_digest(model), "stakes": stakes}
        return next_block(last, body, producer, self._keys[producer]).line

    def _record(self, round_number: int, proposal: Proposal) -> dict[str, Any]:
        station, examples, model, accepted_by = proposal
        claim = {"round": round_number, "station": station, "examples": examples, "model": model_digest(model)}
        signature = self._keys[station].sign(canonical(claim).encode())
        return {"claim": claim, "signature": signature.hex(), "accepted_by": accepted_by}


class Replay(NamedTuple):
    """What a ledger comes to, as far as it is valid.

    Attributes:
        first_invalid: The height of the first block that fails, or None. A block's height is its round.
        blocks: The blocks before that.
        stakes: The stations' coins after them.
    """

    first_invalid: int | None
    blocks: list[Block]
    stakes: list[int]


def replay(ledger: str | bytes, head: str | None = None) -> Replay:
    """Check the text of a ledger: every hash and signature, each block's producer, and the stakes by the rules.

    The keys are read from its first block. So blocks cut from the end, and a whole chain made again under other keys,
    show only against `head`: the `digest` of the last block, stored elsewhere.
    """
    library("cryptography")  # Its absence is no fault of the ledger's.
    lines = (ledger.encode() if isinstance(ledger, str) else ledger).removesuffix(b"\n").split(b"\n")
    audit = _Audit()
    for height, line in enumerate(lines):
        try:
            lawful = audit.admit(Block.from_line(line.decode()))
        except _MALFORMED:
            lawful = False
        if not lawful:
            return Replay(height, audit.blocks, audit.stakes)
    return Replay(None if head in (None, audit.blocks[-1].digest) else len(lines), audit.blocks, audit.stakes)


class _Audit:
    """The rules, applied block by block."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.stakes: list[int] = []
        self._producers: list[int] = []
        self._turn = 0

    def admit(self, block: Block) -> bool:
        """Add `block` if it may come next."""
        rules = (self.blocks[0] if self.blocks else block).record
        body = block.record
        keys = [bytes.fromhex(key) for key in rules["keys"]]
        if first_invalid([block], keys, after=self.blocks[-1] if self.blocks else None) is not None:
            return False
        if self.blocks:
            if (place := self._turn % rules["producers"]) == 0:
                self._producers = _elected(rules["votes"], self.stakes)[: rules["producers"]]
            lawful = (
                block.producer == self._producers[place]
                and _are_genuine(body["records"], block.height, keys, self._producers)
                and body["stakes"] == _paid(self.stakes, body["records"], len(self._producers))
            )
            self._turn += bool(body["records"])  # A round that did not count uses up no turn.
        else:
            lawful = sum(body["stakes"]) == FIRST_COINS
        if lawful:
            self.blocks.append(block)
            self.stakes = body["stakes"]
        return lawful


def _elected(votes: list[int], stakes: list[int]) -> list[int]:
    """The stations by the coins behind them, and then by their ids."""
    backing = [0] * len(stakes)
    for candidate, stake in zip(votes, stakes, strict=True):
        backing[candidate] += stake
    return sorted(range(len(stakes)), key=lambda station: -backing[station])


def _paid(stakes: list[int], records: list[Any], producers: int) -> list[int]:
    earners = {each["claim"]["station"] for each in records if 2 * len(set(each["accepted_by"])) > producers}
    return [stake + (station in earners) for station, stake in enumerate(stakes)]


def _are_genuine(records: list[Any], height: int, keys: list[bytes], producers: list[int]) -> bool:
    """Whether each record is signed by its station for this round, and only producers have judged it."""
    return all(
        each["claim"]["round"] == height
        and set(each["accepted_by"]) <= set(producers)
        and is_signed(canonical(each["claim"]), bytes.fromhex(each["signature"]), each["claim"]["station"], keys)
        for each in records
    )
