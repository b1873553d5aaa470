"""The group of prime order on Ed25519, from libsodium, which itself refuses zero and the identity."""

import functools
import hashlib
import secrets
from collections.abc import Iterable

from fedjax_lib.secure.protocol import library

ORDER = 2**252 + 27742317777372353535851937790883648493
POINT_BYTES = 32
IDENTITY = (1).to_bytes(POINT_BYTES, "little")


def random_scalar() -> int:
    return 1 + secrets.randbelow(ORDER - 1)


def from_scalar(scalar: int) -> bytes:
    """That multiple of the base point."""
    if scalar % ORDER == 0:
        return IDENTITY
    return library("nacl.bindings").crypto_scalarmult_ed25519_base_noclamp(_as_bytes(scalar))


def from_hash(data: bytes) -> bytes:
    """A point whose logarithm nobody knows. One image of the map covers part of the group; a sum of two is uniform."""
    digest = hashlib.sha512(data).digest()
    to_point = library("nacl.bindings").crypto_core_ed25519_from_uniform
    return add(to_point(digest[:32]), to_point(digest[32:]))


def multiply(scalar: int, point: bytes) -> bytes:
    if scalar % ORDER == 0 or point == IDENTITY:
        return IDENTITY
    if scalar == 1:
        return point
    return library("nacl.bindings").crypto_scalarmult_ed25519_noclamp(_as_bytes(scalar), point)


def add(point: bytes, other: bytes) -> bytes:
    return library("nacl.bindings").crypto_core_ed25519_add(point, other)


def subtract(point: bytes, other: bytes) -> bytes:
    return library("nacl.bindings").crypto_core_ed25519_sub(point, other)


def total(points: Iterable[bytes]) -> bytes:
    return functools.reduce(add, points)


def points_in(message: bytes) -> list[bytes]:
    return [message[at : at + POINT_BYTES] for at in range(0, len(message), POINT_BYTES)]


def _as_bytes(scalar: int) -> bytes:
    return (scalar % ORDER).to_bytes(POINT_BYTES, "little")
