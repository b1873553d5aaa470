"""Paillier encryption of vectors, with many entries to a plaintext, and the weighted sum that it allows."""

import dataclasses
import functools
import math
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError
from fedjax_lib.secure import shamir
from fedjax_lib.secure.protocol import CLIENT, SERVER, Costs, Outcome, as_inputs, as_integers, attendance, library

KEY_HOLDER = "key holder"
SAFE_KEY_BITS = 2048


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a vector lies in plaintexts: each entry is shifted to be positive, in a slot with room for the sum.

    Attributes:
        modulus: The public key.
        length: The number of entries.
        value_bits: Entries are at least -2^(value_bits - 1), and less than 2^(value_bits - 1).
        capacity: The most that the weights of a sum may add up to.
    """

    modulus: int
    length: int
    value_bits: int = 21
    capacity: int = 1

    def __post_init__(self) -> None:
        for name in ("length", "value_bits", "capacity"):
            checks.count(name, getattr(self, name))
        if self.slot_bits > 63:
            raise UsageError(f"value_bits and the weights need slots of {self.slot_bits} bits; the most is 63.")

    @property
    def slot_bits(self) -> int:
        return self.value_bits + self.capacity.bit_length()

    @property
    def slots(self) -> int:
        return (self.modulus.bit_length() - 1) // self.slot_bits

    @property
    def shift(self) -> int:
        return 2 ** (self.value_bits - 1)

    def encrypt(self, values: ArrayLike) -> "Encrypted":
        values = as_integers("values", values, axes=[1], meaning="in one row")
        if len(values) != self.length or values.min() < -self.shift or values.max() >= self.shift:
            raise UsageError(
                f"values must be {self.length} numbers of {self.value_bits} bits with their sign; got {len(values)}, "
                f"from {values.min()} to {values.max()}. Raise value_bits, or scale them down."
            )
        scheme = _scheme(self.modulus)
        shifted = (values + self.shift).tolist()
        pack = library("gmpy2").pack
        plaintexts = [pack(shifted[at : at + self.slots], self.slot_bits) for at in range(0, self.length, self.slots)]
        # (1 + n)^x is 1 + x n, which saves a power. The library's own random factor is not the operating system's.
        blinds = [scheme.encrypt(0, _random_unit(self.modulus)) for _ in plaintexts]
        chunks = (int(scheme.add(1 + x * self.modulus, blind)) for x, blind in zip(plaintexts, blinds, strict=True))
        return Encrypted(self, tuple(chunks), weight=1)


@dataclasses.dataclass(frozen=True)
class Encrypted:
    """An encrypted vector, or a sum of several whose weights add up to `weight`."""

    packing: Packing
    chunks: tuple[int, ...]
    weight: int

    def __bytes__(self) -> bytes:
        return shamir.to_bytes(self.chunks, 2 * shamir.width_of(self.packing.modulus))


def add_encrypted(vectors: Sequence[Encrypted], weights: ArrayLike) -> Encrypted:
    """The weighted sum. It takes no secret."""
    weights = _as_weights(weights, len(vectors))
    packing = vectors[0].packing
    if any(vector.packing != packing for vector in vectors):
        raise UsageError("vectors must all be encrypted with one key and one packing.")
    weight = sum(times * vector.weight for times, vector in zip(weights, vectors, strict=True))
    if weight > packing.capacity:
        raise UsageError(f"weights add up to {weight}, which overflows slots with a capacity of {packing.capacity}.")
    scheme = _scheme(packing.modulus)
    columns = zip(*(vector.chunks for vector in vectors), strict=True)
    sums = (functools.reduce(scheme.add, map(scheme.multiply_by_constant, column, weights)) for column in columns)
    return Encrypted(packing, tuple(map(int, sums)), weight)


class PaillierKey:
    """A fresh secret key. Its `modulus` is the public key.

    Args:
        key_bits: The size of the modulus.
        allow_small_key: Whether fewer than 2048 bits, which are not safe, are accepted.
    """

    def __init__(self, key_bits: int = SAFE_KEY_BITS, *, allow_small_key: bool = False) -> None:
        check_key_bits(key_bits, allow_small_key)
        p = _random_prime(key_bits // 2)
        q = _random_prime(key_bits - key_bits // 2)
        self.modulus = p * q
        self._totient = (p - 1) * (q - 1)

    def decrypt(self, vector: Encrypted) -> np.ndarray:
        packing = vector.packing
        if packing.modulus != self.modulus:
            raise UsageError("vector was encrypted with another key.")
        scheme = _scheme(self.modulus, self._totient)
        mask = 2**packing.slot_bits - 1
        plaintexts = [int(scheme.decrypt(chunk)) for chunk in vector.chunks]
        slots = [plain >> (at * packing.slot_bits) & mask for plain in plaintexts for at in range(packing.slots)]
        return np.array(slots[: packing.length], np.int64) - vector.weight * packing.shift


def paillier_sum(
    inputs: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    dropouts: Collection[int] = (),
    key: PaillierKey | None = None,
    value_bits: int = 21,
) -> Outcome:
    """The weighted sum of the inputs that arrive. The server adds ciphertexts, and the key's holder decrypts the sum.

    Args:
        inputs: Whole numbers, one row a client.
        weights: A whole number for each client, none negative. By default 1.
        dropouts: The clients who send nothing.
        key: By default a fresh one of 2048 bits.
        value_bits: The width of an input, with its sign.
    """
    inputs = as_inputs(inputs)
    costs = Costs()
    weights = _as_weights([1] * len(inputs) if weights is None else weights, len(inputs))
    survivors = attendance(len(inputs), dropouts)["input"]
    with costs.working(KEY_HOLDER):
        key = key or PaillierKey()
    packing = Packing(key.modulus, inputs.shape[1], value_bits, max(sum(weights), 1))
    public_key = costs.send(KEY_HOLDER, SERVER, shamir.to_bytes([key.modulus], shamir.width_of(key.modulus)))
    costs.send(SERVER, CLIENT, public_key, copies=len(inputs))
    if not survivors:
        return Outcome(np.zeros(packing.length, np.int64), (), costs)

    with costs.working(CLIENT):
        vectors = [packing.encrypt(inputs[client]) for client in survivors]
    for vector in vectors:
        costs.send(CLIENT, SERVER, bytes(vector))
        costs.operations["encryptions"] += len(vector.chunks)
    with costs.working(SERVER):
        combined = add_encrypted(vectors, [weights[client] for client in survivors])
    costs.send(SERVER, KEY_HOLDER, bytes(combined))
    with costs.working(KEY_HOLDER):
        total = key.decrypt(combined)
    return Outcome(costs.send(KEY_HOLDER, SERVER, total), tuple(survivors), costs)


def check_key_bits(key_bits: int, allow_small_key: bool) -> None:
    checks.count("key_bits", key_bits, at_least=128)
    if key_bits < SAFE_KEY_BITS and not allow_small_key:
        raise UsageError(
            f"key_bits must be at least {SAFE_KEY_BITS}; got {key_bits}. For a test, set allow_small_key=true."
        )


def _as_weights(weights: ArrayLike, count: int) -> list[int]:
    array = as_integers("weights", weights, axes=[1], meaning="one a vector")
    if len(array) != count or array.min() < 0:
        raise UsageError(f"weights must be {count} numbers, none negative; got {array}.")
    return array.tolist()


def _scheme(modulus: int, totient: int | None = None) -> Any:
    """LightPHE's Paillier, on GMP's integers."""
    n = library("gmpy2").mpz(modulus)
    keys = {"public_key": {"g": n + 1, "n": n}, "private_key": {"phi": totient}}
    return library("lightphe.cryptosystems.Paillier").Paillier(keys)


def _random_prime(bits: int) -> int:
    """With its two top bits set, so that a product of two has the full size. LightPHE's own may have any size."""
    is_prime = library("gmpy2").is_prime
    while not is_prime(candidate := secrets.randbits(bits) | 3 << (bits - 2) | 1, 40):
        pass
    return candidate


def _random_unit(modulus: int) -> int:
    while math.gcd(unit := secrets.randbelow(modulus), modulus) != 1:
        pass
    return unit
