"""A branch that is still skipped under `vmap`, where `lax.cond` would always run both sides."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from fedjax_lib.core import trees
from fedjax_lib.core.loops import repeat
from fedjax_lib.core.types import T


def when(condition: jax.Array, change: Callable[[T], T], carry: T) -> T:
    """`change(carry)` if `condition` holds, or else `carry`. It runs only if some member of a `vmap` needs it."""
    return repeat(most(condition.astype(jnp.int32)), 1, lambda _, now: trees.select(condition, change(now), now), carry)


@custom_vmap
def most(count: jax.Array) -> jax.Array:
    """One maximum for all the members of every enclosing `vmap`. `repeat` differentiates only with such a length."""
    return count


most.def_vmap(lambda size, batched, count: (most(count.max(axis=0)), False))
