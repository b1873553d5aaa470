"""FairRep on each client, in our reading: inputs lose their linear dependence on the sensitive attribute."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.fairness._common.cells import cell_sums, ones
from fedjax_lib.core.evaluation.groups import group_of

Inference = Callable[[fj.PyTree, fj.Batch], fj.PyTree]


def offsets_of(client: fj.Client, keep: fj.Scalar) -> jax.Array:
    """What is subtracted from the inputs of each of two groups: `(1 - keep) (A - mean A) cov(x, A) / var(A)`.

    For a binary `A` that is the group's mean input less the client's, so a client of one group changes nothing.
    """
    sums, counts = cell_sums(client, (2, 1), lambda batch: (trees.widen(batch["x"]), ones(batch)))
    counts = counts.reshape(2, *[1] * (sums.ndim - 2))
    sums = sums[:, 0]
    offsets = trees.safe_divide(sums, counts) - trees.safe_divide(sums.sum(axis=0), counts.sum())
    return (1 - keep) * jnp.where(counts > 0, offsets, 0)


def with_offsets(task: fj.Task) -> fj.Task:
    """`task` on inputs less their group's offset. Its model is the pair of the task's model and the offsets.

    The offsets are untrained state, as BatchNorm's statistics are, so the server holds the mean of the clients'.
    """

    def init(key: fj.Key, batch: fj.Batch) -> fj.PyTree:
        if "x" not in batch or not trees.is_float(batch["x"]):
            raise fj.UsageError('debias="fairrep" needs real-valued inputs in batch["x"]. Use debias="reweight".')
        return task.init(key, batch), jnp.zeros((2, *batch["x"].shape[1:]))

    def shifted(batch: fj.Batch, offsets: jax.Array) -> fj.Batch:
        return {**batch, "x": batch["x"] - trees.take(offsets, group_of(batch)).astype(batch["x"].dtype)}

    def inferring(function: Inference | None) -> Inference | None:
        return function and (lambda model, batch: function(model[0], shifted(batch, model[1])))

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward:
        result = task.loss(model[0], shifted(batch, model[1]), key)
        result = result if isinstance(result, fj.Forward) else fj.Forward(result)
        return result if result.model_state is None else result.replace(model_state=(result.model_state, model[1]))

    def split(model: fj.PyTree) -> tuple[fj.PyTree, fj.PyTree]:
        params, model_state = task.layout.split(model[0])
        return params, (model_state, model[1])

    head = task.head
    check = task.check
    return dataclasses.replace(
        task,
        init=init,
        loss=loss,
        predict=inferring(task.predict),
        features=inferring(task.features),
        metrics=inferring(task.metrics),
        head=head and (lambda model, *rest: head(model[0], *rest)),
        check=check and (lambda _, data: check(task, data)),
        layout=fj.Layout(split, lambda params, model_state: (task.layout.join(params, model_state[0]), model_state[1])),
    )


def with_fairrep(method: fj.Method, keep: fj.Scalar) -> fj.Method:
    """`method`, whose task is `with_offsets`, with each client training and predicting by its own offsets."""

    def own_state(model_state: fj.PyTree, client: fj.Client) -> fj.PyTree:
        if client.data is None:
            return model_state
        own = jnp.where(client.size > 0, offsets_of(client, keep), model_state[1])
        return model_state[0], own.astype(model_state[1].dtype)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return method.local_init({**message, "model_state": own_state(message["model_state"], client)}, client)

    def personal_model(state: fj.State, client: fj.Client) -> fj.PyTree:
        return method.task.join(fj.Model(state.params, own_state(state.model_state, client)))

    return method.extend(local_init=local_init, personal_model=personal_model)
