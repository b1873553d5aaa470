"""Threshold ElGamal in the exponent: Enc(x) = (r G, x G + r PK) for each entry."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from fedjax_lib.errors import UsageError
from fedjax_lib.secure import edwards

_REACH = 2**12


class CurveScheme:
    """DTAHE's curve variant. A ciphertext is all the first points, then all the second."""

    modulus = edwards.ORDER
    room = 2**24
    most_decryptors = None
    fixes_decryptors = False
    common = b""

    def secret(self) -> np.ndarray:
        return np.array([edwards.random_scalar()], object)

    def public_part(self, secret: np.ndarray) -> bytes:
        return edwards.from_scalar(secret[0])

    def joint_key(self, parts: Sequence[bytes]) -> bytes:
        return edwards.total(parts)

    def encrypt(self, key: bytes, values: np.ndarray) -> bytes:
        blinds = [edwards.random_scalar() for _ in values]
        pairs = zip(values.tolist(), blinds, strict=True)
        hidden = [edwards.add(edwards.from_scalar(value), edwards.multiply(blind, key)) for value, blind in pairs]
        return b"".join([*map(edwards.from_scalar, blinds), *hidden])

    def combine(self, ciphertexts: Sequence[bytes], coefficients: Sequence[int]) -> bytes:
        columns = zip(*map(edwards.points_in, ciphertexts), strict=True)
        return b"".join(edwards.total(map(edwards.multiply, coefficients, column)) for column in columns)

    def request(self, ciphertext: bytes) -> bytes:
        return ciphertext[: len(ciphertext) // 2]

    def partial(self, share: np.ndarray, ciphertext: bytes, weight: int) -> bytes:
        return b"".join(edwards.multiply(share[0], point) for point in edwards.points_in(self.request(ciphertext)))

    def decrypt(self, ciphertext: bytes, partials: Sequence[bytes], weights: Sequence[int]) -> np.ndarray:
        hidden = edwards.points_in(ciphertext[len(ciphertext) // 2 :])
        blinds = edwards.points_in(self.combine(partials, weights))
        return np.array([_logarithm(point, self.room) for point in map(edwards.subtract, hidden, blinds)], np.int64)


def _logarithm(point: bytes, room: int) -> int:
    """Baby steps and giant steps, outwards from zero, where most sums lie."""
    table = _baby_steps()
    stride = 2 * _REACH + 1
    giant = edwards.from_scalar(stride)
    above = point
    below = point
    for offset in range(0, room + stride, stride):
        if above in table:
            return table[above] + offset
        if below in table:
            return table[below] - offset
        above = edwards.subtract(above, giant)
        below = edwards.add(below, giant)
    raise UsageError(f"A sum is beyond {room:,}, the most that the curve variant decrypts. Give the inputs fewer bits.")


@functools.cache
def _baby_steps() -> dict[bytes, int]:
    steps = itertools.repeat(edwards.from_scalar(1), 2 * _REACH)
    points = itertools.accumulate(steps, edwards.add, initial=edwards.from_scalar(-_REACH))
    return {point: value for value, point in enumerate(points, start=-_REACH)}
