"""Shamir's secret sharing, on arrays of Python integers modulo a prime. Holder k has the value at k + 1."""

import math
import secrets
from collections.abc import Iterable, Sequence

import numpy as np


def split(secret: np.ndarray, holders: Sequence[int], threshold: int, prime: int) -> np.ndarray:
    """One row of shares a holder. Any `threshold` rows give the secret, and fewer say nothing of it."""
    points = np.array([[holder + 1] for holder in holders], object)
    shares = np.zeros((len(holders), len(secret)), object)
    for _ in range(threshold - 1):
        shares = (shares + random_below(prime, len(secret))) * points
    return (shares + secret) % prime


def recover(shares: Sequence[np.ndarray] | np.ndarray, holders: Sequence[int], prime: int) -> np.ndarray:
    return np.array(recovery_weights(holders, prime), object) @ np.asarray(shares, object) % prime


def recovery_weights(holders: Sequence[int], prime: int) -> list[int]:
    return interpolation([holder + 1 for holder in holders], 0, prime)


def interpolation(points: Sequence[int], target: int, prime: int) -> list[int]:
    """Lagrange's weights, which take a polynomial's values at `points` to its value at `target`."""
    return [
        math.prod(target - other for other in points if other != point)
        * pow(math.prod(point - other for other in points if other != point), -1, prime)
        % prime
        for point in points
    ]


def random_below(modulus: int, count: int) -> np.ndarray:
    """Draws from the operating system's generator, uniform to within 2^-128."""
    width = width_of(modulus) + 16
    return from_bytes(secrets.token_bytes(count * width), width) % modulus


def width_of(modulus: int) -> int:
    return (modulus.bit_length() + 7) // 8


def to_bytes(values: Iterable[int], width: int) -> bytes:
    return b"".join([value.to_bytes(width, "little") for value in values])


def from_bytes(data: bytes, width: int) -> np.ndarray:
    return np.array([int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)], object)
