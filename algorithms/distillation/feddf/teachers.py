"""The models that a cohort returned, of all architectures, as an ensemble."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.distillation.feddf.server_data import accuracy
from fedjax_lib.core.placement.map_clients import Results, map_clients

DropWorst = Literal["off", "chance", "outliers"]
Question = Callable[[fj.Task, fj.PyTree, fj.Batch], fj.PyTree]
"""From a teacher's task, its model and some inputs to its answer."""

_ABOVE_CHANCE = 1.2
_OUTLIER_DEVIATIONS = 1.5


def accuracies(groups: Sequence[fj.Group], examples: fj.Batch) -> jax.Array:
    """The accuracy of each member's model; 0 without a usable reply."""
    score = partial(accuracy, data=groups[0].inbox.cohort.data)
    return _ask(groups, score, examples, None).stacked


def weighted_sum(groups: Sequence[fj.Group], weights: jax.Array, question: Question, inputs: fj.Batch) -> fj.PyTree:
    """The sum of the answers of the usable replies' models, each times its member's weight."""
    return _ask(groups, question, inputs, weights).summed


def good_enough(rule: DropWorst, scores: jax.Array, usable: jax.Array, classes: int) -> jax.Array:
    """Which of the `usable` models, whose accuracies are `scores`, survive drop-worst."""
    if rule == "off":
        return usable
    kept = usable & (scores >= _ABOVE_CHANCE / classes)
    if rule == "chance":
        return kept
    others = usable & (jnp.arange(len(scores)) != jnp.argmax(scores))
    floor = jnp.mean(scores, where=others) - _OUTLIER_DEVIATIONS * jnp.std(scores, where=others)
    # Equal scores may lie a rounding error below their own mean.
    outliers = others & (scores < floor) & ~jnp.isclose(scores, floor)
    return jnp.where((kept == usable).all(), kept & ~outliers, kept)


def _ask(groups: Sequence[fj.Group], question: Question, inputs: fj.Batch, weights: jax.Array | None) -> Results:
    """Run the returned models as their clients ran: over the devices, in chunks, and only those that exist."""

    def ask_group(group: fj.Group) -> Results:
        task = group.method.task
        inbox = group.inbox
        cohort = inbox.cohort

        def visit(member: tuple[fj.Reply, jax.Array | None], state: fj.State, *_: object) -> Results:
            reply, weight = member
            model = task.join(fj.Model(trees.add(state.params, reply.delta), reply.model_state))
            answer = question(task, model, state.server["inputs"])
            return Results(stacked=answer) if weight is None else Results(summed=trees.scale(answer, weight))

        # Arrays reach the devices as arguments: `shard_map` cannot index one that it closes over.
        state = group.state.replace(server={"inputs": inputs})
        costs = inbox.usable.astype(jnp.int32)
        results = map_clients(visit, (inbox.rows, weights), costs, None, state, cohort.data, cohort.execution)
        return results._replace(kept=None)

    return jax.tree.map(lambda *parts: sum(parts), *map(ask_group, groups))
