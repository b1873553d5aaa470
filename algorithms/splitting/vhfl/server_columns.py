"""A model of which some inputs are the server's, and reach the rest only through its encoder."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core.base import frozen
from fedjax_lib.datasets.vertical import ColumnIndex, column_axis

Columns = Sequence[str] | Sequence[int]


class ServerInputs(NamedTuple):
    """Which of an example's flattened inputs the server holds, and the `slots` among them that its embedding fills.

    Both are arrays in the model's state, so that no shape depends on the columns. A slot past the end is not used.
    """

    held: jax.Array
    slots: jax.Array

    @classmethod
    def of(cls, held: np.ndarray, embedding_size: int) -> "ServerInputs":
        slots = np.concatenate([np.flatnonzero(held), held.size + np.arange(embedding_size)])[:embedding_size]
        return cls(jnp.asarray(held.ravel()), jnp.asarray(slots, jnp.int32))

    @property
    def width(self) -> jax.Array:
        """The numbers that travel for each example."""
        return jnp.sum(self.slots < len(self.held))


def held_inputs(columns: Columns | None, x: jax.ShapeDtypeStruct, encoding: Any) -> np.ndarray:
    """True for the inputs of an example that `columns` became. `x` has the shape of a batch."""
    known = ColumnIndex.of(x, encoding)
    count = len(known.spans)
    chosen = range(count // 2, count) if columns is None else {known.find("server_columns", each) for each in columns}
    if not 0 < len(chosen) < count:
        raise fj.UsageError(
            f"server_columns must be some of the data's {count} columns, and leave the clients at least one; "
            f"got {columns}."
        )
    held = np.zeros(x.shape[1:], bool)
    held.swapaxes(0, column_axis(x) - 1)[[place for index in chosen for place in known.spans[index]]] = True
    return held


def with_encoder(task: fj.Task, encoder: fj.Task | None, embedding_size: int) -> fj.Task:
    """The task of the joint model, which reads whole examples.

    Its parameters are the "federated" ones, which are those of `task`, and the "encoder"'s. The encoder sees zeros
    for the clients' inputs. The federated model sees the embedding, and then zeros, in place of the server's.
    """

    def init(key: fj.Key, batch: fj.Batch) -> fj.PyTree:
        if "x" not in batch or not trees.is_float(batch["x"]):
            raise fj.UsageError('The server\'s columns are replaced by an embedding, so batch["x"] must hold floats.')
        model = task.split(task.init(key, batch))
        params, model_state = frozen.with_values((model.params, model.model_state), model.frozen)
        own = None if encoder is None else _encoder_params(encoder, jax.random.fold_in(key, 1), batch, embedding_size)
        nothing = ServerInputs.of(np.zeros(math.prod(batch["x"].shape[1:]), bool), embedding_size)
        return {"federated": params, "encoder": own}, {"federated": model_state, "holding": nothing}

    def at_the_client(model: fj.PyTree, batch: fj.Batch) -> tuple[fj.PyTree, fj.Batch]:
        params, model_state = model
        x = batch["x"]
        held, slots = model_state["holding"]
        flat = x.reshape(len(x), -1)
        seen = jnp.where(held, 0, flat)
        if encoder is not None:
            inputs = {"x": jnp.where(held, flat, 0).reshape(x.shape)}
            assert encoder.predict is not None
            embedding = encoder.predict(encoder.layout.join(params["encoder"], None), inputs)
            seen = seen.at[:, slots].set(embedding.astype(x.dtype), mode="drop", unique_indices=True)
        return task.layout.join(params["federated"], model_state["federated"]), {**batch, "x": seen.reshape(x.shape)}

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> jax.Array | fj.Forward:
        result = task.loss(*at_the_client(model, batch), key)
        if isinstance(result, fj.Forward) and result.model_state is not None:
            return result.replace(model_state={**model[1], "federated": result.model_state})
        return result

    def inferring(function: Callable[..., fj.PyTree] | None) -> Callable[..., fj.PyTree] | None:
        return function and (lambda model, batch: function(*at_the_client(model, batch)))

    def head(model: fj.PyTree, features: fj.PyTree, batch: fj.Batch) -> fj.PyTree:
        return task.from_features(at_the_client(model, batch)[0], features, batch)

    return dataclasses.replace(
        task,
        init=init,
        loss=loss,
        predict=inferring(task.predict),
        features=inferring(task.features),
        head=head if task.head else None,
        metrics=inferring(task.metrics),
        layout=fj.Layout(lambda model: frozen.with_values(tuple(model), None), fj.PARAMS_AND_STATE.join),
        check=lambda _, data: task.check(task, data) if task.check else None,
    )


def _encoder_params(encoder: fj.Task, key: fj.Key, batch: fj.Batch, embedding_size: int) -> fj.PyTree:
    model = encoder.init(key, {"x": batch["x"], "y": None})
    params, model_state = encoder.layout.split(model)
    if model_state is not None:
        raise fj.UsageError(
            "encoder has untrained state, such as BatchNorm's, which nothing would update. Use LayerNorm."
        )
    shape = encoder.shapes_of("predict", model, {"x": batch["x"]}).shape[1:]
    if shape != (embedding_size,):
        raise fj.UsageError(f"encoder must give embedding_size={embedding_size} numbers an example; got shape {shape}.")
    return params
