"""Federated evaluation: the global model on pooled data, and each client's model on its own."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core import trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.client import Client
from fedjax_lib.core.data import FederatedData, Split
from fedjax_lib.core.devices import Devices, Execution, devices_of, place_data, replicate, resolve_execution
from fedjax_lib.core.randomness import Purpose, as_key, derive
from fedjax_lib.core.spread import spread
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task, Weighted
from fedjax_lib.core.types import Batch, Key, PyTree
from fedjax_lib.core.width import choose_width
from fedjax_lib.errors import UsageError

_BATCH_ROWS = 128
_HIGHER_IS_WORSE = ("loss", "error")

Totals = dict[str, tuple[jax.Array, jax.Array]]
"""For each metric, the weighted sum of its values and the sum of its weights."""


def evaluate(
    algorithm: Algorithm, state: State, data: FederatedData, *, key: Key, split: str = "test", devices: Devices = None
) -> dict[str, jax.Array]:
    """Score a state, as one compiled program.

    For each metric `m` of the task, such as "accuracy" or "loss", the result holds:

    - `global_m`: the global model on the pooled split, if there is a global model.
    - `client_m`: for each client, its own model on its own split; NaN if it has no examples there.
    - `personal_m_mean`, `personal_m_std`: the unweighted mean and spread of those over clients.
    - `personal_m_worst_tenth`: the mean of the worst tenth of them, rounded up. Higher is worse if the
      metric's name ends in "loss" or "error".
    - `personal_m_pooled`: their mean weighted by examples.

    A client's own model is the global one unless the method personalises.

    Args:
        algorithm: The method.
        state: Its state.
        data: The federation.
        key: For methods that adapt before they predict.
        split: "test", "validation" or "train".
        devices: The devices to use, or how many. By default, those that `state` is on.
    """
    algorithm = algorithm.at(state)
    execution = resolve_execution(devices_of(state.round) if devices is None else devices, None, 1)
    signature = ("evaluate", split, execution)
    if signature not in algorithm.programs:
        algorithm.programs[signature] = jax.jit(partial(score, algorithm, split, execution))
    state, key = replicate((state, as_key(key)), execution)
    return algorithm.programs[signature](state, place_data(data, execution), key)


def score(
    algorithm: Algorithm, split_name: str, execution: Execution, state: State, data: FederatedData, key: Key
) -> dict[str, jax.Array]:
    """`evaluate`, for use inside a compiled program."""
    split, model = data.split(split_name), algorithm.global_model(state)
    if split.num_examples == 0 or (model is None and split.largest == 0):
        whose = "no" if model is not None else "no client has"
        raise UsageError(f"{algorithm.name} cannot be scored: there are {whose} {split_name} examples.")
    key = derive(key, Purpose.EVALUATION, state.round)
    scores, totals = {}, {}
    if model is not None:
        by_owner = _score_rows(algorithm.task, model, data, split_name, execution, key)
        scores = {f"global_{name}": sums.sum() / weights.sum() for name, (sums, weights) in by_owner.items()}
        totals = jax.tree.map(lambda column: column[:-1], by_owner)
    if split.largest > 0:
        if algorithm.personal_model is not None:
            totals = _score_clients(algorithm, state, data, split_name, execution, key)
        for name, (sums, weights) in totals.items():
            scores |= _over_clients(name, sums, weights)
    return scores


def _score_rows(
    task: Task, model: PyTree, data: FederatedData, split_name: str, execution: Execution, key: Key
) -> Totals:
    """One model on every row, totalled by owner. The last entry is for rows that have none."""
    split = data.split(split_name)
    size = min(_BATCH_ROWS, split.num_examples)
    starts = jnp.arange(0, split.num_examples, size, dtype=jnp.int32)

    def visit(start: jax.Array, shared: tuple[PyTree, FederatedData], _: bool) -> tuple[None, dict[str, Weighted]]:
        model, data = shared
        rows = start + jnp.arange(size, dtype=jnp.int32)
        batch = data.batch(data.split(split_name), rows, rows < split.num_examples)
        return None, task.scores(model, batch, derive(key, Purpose.STEPS, start))

    _, rows = spread(visit, starts, jnp.ones_like(starts), (model, data), _widen(execution, task, data, size))
    owners = _owners(split, len(starts) * size)

    def by_owner(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values.ravel(), owners, data.num_clients + 1, indices_are_sorted=True)

    return {name: (by_owner(values * weights), by_owner(weights)) for name, (values, weights) in rows.items()}


def _owners(split: Split, rows: int) -> jax.Array:
    return jnp.cumsum(jnp.zeros(rows, jnp.int32).at[split.offsets[1:]].add(1, mode="drop"))


def _score_clients(
    algorithm: Algorithm, state: State, data: FederatedData, split_name: str, execution: Execution, key: Key
) -> Totals:
    """Each client's own model on its own rows."""
    task, split, personal_model = algorithm.task, data.split(split_name), algorithm.personal_model
    assert personal_model is not None
    size = min(_BATCH_ROWS, -(-split.num_examples // data.num_clients))

    def visit(index: jax.Array, shared: tuple[State, FederatedData], chunked: bool) -> tuple[None, Totals]:
        state, data = shared
        memory = trees.take(state.clients, index)
        client = Client(index, derive(key, Purpose.CLIENTS, index), state.round, memory, data, chunked=chunked)
        model = personal_model(state, client)

        @jax.jit
        def totals_of(batch: Batch) -> Totals:
            scores = task.scores(model, batch, client.key)
            return {name: (jnp.sum(values * weights), weights.sum()) for name, (values, weights) in scores.items()}

        nothing = trees.zeros_like(jax.eval_shape(lambda: totals_of(data.sample())))
        return None, client.visit(lambda so_far, batch: trees.add(so_far, totals_of(batch)), nothing, size, split_name)

    clients = jnp.arange(data.num_clients, dtype=jnp.int32)
    return spread(visit, clients, split.sizes, (state, data), _widen(execution, task, data, size))[1]


def _widen(execution: Execution, task: Task, data: FederatedData, rows: int) -> Execution:
    return dataclasses.replace(execution, chunk_width=choose_width(task, data, rows, Execution(execution.mesh)))


def _over_clients(name: str, sums: jax.Array, weights: jax.Array) -> dict[str, Any]:
    scored = weights > 0
    count, values = scored.sum(), trees.safe_divide(sums, weights)
    mean = jnp.mean(values, where=scored)
    sign = -1 if name.endswith(_HIGHER_IS_WORSE) else 1
    worst_first = jnp.sort(jnp.where(scored, sign * values, jnp.inf))
    return {
        f"client_{name}": jnp.where(scored, values, jnp.nan),
        f"personal_{name}_mean": mean,
        f"personal_{name}_std": trees.safe_sqrt(jnp.mean((values - mean) ** 2, where=scored)),
        f"personal_{name}_worst_tenth": sign * jnp.mean(worst_first, where=10 * jnp.arange(len(values)) < count),
        f"personal_{name}_pooled": sums.sum() / weights.sum(),
    }
