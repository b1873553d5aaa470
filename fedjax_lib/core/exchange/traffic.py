"""Exact byte counts without 64-bit integers."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_lib.core.base.checks import is_traced
from fedjax_lib.core.base.types import PyTree

_WORD = 2**32


class ByteCount(NamedTuple):
    """A number of bytes. `int(count)` is exact, and `count.rounded` is a float for use in compiled code.

    One round can move more than 32 bits can count. The float gives the magnitude and the wrapping integer
    the last digits, so counts add leaf by leaf and stay exact up to petabytes.
    """

    rounded: PyTree
    low_bits: PyTree

    @classmethod
    def of(cls, messages: ArrayLike, bytes_each: ArrayLike) -> Self:
        """So many messages of that size. For arrays, the total of their products."""
        if isinstance(bytes_each, int):
            size = np.float32(bytes_each), np.uint32(bytes_each % _WORD)
        else:
            size = jnp.float32(bytes_each), jnp.uint32(bytes_each)
        return cls(*(jnp.sum(jnp.asarray(messages).astype(each.dtype) * each, dtype=each.dtype) for each in size))

    def value(self) -> jax.Array | np.ndarray:
        """The exact counts as NumPy's int64, or the rounded ones while they are traced."""
        if is_traced(self):
            return self.rounded
        low = np.asarray(self.low_bits, np.int64)
        return low + _WORD * np.rint((np.asarray(self.rounded, np.float64) - low) / _WORD).astype(np.int64)

    def __int__(self) -> int:
        return int(self.value())

    def __float__(self) -> float:
        return float(self.value())
