"""Local training that can stop between epochs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.loops import most, repeat
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Batch, T
from fedjax_lib.core.step.client import Client, Work


def train_until(
    client: Client, step: Callable[[T, Batch], T], carry: T, review: Callable[[T], T], done: Callable[[T], jax.Array]
) -> T:
    """`client.train`, with a `review` after each epoch, and no further epoch once the carry is `done`.

    Epochs that no client of a chunk needs cost nothing. Their shuffles are not those of `client.train`.
    """
    work = client.work
    per_epoch = jnp.maximum(work.batches_per_epoch(client.data.train, client.size), 1)

    def epoch(index: jax.Array, carry: T) -> T:
        steps = jnp.minimum(client.steps - index * per_epoch, per_epoch)
        key = derive(client.key, Purpose.STEPS, index)
        once = client.replace(key=key, work=Work(work.batch_size), steps=steps)
        return when((steps > 0) & ~done(carry), lambda now: review(once.train(step, now)), carry)

    return repeat(most(-(-client.steps // per_epoch)), work.steps or work.epochs or 1, epoch, carry)
