"""A branch that is still skipped under `vmap`, where `lax.cond` would always run both sides."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import most, varying
from fedjax_lib.core.base.types import T


def when(condition: jax.Array, change: Callable[[T], T], carry: T) -> T:
    """`change(carry)` if `condition` holds, or else `carry`. It runs only if some member of a `vmap` needs it."""
    # Not a loop of one turn or none: the compiler moves out of a loop whatever does not depend on its carry.
    anyone = most(condition.astype(jnp.int32)) > 0
    return jax.lax.cond(anyone, lambda now: varying(trees.select(condition, change(now), now)), varying, carry)
