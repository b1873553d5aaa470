"""Federated evaluation: the global model on pooled data, and each client's model on its own."""

import dataclasses
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core import checks, trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.client import Client
from fedjax_lib.core.data import NOBODY, FederatedData, Split
from fedjax_lib.core.devices import Devices, Execution, devices_of, place_data, place_state, resolve_execution
from fedjax_lib.core.randomness import Purpose, as_key, derive, permute
from fedjax_lib.core.spread import Results, spread
from fedjax_lib.core.state import State
from fedjax_lib.core.storage import on_host
from fedjax_lib.core.task import Task
from fedjax_lib.core.types import Batch, Key
from fedjax_lib.core.width import choose_width
from fedjax_lib.core.windows import Windows
from fedjax_lib.errors import UsageError

_BATCH_ROWS = 128
_HOST_GROUP = 16
_HIGHER_IS_WORSE = ("loss", "error")

Totals = dict[str, tuple[jax.Array, jax.Array]]
"""For each metric, the weighted sum of its values and the sum of its weights."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What is scored: a split, of all clients or of a sample of some size."""

    split: str = "test"
    clients: int | None = None

    def __post_init__(self) -> None:
        if self.clients is not None:
            checks.count("The number of clients to score", self.clients)

    def sample(self, data: FederatedData, key: Key) -> jax.Array | None:
        if self.clients is None or self.clients >= data.num_clients or data.split(self.split).largest == 0:
            return None
        return jnp.sort(permute(derive(key, Purpose.EVALUATION), jnp.arange(self.clients), data.num_clients))


