"""Exact byte counts without 64-bit integers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base.checks import is_traced

_WORD = 2**32


class ByteCount(NamedTuple):
    """A number of bytes. `int(count)` is exact, and `count.rounded` is a float for use in compiled code.

    One round can move more than 32 bits can count. The float gives the magnitude and the wrapping integer
    the last digits, so counts add leaf by leaf and stay exact up to petabytes.
    """

    rounded: Any
    low_bits: Any

    @classmethod
    def of(cls, messages: Any, bytes_each: int) -> "ByteCount":
        messages = jnp.asarray(messages)
        return cls(
            messages.astype(jnp.float32) * np.float32(bytes_each),
            messages.astype(jnp.uint32) * np.uint32(bytes_each % _WORD),
        )

    @classmethod
    def total(cls, sizes: Any) -> "ByteCount":
        """The sum of messages of different sizes."""
        return cls(jnp.sum(sizes, dtype=jnp.float32), jnp.sum(sizes, dtype=jnp.uint32))

    def value(self) -> Any:
        """The exact counts as NumPy's int64, or the rounded ones while they are traced."""
        if is_traced(self):
            return self.rounded
        low = np.asarray(self.low_bits, np.int64)
        return low + _WORD * np.rint((np.asarray(self.rounded, np.float64) - low) / _WORD).astype(np.int64)

    def __int__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())
