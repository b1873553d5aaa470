"""Models that can only be queried: the user's functions, or the models that the clients keep."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.splitting.bpda.probes import in_batches
from fedjax_lib.algorithms.splitting.bpda.target_party import target_examples
from fedjax_lib.core.base import frozen

Query = Callable[[np.ndarray], ArrayLike]
"""From a NumPy array of inputs to one row of class probabilities for each."""

_MOST_ROWS = 512
_ROUNDING = 0.02


class Answers(NamedTuple):
    """The mean of the sources' usable answers, and how many sources gave one."""

    mean: jax.Array
    sources: jax.Array


def answer_of(task: fj.Task, model: fj.Model, x: jax.Array, votes: bool) -> jax.Array:
    """How a source with this model counts for each input."""
    logits = task.infer("predict", task.join(model), {"x": x, "mask": jnp.ones(len(x), bool)})
    return _counted(jax.nn.softmax(fj.as_logits(logits)), votes)


def ask_clients(task: fj.Task, votes: bool, round: fj.Round, state: fj.State, x: jax.Array) -> Answers:
    """The cohort's answers to `x`."""

    def answer(x: jax.Array, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        model = client.memory["model"]
        rows = min(len(x), _MOST_ROWS)
        return fj.Reply(auxiliary=in_batches(lambda _, batch: answer_of(task, model, batch, votes), x, rows)), {}

    uniformly = round.extend(channel=fj.Channel("uniform"))
    inbox = uniformly.ask(state.with_server(probes=x), answer, lambda state, _: state.server["probes"])
    round.record(**{name: inbox.counts[name] for name in ("rejected", "dropouts", "stragglers")})
    return Answers(inbox.combined.auxiliary, inbox.counts["replies"])


def ask_functions(queries: Sequence[Query], votes: bool, round: fj.Round, state: fj.State, x: jax.Array) -> Answers:
    """Likewise the answers of the user's functions, which run on the host. One that is not finite is left out."""
    if round.cohort.faults is not None or round.cohort.quorum > 1:
        raise fj.UsageError("The sources are query functions, not clients, so there can be no faults and no quorum.")
    shape = jax.ShapeDtypeStruct((len(queries), len(x), len(state.server["label_shares"])), x.dtype)
    on_host = partial(_query_all, queries, shape)
    answers = _counted(jax.pure_callback(on_host, shape, jax.lax.stop_gradient(x), vmap_method="sequential"), votes)
    finite = jax.vmap(trees.all_finite)(answers)
    mean = trees.safe_divide(jnp.sum(answers, axis=0, where=finite[:, None, None]), finite.sum())
    round.transmit("down", trees.size_in_bytes(x), len(queries))
    round.transmit("up", trees.size_in_bytes(mean), len(queries))
    round.record(rejected=jnp.sum(~finite, dtype=jnp.int32))
    round.require(finite.any())
    return Answers(mean, finite.sum(dtype=jnp.int32))


def accuracy_of_clients(task: fj.Task, votes: bool, state: fj.State, data: fj.FederatedData) -> jax.Array:
    """What the clients' mean answer would score on the target's test examples, which the method never shows them."""
    models = jax.tree.map(lambda rows: rows[: data.participants], state.clients["model"])
    trained = data.train.sizes[: data.participants] > 0
    target = fj.Client(jnp.int32(0), jax.random.key(0), state.round, {}, target_examples(data.at(state.round), "test"))

    def add_hits(hits: jax.Array, batch: fj.Batch) -> jax.Array:
        answers = jax.lax.map(lambda model: answer_of(task, model, batch["x"], votes), models)
        chosen = jnp.sum(answers, axis=0, where=trained[:, None, None]).argmax(axis=1)
        return hits + jnp.array([jnp.sum(batch["mask"] & (chosen == fj.labels_of(batch))), batch["mask"].sum()])

    with frozen.holding(state.frozen):
        return jnp.divide(*target.visit(add_hits, jnp.zeros(2, int), _MOST_ROWS))


def _counted(probabilities: jax.Array, votes: bool) -> jax.Array:
    if not votes:
        return probabilities
    winners = jax.nn.one_hot(probabilities.argmax(axis=-1), probabilities.shape[-1], dtype=probabilities.dtype)
    return jnp.where(jnp.isfinite(probabilities), winners, jnp.nan)


def _query_all(queries: Sequence[Query], shape: jax.ShapeDtypeStruct, x: ArrayLike) -> np.ndarray:
    x = np.asarray(x)
    answers = np.full(shape.shape, np.nan, shape.dtype)
    if not np.isfinite(x).all():  # Training has diverged, and the sources are not troubled with it.
        return answers
    for index, query in enumerate(queries):
        for start in range(0, len(x), _MOST_ROWS):
            rows = slice(start, start + _MOST_ROWS)
            answers[index, rows] = _checked(index, np.asarray(query(x[rows].copy())), answers[index, rows].shape)
    return answers


def _checked(index: int, answer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if answer.shape != shape:
        raise fj.UsageError(f"queries[{index}] must return one probability a class, shape {shape}; got {answer.shape}.")
    if np.any(answer < 0) or np.any(np.abs(answer.sum(axis=1) - 1) > _ROUNDING):
        raise fj.UsageError(f"queries[{index}] must return probabilities that add up to 1. Take the softmax of logits.")
    return answer
