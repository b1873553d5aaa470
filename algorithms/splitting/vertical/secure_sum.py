"""The passive parties' outputs under secure aggregation, with the active party as its server."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib.secure import pairwise
from fedjax_lib.secure.encoding import Contents, Encoded, FixedPoint

_BITS = 24
_LEAST_RANGE = 256.0


@dataclasses.dataclass(frozen=True, eq=False)
class SecureSum:
    """A fixed-point sum. The masks cancel, so they are made only if it runs `on_host`.

    Without a `clip`, the parties agree for each batch on a power of two that holds all entries.
    """

    clip: fj.Scalar | None
    on_host: bool

    def check(self, parties: int) -> None:
        most = pairwise.ROOM // FixedPoint(self.clip, _BITS).largest
        if not 2 <= parties <= most:
            raise fj.UsageError(
                f"secure_sum needs from 2 to {most} passive parties, since the sum of one hides nothing; "
                f"the data has {parties}. Divide the columns among more, or leave it out."
            )

    def total(self, messages: Sequence[jax.Array], mask: jax.Array, key: fj.Key) -> tuple[jax.Array, jax.Array]:
        """The sum as the active party decodes it, and the number of entries that were clipped."""
        rows = jnp.where(mask[:, None], jnp.stack(messages), 0)
        clip = _range_of(jax.lax.stop_gradient(rows)) if self.clip is None else self.clip
        encoding = FixedPoint(clip, _BITS)

        def encode(party: jax.Array, message: jax.Array) -> tuple[Encoded, jax.Array]:
            contents = Contents({fj.Role.DELTA: message}, {}, None)
            return encoding.encode(contents, fj.derive(key, fj.Purpose.CLIENTS, party))

        encoded, clipped = jax.vmap(encode)(jnp.arange(len(rows)), jax.lax.stop_gradient(rows))
        (words,) = encoded.words
        summed = words.sum(axis=0, dtype=words.dtype)
        if self.on_host:
            summed = jax.pure_callback(_masked_sum, jax.typeof(summed), words, mask, vmap_method="sequential")
        # This zero carries the plain sum's derivative past the rounding, and its NaN if a party has diverged.
        plain = jnp.clip(rows, -clip, clip).sum(axis=0)
        zero = plain - jax.lax.stop_gradient(plain)
        return encoding.decode(encoded.replace(words=[summed])).payload[fj.Role.DELTA] + zero, clipped.sum()

    @staticmethod
    def overhead(parties: int) -> tuple[int, int]:
        """The bytes of one exchange's keys and shares, up and down."""
        up, down = pairwise.traffic(parties, parties, parties, 0)
        return int(sum(map(math.prod, up))), int(sum(map(math.prod, down)))


def _range_of(rows: jax.Array) -> jax.Array:
    _, exponent = jnp.frexp(jnp.abs(rows).max())
    return jnp.maximum(jnp.ldexp(1.0, exponent), _LEAST_RANGE)


def _masked_sum(words: ArrayLike, mask: ArrayLike) -> np.ndarray:
    words = np.asarray(words)
    mask = np.asarray(mask)
    total = np.zeros(words.shape[1:], words.dtype)
    if mask.any():
        total[mask] = pairwise.pairwise_sum(words[:, mask].reshape(len(words), -1)).total.reshape(mask.sum(), -1)
    return total
