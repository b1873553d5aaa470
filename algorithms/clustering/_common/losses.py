"""How well each of several models suits a client."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import Model
from fedjax_lib.core.base.types import Batch, Key
from fedjax_lib.core.evaluation.passes import BATCH_ROWS
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.tasks.task import Task

Losses = Callable[[Batch, Key], jax.Array]
"""For each model, the sum of its losses on a batch."""


def losses_of(task: Task, models: Model, complete: Callable[[Model], Model] = lambda model: model) -> Losses:
    """The losses of a stack of models in inference. What `complete` adds to them all is computed once."""

    def losses(batch: Batch, key: Key) -> jax.Array:
        def loss(model: Model) -> jax.Array:
            # A choice has no gradient, so none of this work need be differentiated.
            model, rows = jax.lax.stop_gradient((complete(model), batch))
            values, weights = task.scores(task.join(model), rows, key)["loss"]
            return jnp.sum(values * (weights > 0) * rows.get("example_weight", 1))

        return jax.vmap(loss)(models)

    return losses


def training_losses(losses: Losses, count: int, client: Client) -> jax.Array:
    """The mean loss of each of `count` models on the client's training examples."""
    rows = min(BATCH_ROWS, -(-client.data.train.num_examples // client.data.num_clients))
    sums = client.visit(lambda sums, batch: trees.add(sums, losses(batch, client.key)), jnp.zeros(count), rows)
    return trees.safe_divide(sums, client.size)


def lowest(losses: jax.Array, among: jax.Array | bool = True) -> jax.Array:
    """The index of the lowest loss. Ties go to the first, and NaN never wins over a number."""
    return jnp.argmin(jnp.where(among & ~jnp.isnan(losses), losses, jnp.inf)).astype(jnp.int32)
