"""Repair by pruning: our reading of Fine-Pruning (Liu et al., arXiv 1805.12185) for a federation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import rankdata

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.client_side import Request
from fedjax_lib.core.exchange.cohort import Cohort, make_cohort
from fedjax_lib.core.exchange.compatibility import Party, Trait, refuse_conflicts
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Channel, Reply
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.round.algorithm import Algorithm, Method, Stage, staged
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.task import Task, as_logits, labels_of
from fedjax_lib.errors import UsageError

_BATCH_ROWS = 32

Masks = dict[str, jax.Array | np.ndarray]
"""By the path of the weights that read the last hidden layer: which units are kept, shaped to multiply them."""


def repaired(algorithm: Algorithm, after: int, *, tolerance: float = 0.02, share: float | None = None) -> Algorithm:
    """`algorithm`, which prunes its last hidden layer once, and then trains on with those units masked.

    A backdoor often uses units that clean examples leave idle. Every client ranks the units by their mean magnitude
    on its training examples, and the server averages the ranks. It masks units from the least active up, for as long
    as the accuracy on the clients' validation examples stays within `tolerance`. One unit always stays.

    Args:
        algorithm: A method with one global classifier.
        after: The rounds before the pruning. Those after it are the fine-tuning.
        tolerance: How far the validation accuracy may fall, from 0 to 1.
        share: Masks this share of the units instead, whatever it costs.
    """
    checks.count("after", after)
    checks.number("tolerance", tolerance, at_least=0, at_most=1)
    if share is not None:
        checks.number("share", share, at_least=0, at_most=1)
    _require_sound(algorithm)

    def prepare(state: State, data: FederatedData, key: Key) -> State:
        if data.storage == "host":
            raise UsageError("Repair asks all clients at once, so it needs the data on the devices, not on the host.")
        if share is None and not (data.validation and data.validation.largest):
            raise UsageError(
                "Repair stops pruning by the clients' validation accuracy, and they have no such examples. "
                "Keep some back, as with partition.validation=0.2, or give the share to prune."
            )
        return algorithm.method.prepare(state, data, key)

    def prune(state: State, data: FederatedData, key: Key) -> State:
        everyone = make_cohort(data, np.arange(data.participants), key=key, steps=1)
        places = algorithm.program(_places_by_activity, execution=everyone.execution)(state, everyone)
        if share is None:
            score = algorithm.program(_accuracy_by_pruning, execution=everyone.execution)
            accuracy = score(state, everyone, places)
            count = jnp.cumprod(accuracy[1:] >= accuracy[0] - tolerance).sum()
        else:
            count = jnp.minimum(round(share * len(places)), len(places) - 1)
        path, shape = _outgoing_weights(algorithm.task, algorithm.global_model(state), data.sample(), key)
        masks: Masks = {path: (places >= count).reshape(shape)}
        return state.replace(params=_masked(state.params, masks)).with_server(kept_units=masks)

    training = Stage(algorithm.varied(lambda method: method.extend(prepare=prepare)), rounds=after)
    return staged(algorithm.name, [training, Stage(algorithm.varied(_keeping_masks), enter=prune)])


def _require_sound(algorithm: Algorithm) -> None:
    if algorithm.method is None or algorithm.personal_model is not None:
        instead = "personal models" if algorithm.personal_model is not None else "stages or a round of its own"
        raise UsageError(f"Repair prunes one global model, and {algorithm.name} has {instead}. Use another method.")
    algorithm.task.require("features", "head")
    refuse_conflicts([*(transform.party for transform in algorithm.uplink), Party("Repair", [Trait.ASKS_IN_THE_CLEAR])])


def _places_by_activity(algorithm: Algorithm, state: State, cohort: Cohort) -> jax.Array:
    """Each unit's place in the order of pruning. Ranks, unlike activations, bound any one client's say."""

    def activity(model: PyTree, batch: Batch) -> jax.Array:
        features = algorithm.task.infer("features", model, batch)
        if getattr(features, "ndim", None) != 2:
            raise UsageError("Repair needs a last hidden layer of one vector an example, as a dense head reads.")
        return jnp.abs(features)

    return jnp.argsort(jnp.argsort(_ask(algorithm, state, cohort, "train", activity, rankdata)))


def _accuracy_by_pruning(algorithm: Algorithm, state: State, cohort: Cohort, places: jax.Array) -> jax.Array:
    """The validation accuracy with none, one, two and so on of the units masked."""
    task = algorithm.task

    def hits(model: PyTree, batch: Batch) -> dict[str, jax.Array]:
        features = task.infer("features", model, batch)
        labels = labels_of(batch)

        def right(count: jax.Array) -> jax.Array:
            return as_logits(task.from_features(model, features * (places >= count), batch)).argmax(axis=-1) == labels

        return {"right": jax.lax.map(right, jnp.arange(len(places))).T, "all": jnp.ones_like(labels)}

    totals = _ask(algorithm, state, cohort, "validation", hits)
    return totals["right"] / totals["all"]


def _ask(
    algorithm: Algorithm,
    state: State,
    cohort: Cohort,
    split: str,
    measure: Callable[[PyTree, Batch], PyTree],
    finish: Callable[[PyTree], PyTree] = lambda totals: totals,
) -> PyTree:
    """The sum over clients of what each makes of its total of `measure`, which gives one row an example."""

    def respond(model: PyTree, client: Client) -> tuple[Reply, Memory]:
        def total(batch: Batch) -> PyTree:
            return jax.tree.map(lambda rows: jnp.sum(rows.T, -1, float, where=batch["mask"]), measure(model, batch))

        nothing = trees.zeros_like(jax.eval_shape(total, client.data.sample()))
        totals = client.visit(lambda so_far, batch: trees.add(so_far, total(batch)), nothing, _BATCH_ROWS, split)
        return Reply(statistics=finish(totals)), {}

    cohort = cohort.replace(data=cohort.data.at(state.round))
    request = Request(lambda state, _: algorithm.global_model(state), respond, Channel("uniform"))
    return exchange(state, cohort, request).combined.statistics


def _outgoing_weights(task: Task, model: PyTree, batch: Batch, key: Key) -> tuple[str, list[int]]:
    """The path of the weights whose zeroing equals masking features, and the shape of a mask for them."""
    parts = task.split(model)
    units = task.shapes_of("features", model, batch).shape[1]
    features = jax.random.normal(key, (_BATCH_ROWS, units))
    kept = np.arange(units) % 2 == 1
    expected = task.from_features(model, features * kept, batch)
    flags = jax.tree.leaves(task.in_head(model, batch))
    for (keys, leaf), in_head in zip(jax.tree.leaves_with_path(parts.params), flags, strict=True):
        for axis in np.flatnonzero(np.equal(leaf.shape, units) & in_head):
            path = jax.tree_util.keystr(keys)
            shape = [units if each == axis else 1 for each in range(leaf.ndim)]
            zeroed = task.join(parts.replace(params=_masked(parts.params, {path: kept.reshape(shape)})))
            if jnp.allclose(task.from_features(zeroed, features, batch), expected, atol=1e-5):
                return path, shape
    raise UsageError("Repair masks a unit by zeroing its weights in the head, which must begin with a dense layer.")


def _masked(params: PyTree, masks: Masks) -> PyTree:
    return jax.tree.map_with_path(lambda keys, leaf: leaf * masks.get(jax.tree_util.keystr(keys), True), params)


def _keeping_masks(method: Method) -> Method:
    """The server masks too, since an attacker need not."""

    def step(local: Local, batch: Batch) -> Local:
        local = method.step(local, batch)
        return local.replace(params=_masked(local.params, local.received["kept_units"]))

    def server_update(state: State, inbox: Inbox) -> State:
        state = method.server_update(state, inbox)
        return state.replace(params=_masked(state.params, state.server["kept_units"]))

    def global_model(state: State) -> PyTree:
        parts = method.task.split(method.global_model(state))
        return method.task.join(parts.replace(params=_masked(parts.params, state.server["kept_units"])))

    def report(state: State, data: FederatedData) -> dict[str, float]:
        (kept,) = state.server["kept_units"].values()
        return {**(method.report(state, data) if method.report else {}), "pruned_share": 1 - float(kept.mean())}

    return method.extend(
        broadcast=("kept_units",), step=step, server_update=server_update, global_model=global_model, report=report
    )
