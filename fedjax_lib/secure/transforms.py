"""The aggregation protocols as uplink transforms. Each gives the same fixed-point sum of the replies that arrive."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import Arrivals, Uplink
from fedjax_lib.secure import circular, pairwise
from fedjax_lib.secure.committee import Variant, make_scheme, require_decryptable
from fedjax_lib.secure.encoding import FixedPoint
from fedjax_lib.secure.hosting import sum_on_host
from fedjax_lib.secure.linear import linear_sum
from fedjax_lib.secure.masking import Summed, masking_transform
from fedjax_lib.secure.packed_paillier import SAFE_KEY_BITS, PaillierKey, check_key_bits, paillier_sum
from fedjax_lib.secure.protocol import Outcome, library


def secagg(threshold: Scalar = 2 / 3, clip: Scalar | None = None, bits: int = 20, compiled: bool = True) -> Uplink:
    """Secure aggregation by pairwise masks, which survives drop-outs (IACR ePrint 2017/281).

    Args:
        threshold: More than this share of the clients who were asked must answer, or the round is aborted.
        clip: Cuts a delta's entries at this size, and counts them in the metric out_of_range. By default none is cut.
        bits: The width of an entry, which spans ±clip or else ±8. 20 leaves room for 4,095 clients.
        compiled: Whether to leave out the masks, which cancel. The sum, the aborts and the traffic are the
            protocol's, bit for bit, and nothing leaves the compiled round.
    """
    checks.number("threshold", threshold, at_least=0, below=1)
    if not compiled:
        library("cryptography")

    def as_if_masked(arrivals: Arrivals, words: list[jax.Array]) -> Summed:
        asked = arrivals.members.asked.sum()
        left = arrivals.members.responds.sum()
        aborted = left < _needed(threshold, asked)
        up, down = pairwise.traffic(asked, left, jnp.where(aborted, 0, left), sum(each.size for each in words))
        return Summed(words, aborted, _bytes(up), _bytes(down))

    def masked(arrivals: Arrivals, rows: list[jax.Array]) -> Summed:
        needed = _needed(threshold, arrivals.members.asked.sum())
        return sum_on_host(pairwise.pairwise_sum, arrivals, rows, threshold=needed, round=arrivals.state.round)

    summation = as_if_masked if compiled else masked
    return masking_transform("secagg", FixedPoint(clip, bits), summation, room=pairwise.ROOM, on_host=not compiled)


def turbo_aggregate(group_size: int | None = None, clip: Scalar | None = None, bits: int = 20) -> Uplink:
    """Secure aggregation that passes a coded sum from group to group (arXiv 2002.04156, in our reading).

    Args:
        group_size: The round is aborted if a group loses more than half. By default the even number nearest to
            log2 of the cohort's size, and at least 4.
        clip: Cuts a delta's entries at this size, and counts them in the metric out_of_range. By default none is cut.
        bits: The width of an entry, which spans ±clip or else ±8. 20 leaves room for 2,047 clients.
    """
    if group_size is not None:
        checks.count("group_size", group_size, at_least=2)
    protocol = functools.partial(circular.circular_sum, group_size=group_size)

    def summation(arrivals: Arrivals, rows: list[jax.Array]) -> Summed:
        return sum_on_host(protocol, arrivals, rows, seed=jax.random.bits(arrivals.key, dtype=jnp.uint32))

    return masking_transform("turbo_aggregate", FixedPoint(clip, bits), summation, room=circular.ROOM, on_host=True)


def paillier(
    key_bits: int = SAFE_KEY_BITS, clip: Scalar | None = None, bits: int = 20, allow_small_key: bool = False
) -> Uplink:
    """Aggregation under Paillier encryption, with many entries to a ciphertext. A key holder decrypts the sum.

    Args:
        key_bits: The size of the key.
        clip: Cuts a delta's entries at this size, and counts them in the metric out_of_range. By default none is cut.
        bits: The width of an entry, which spans ±clip or else ±8. 20 leaves room for 4,095 clients.
        allow_small_key: Whether a key of fewer than 2048 bits, which is not safe, is accepted.
    """
    check_key_bits(key_bits, allow_small_key)
    for module in ("gmpy2", "lightphe"):
        library(module)
    key = functools.cache(lambda: PaillierKey(key_bits, allow_small_key=allow_small_key))

    def protocol(inputs: np.ndarray, dropouts: Sequence[int]) -> Outcome:
        return paillier_sum(inputs, dropouts=dropouts, key=key(), value_bits=bits + 1)

    summation = functools.partial(sum_on_host, protocol)
    return masking_transform("paillier", FixedPoint(clip, bits), summation, room=2**31 - 1, on_host=True, aborts=False)


def dtahe(
    variant: Variant = "lattice", threshold: Scalar = 2 / 3, clip: Scalar | None = None, bits: int = 20
) -> Uplink:
    """Aggregation under a key that the clients share, and a contract that checks the server's query (our reading).

    Clients weight their own replies, so the server's coefficients are all 1.

    Args:
        variant: "lattice" for BFV, or "curve" for ElGamal on Ed25519.
        threshold: More than this share of the clients who were asked must answer, or the round is aborted.
        clip: Cuts a delta's entries at this size, and counts them in the metric out_of_range. By default none is cut.
        bits: The width of an entry, which spans ±clip or else ±8. 20 leaves room for 4,095 clients, or
            for 32 on the curve, where decryption also takes longer the larger a sum is.
    """
    checks.number("threshold", threshold, at_least=0, below=1)
    scheme = make_scheme(variant)
    protocol = functools.partial(linear_sum, variant=variant)
    for module in ("cryptography", "nacl" if variant == "curve" else "gmpy2"):
        library(module)

    def summation(arrivals: Arrivals, rows: list[jax.Array]) -> Summed:
        if not checks.is_traced(threshold):
            with jax.ensure_compile_time_eval():
                require_decryptable(scheme, int(_needed(threshold, arrivals.cohort.size)))
        return sum_on_host(protocol, arrivals, rows, threshold=_needed(threshold, arrivals.members.asked.sum()))

    return masking_transform("dtahe", FixedPoint(clip, bits), summation, room=scheme.room, on_host=True)


def _needed(threshold: Scalar, asked: Scalar) -> jax.Array:
    """The fewest that are more than a share of those asked. The margin keeps 2/3 of 3 from falling short of 2."""
    return jnp.minimum(jnp.floor(threshold * (1 + 1e-6) * asked).astype(int) + 1, asked)


def _bytes(products: Sequence[Sequence[Scalar]]) -> ByteCount:
    """A sum of products, any of which may pass 32 bits."""

    def total(dtype: DTypeLike) -> jax.Array:
        return jnp.asarray(sum(math.prod(jnp.asarray(factor).astype(dtype) for factor in each) for each in products))

    return ByteCount(total(jnp.float32), total(jnp.uint32))
