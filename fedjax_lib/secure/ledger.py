"""A log of signed blocks, each holding the hash of the last. It shows tampering; it is no consensus protocol."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.errors import UsageError
from fedjax_lib.secure.protocol import library

_START = bytes(32).hex()
_ED25519 = "cryptography.hazmat.primitives.asymmetric.ed25519"


@dataclasses.dataclass(frozen=True)
class Block:
    """One entry. `body` is canonical JSON, and `signature` is the producer's, of `digest`."""

    height: int
    previous: str
    producer: int
    body: str
    signature: bytes = b""

    @property
    def digest(self) -> str:
        return digest(canonical([self.height, self.previous, self.producer, self.body]).encode())

    @property
    def record(self) -> Any:
        return json.loads(self.body)

    @property
    def line(self) -> str:
        """The block as one line of JSON."""
        return canonical(dataclasses.asdict(self) | {"body": self.record, "signature": self.signature.hex()})

    @classmethod
    def from_line(cls, line: str) -> "Block":
        """The block of which this is the `line`. No other spelling passes, or a byte could change unnoticed."""
        try:
            fields = json.loads(line)
            block = cls(**fields | {"body": canonical(fields["body"]), "signature": bytes.fromhex(fields["signature"])})
        except (ValueError, TypeError, KeyError):
            block = None
        if block is None or block.line != line:
            raise UsageError(f"This is no block of a ledger: {line!r:.60}.")
        return block


class Ledger:
    """A chain of blocks, and the Ed25519 keys of those who may produce them."""

    def __init__(self, producers: int = 1) -> None:
        checks.count("producers", producers)
        self._keys = signing_keys(producers, secrets.token_bytes(32))
        self.public_keys: list[bytes] = [key.public_key().public_bytes_raw() for key in self._keys]
        self.blocks: list[Block] = []

    @property
    def head(self) -> str:
        return self.blocks[-1].digest if self.blocks else _START

    def append(self, record: Any, producer: int = 0) -> None:
        """Add a block. Its record may hold whole numbers and strings, in lists and dictionaries."""
        if not 0 <= producer < len(self._keys):
            raise UsageError(f"producer must be from 0 to {len(self._keys) - 1}; got {producer}.")
        self.blocks.append(next_block(self.blocks[-1] if self.blocks else None, record, producer, self._keys[producer]))


def next_block(last: Block | None, record: Any, producer: int, key: Any) -> Block:
    """The block that follows `last`, or begins a chain, signed with the producer's `key`."""
    block = Block(*_place_after(last), producer, canonical(record))
    return dataclasses.replace(block, signature=key.sign(block.digest.encode()))


def first_invalid(
    blocks: Sequence[Block], public_keys: Sequence[bytes], head: str | None = None, *, after: Block | None = None
) -> int | None:
    """The height at which a chain fails, or None. Blocks cut from its end show only against a stored `head`.

    To check only a chain's later blocks, give the block that they come `after`.
    """
    place = _place_after(after)
    for block in blocks:
        signed = is_signed(block.digest, block.signature, block.producer, public_keys)
        if (block.height, block.previous) != place or not signed:
            return place[0]
        place = _place_after(block)
    return None if head in (None, place[1]) else place[0]


def signing_keys(count: int, secret: bytes) -> list[Any]:
    """Ed25519 keys, all derived from one secret."""
    from_seed = library(_ED25519).Ed25519PrivateKey.from_private_bytes
    return [from_seed(hashlib.sha256(secret + index.to_bytes(8)).digest()) for index in range(count)]


def is_signed(message: str, signature: bytes, signer: int, public_keys: Sequence[bytes]) -> bool:
    if signer not in range(len(public_keys)):
        return False
    try:
        library(_ED25519).Ed25519PublicKey.from_public_bytes(public_keys[signer]).verify(signature, message.encode())
    except library("cryptography.exceptions").InvalidSignature:
        return False
    return True


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def model_digest(model: PyTree) -> str:
    """The SHA-256 of a tree of arrays: of each leaf's path, dtype, shape and little-endian bytes, by sorted path."""
    leaves = {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(model)}
    hashed = hashlib.sha256()
    for path, leaf in sorted(leaves.items()):
        hashed.update(canonical([path, leaf.dtype.name, leaf.shape]).encode())
        hashed.update(leaf.view(f"u{leaf.itemsize}").astype(f"<u{leaf.itemsize}").tobytes())
    return hashed.hexdigest()


def canonical(record: Any) -> str:
    """JSON with sorted keys and no spaces."""

    def refuse(number: str) -> NoReturn:
        raise UsageError(f"record may hold no floats, whose text differs between programs; got {number}.")

    plain = json.loads(json.dumps(record), parse_float=refuse, parse_constant=refuse)
    return json.dumps(plain, sort_keys=True, separators=(",", ":"))


def _place_after(last: Block | None) -> tuple[int, str]:
    """The height of the next block, and the hash that it must hold."""
    return (0, _START) if last is None else (last.height + 1, last.digest)
