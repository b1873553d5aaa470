"""Threshold BFV, for addition only, in Z_q[X] / (X^4096 + 1)."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np

from fedjax_lib.secure import shamir
from fedjax_lib.secure.protocol import library

DEGREE = 4096
MODULUS = 2**109 - 31
_PLAIN_MODULUS = 2**32
_FLOOD = 2**68
_ERROR_COINS = 21
_SLOT_BITS = 256
_WIDTH = shamir.width_of(MODULUS)


class LatticeScheme:
    """DTAHE's lattice variant: Enc(x) = (b v + e + x floor(q / P), A v + e') for each block of 4096 entries.

    A ciphertext is all the second polynomials, then those coefficients of the first that hold an entry.
    """

    modulus = MODULUS
    room = _PLAIN_MODULUS // 2 - 1
    most_decryptors = 128  # The noise of more could reach the plaintext.
    fixes_decryptors = True

    def __init__(self) -> None:
        self.common = secrets.token_bytes(32)
        stream = hashlib.shake_256(self.common).digest(DEGREE * 32)
        self._uniform = shamir.from_bytes(stream, 32) % MODULUS

    def secret(self) -> np.ndarray:
        return _ternary()

    def public_part(self, secret: np.ndarray) -> bytes:
        return _write(_errors(DEGREE) - multiply(self._uniform, secret))

    def joint_key(self, parts: Sequence[bytes]) -> bytes:
        return self.combine(parts, [1] * len(parts))

    def encrypt(self, key: bytes, values: np.ndarray) -> bytes:
        joint = _read(key)
        blinds = [_ternary() for _ in range(0, len(values), DEGREE)]
        first, second = (np.concatenate([multiply(by, blind) for blind in blinds]) for by in (joint, self._uniform))
        both = np.concatenate([second, first[: len(values)] + values.astype(object) * (MODULUS // _PLAIN_MODULUS)])
        return _write(both + _errors(len(both)))

    def combine(self, ciphertexts: Sequence[bytes], coefficients: Sequence[int]) -> bytes:
        return _write(sum(times * _read(each) for times, each in zip(coefficients, ciphertexts, strict=True)))

    def request(self, ciphertext: bytes) -> bytes:
        block = DEGREE * _WIDTH
        return ciphertext[: -(-len(ciphertext) // (2 * block)) * block]

    def partial(self, share: np.ndarray, ciphertext: bytes, weight: int) -> bytes:
        """The weight comes before the noise, which it would otherwise blow up."""
        blocks = _read(self.request(ciphertext)).reshape(-1, DEGREE)
        weighted = share * weight
        length = len(ciphertext) // _WIDTH - blocks.size
        products = np.concatenate([multiply(block, weighted) for block in blocks])[:length]
        return _write(products + shamir.random_below(2 * _FLOOD + 1, length) - _FLOOD)

    def decrypt(self, ciphertext: bytes, partials: Sequence[bytes], weights: Sequence[int]) -> np.ndarray:
        noisy = sum(map(_read, partials), _read(ciphertext[len(self.request(ciphertext)) :])) % MODULUS
        plain = (noisy * _PLAIN_MODULUS + MODULUS // 2) // MODULUS % _PLAIN_MODULUS
        return plain.astype(np.uint32).view(np.int32).astype(np.int64)


def multiply(polynomial: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The exact product in the ring, from one product of integers that hold a coefficient every 256 bits."""
    gmpy2 = library("gmpy2")
    left, right = (gmpy2.pack((each % MODULUS).tolist(), _SLOT_BITS) for each in (polynomial, other))
    slots = shamir.from_bytes(int(left * right).to_bytes(2 * DEGREE * _SLOT_BITS // 8, "little"), _SLOT_BITS // 8)
    return (slots[:DEGREE] - slots[DEGREE:]) % MODULUS


def _ternary() -> np.ndarray:
    return shamir.random_below(3, DEGREE) - 1


def _errors(count: int) -> np.ndarray:
    """Centred binomial noise."""
    coins = np.frombuffer(secrets.token_bytes(8 * count), np.uint32).reshape(2, count) % 2**_ERROR_COINS
    return np.subtract(*np.bitwise_count(coins).astype(np.int64)).astype(object)


def _write(coefficients: np.ndarray | int) -> bytes:
    return shamir.to_bytes(np.asarray(coefficients, object) % MODULUS, _WIDTH)


def _read(message: bytes) -> np.ndarray:
    return shamir.from_bytes(message, _WIDTH)