def evaluate(
    algorithm: Algorithm,
    state: State,
    data: FederatedData,
    *,
    key: Key,
    split: str = "test",
    clients: int | None = None,
    devices: Devices = None,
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
        clients: Scores only a random sample of this many clients, at a cost that does not grow with the
            population. One key gives the same sample in every round, and `client_ids` lists it.
        devices: The devices to use, or how many. By default, those that `state` is on.
    """
    algorithm, scoring = algorithm.at(state), Scoring(split, clients)
    execution = resolve_execution(data, devices_of(state.round) if devices is None else devices, None, 1)
    if data.storage == "host":
        return _score_from_host(algorithm, scoring, execution, state, data, as_key(key))
    program = algorithm.program(score, scoring, execution)
    return program(place_state(state, data, execution), place_data(data, execution), as_key(key))


def score(
    algorithm: Algorithm, scoring: Scoring, execution: Execution, state: State, data: FederatedData, key: Key
) -> dict[str, jax.Array]:
    """`evaluate`, for use inside a compiled program."""
    has_global, has_personal = _what_can_be_scored(algorithm, scoring, state, data)
    sample, common = scoring.sample(data, key), (algorithm, scoring.split, execution)
    pooled = own = None
    if has_global and sample is None:
        pooled = _score_rows(*common, state, data, key)
    elif has_global:
        pooled = _score_clients(*common, False, state, data, key, sample)
    if has_personal:
        own = _score_clients(
            *common, True, state, data, key, jnp.arange(data.num_clients) if sample is None else sample
        )
    return _summarise(pooled, own, sample, data, scoring)


def _score_from_host(
    algorithm: Algorithm, scoring: Scoring, execution: Execution, state: State, data: FederatedData, key: Key
) -> dict[str, jax.Array]:
    """`score`, window by window."""
    has_global, has_personal = _what_can_be_scored(algorithm, scoring, state, data)
    split, sample, stateless = data.split(scoring.split), scoring.sample(data, key), state.replace(clients={})

    def totals(personal: bool, data: FederatedData, name: str, clients: Any) -> list[Totals]:
        program, start = algorithm.program(_score_clients, name, execution, personal), state if personal else stateless
        clients = np.arange(data.num_clients) if clients is None else np.asarray(clients)
        windows = Windows(data, {name, *(["train"] * personal)}, start, _HOST_GROUP, execution)
        parts = []
        for window in windows.of(np.split(clients, range(_HOST_GROUP, len(clients), _HOST_GROUP))):
            placed = place_state(start.replace(clients=window.memory), window.data, execution)
            part = jax.device_get(program(placed, window.data, key, window.data.resident))
            parts.append(jax.tree.map(operator.itemgetter(slice(len(window.clients))), part))
        return parts

    pooled = totals(False, data, scoring.split, sample) if has_global else []
    if has_global and sample is None and split.offsets[-1] < split.num_examples:
        pooled += totals(False, _unowned_rows_as_clients(data, split), "train", None)
    own = totals(True, data, scoring.split, sample) if has_personal else []
    joined = [
        jax.tree.map(lambda *columns: np.concatenate(columns), *parts) if parts else None for parts in (pooled, own)
    ]
    return _summarise(joined[0], joined[1], sample, data, scoring)


def _unowned_rows_as_clients(data: FederatedData, split: Split) -> FederatedData:
    rows = {name: column[split.offsets[-1] :] for name, column in split.examples.items()}
    count = split.num_examples - split.offsets[-1]
    sizes = np.diff([*range(0, count, _BATCH_ROWS), count])
    return on_host(FederatedData.of(Split.of(rows, sizes), preprocess=data.preprocess))


def _what_can_be_scored(algorithm: Algorithm, scoring: Scoring, state: State, data: FederatedData) -> tuple[bool, bool]:
    """Whether there is a global model to score, and whether there are personal ones."""
    split, has_global = data.split(scoring.split), algorithm.global_model(state) is not None
    if split.num_examples == 0 or not (has_global or split.largest):
        lack = "no client has" if split.num_examples else "there are no"
        raise UsageError(f"{algorithm.name} cannot be scored: {lack} {scoring.split} examples.")
    return has_global, algorithm.personal_model is not None and split.largest > 0


def _score_rows(
    algorithm: Algorithm, split_name: str, execution: Execution, state: State, data: FederatedData, key: Key
) -> Totals:
    """The global model on every row, in full batches, totalled by owner. The last entry is for rows without one."""
    split, key = data.split(split_name), derive(key, Purpose.EVALUATION, state.round)
    size, bounds = min(_BATCH_ROWS, split.num_examples), np.array(split.bounds or (0, split.num_examples), np.int32)
    starts = np.concatenate([np.arange(*share, size, dtype=np.int32) for share in itertools.pairwise(bounds)])
    homes = np.searchsorted(bounds, starts, side="right") - 1

    def visit(block: tuple[jax.Array, ...], state: State, data: FederatedData, chunked: bool) -> Results:
        start, first_on_device, end = block
        rows = start + jnp.arange(size, dtype=jnp.int32)
        batch = data.batch(data.split(split_name), rows - first_on_device, rows < end)
        scores = algorithm.task.scores(algorithm.global_model(state), batch, derive(key, Purpose.STEPS, start))
        return Results(stacked=scores)

    blocks, execution = (starts, bounds[homes], bounds[homes + 1]), _widen(execution, algorithm.task, data, size)
    rows = spread(visit, blocks, jnp.ones_like(starts), homes if split.bounds else None, state, data, execution).stacked
    owner_of_row = jnp.cumsum(jnp.zeros(split.num_examples, jnp.int32).at[split.offsets[1:]].add(1, mode="drop"))
    owners = trees.take(owner_of_row, jnp.ravel(starts[:, None] + jnp.arange(size)))

    def by_owner(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values.ravel(), owners, data.num_clients + 1)

    return {name: (by_owner(values * weights), by_owner(weights)) for name, (values, weights) in rows.items()}


def _score_clients(
    algorithm: Algorithm,
    split_name: str,
    execution: Execution,
    personal: bool,
    state: State,
    data: FederatedData,
    key: Key,
    clients: Any,
) -> Totals:
    """Each of `clients` on its own rows, with its personal model or the global one."""
    task, split, key = algorithm.task, data.split(split_name), derive(key, Purpose.EVALUATION, state.round)
    size = min(_BATCH_ROWS, -(-split.num_examples // data.num_clients))

    def visit(index: jax.Array, state: State, data: FederatedData, chunked: bool) -> Results:
        memory = trees.take(state.clients, data.slot(index))
        client = Client(index, derive(key, Purpose.CLIENTS, index), state.round, memory, data, chunked=chunked)
        own = algorithm.personal_model if personal else None
        model = own(state, client) if own else algorithm.global_model(state)

        @jax.jit
        def totals_of(batch: Batch) -> Totals:
            scores = task.scores(model, batch, client.key)
            return {name: (jnp.sum(values * weights), weights.sum()) for name, (values, weights) in scores.items()}

        def add_batch(so_far: Totals, batch: Batch) -> Totals:
            return trees.add(so_far, totals_of(batch))

        nothing = trees.zeros_like(jax.eval_shape(lambda: totals_of(data.sample())))
        return Results(stacked=client.visit(add_batch, nothing, size, split_name))

    clients = jnp.asarray(clients, jnp.int32)
    sizes = jnp.where(clients == NOBODY, 0, split.size_of(clients))
    return spread(visit, clients, sizes, data.homes(clients), state, data, _widen(execution, task, data, size)).stacked


def _summarise(
    pooled: Totals | None, own: Totals | None, sample: jax.Array | None, data: FederatedData, scoring: Scoring
) -> dict[str, jax.Array]:
    scores = {f"global_{name}": sums.sum() / weights.sum() for name, (sums, weights) in (pooled or {}).items()}
    if data.split(scoring.split).largest > 0:
        for name, (sums, weights) in (own or pooled or {}).items():
            scores |= _over_clients(name, sums[: data.num_clients], weights[: data.num_clients])
    return scores if sample is None else {**scores, "client_ids": sample}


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
