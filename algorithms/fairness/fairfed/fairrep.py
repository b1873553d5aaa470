"""FairRep on each client, in our reading: inputs lose their linear dependence on the sensitive attribute."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.fairness._common.cells import cell_sums, ones
from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Scalar
from fedjax_lib.core.evaluation.groups import group_of
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.task import Forward, Layout, Task
from fedjax_lib.errors import UsageError


def offsets_of(client: Client, keep: Scalar) -> jax.Array:
    """What is subtracted from the inputs of each of two groups: `(1 - keep) (A - mean A) cov(x, A) / var(A)`.

    For a binary `A` that is the group's mean input less the client's, so a client of one group changes nothing.
    """
    sums, counts = cell_sums(client, (2, 1), lambda batch: (trees.widen(batch["x"]), ones(batch)))
    sums, counts = sums[:, 0], counts.reshape(2, *[1] * (sums.ndim - 2))
    offsets = trees.safe_divide(sums, counts) - trees.safe_divide(sums.sum(axis=0), counts.sum())
    return (1 - keep) * jnp.where(counts > 0, offsets, 0)


def with_offsets(task: Task) -> Task:
    """`task` on inputs less their group's offset. Its model is the pair of the task's model and the offsets.

    The offsets are untrained state, as BatchNorm's statistics are, so the server holds the mean of the clients'.
    """

    def init(key: Key, batch: Batch) -> PyTree:
        if "x" not in batch or not trees.is_float(batch["x"]):
            raise UsageError('debias="fairrep" needs real-valued inputs in batch["x"]. Use debias="reweight".')
        return task.init(key, batch), jnp.zeros((2, *batch["x"].shape[1:]))

    def shifted(function: Callable[..., Any] | None) -> Any:
        def call(model: PyTree, batch: Batch, *rest: Any) -> Any:
            x = batch["x"] - trees.take(model[1], group_of(batch)).astype(batch["x"].dtype)
            return function(model[0], {**batch, "x": x}, *rest)  # type: ignore[misc]

        return function and call

    def loss(model: PyTree, batch: Batch, key: Key) -> Forward:
        result = shifted(task.loss)(model, batch, key)
        result = result if isinstance(result, Forward) else Forward(result)
        return result if result.model_state is None else result.replace(model_state=(result.model_state, model[1]))

    def split(model: PyTree) -> tuple[PyTree, PyTree]:
        params, model_state = task.layout.split(model[0])
        return params, (model_state, model[1])

    head, check = task.head, task.check
    return dataclasses.replace(
        task,
        init=init,
        loss=loss,
        predict=shifted(task.predict),
        features=shifted(task.features),
        metrics=shifted(task.metrics),
        head=head and (lambda model, *rest: head(model[0], *rest)),
        check=check and (lambda _, data: check(task, data)),
        layout=Layout(split, lambda params, model_state: (task.layout.join(params, model_state[0]), model_state[1])),
    )


def with_fairrep(method: Method, keep: Scalar) -> Method:
    """`method`, whose task is `with_offsets`, with each client training and predicting by its own offsets."""

    def own_state(model_state: PyTree, client: Client) -> PyTree:
        if client.data is None:
            return model_state
        own = jnp.where(client.size > 0, offsets_of(client, keep), model_state[1])
        return model_state[0], own.astype(model_state[1].dtype)

    def local_init(message: Message, client: Client) -> Local:
        return method.local_init({**message, "model_state": own_state(message["model_state"], client)}, client)

    def personal_model(state: State, client: Client) -> PyTree:
        return method.task.layout.join(state.params, own_state(state.model_state, client))

    return method.extend(local_init=local_init, personal_model=personal_model)
