"""Which layers to keep private. Li et al., Aggregate or Not?, arXiv 2107.11954."""

import dataclasses
from functools import partial
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, filters
from fedjax_lib.algorithms.personalisation._common.two_copies import (
    Blend,
    Wiring,
    below,
    keeping_the_private_copy,
    two_bases,
    two_copies,
    two_tops,
)
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.tasks.task import require_task

Variant = Literal[
    "private_top", "private_base", "two_tops", "two_bases", "cross_stitch", "soft_attention", "hard_selection"
]


@fj.tunable("learning_rate")
def privatize(
    task: fj.Task,
    learning_rate: fj.Rate = 0.05,
    *,
    variant: Variant = "cross_stitch",
    cut: int = 1,
    temperature: fj.Scalar = 1.0,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients keep private copies of some layers, at a fixed cut or wherever learned weights put them to use.

    With `S` the shared layers and `P` a client's own, below and above the cut:

        private_top   P_high(S_low(x))                          the paper's SP
        private_base  S_high(P_low(x))                          PS
        two_tops      S_high(S_low(x)) and P_high(S_low(x))     SSP
        two_bases     S_high((S_low(x) + P_low(x)) / 2)         SPS

    The learned variants double every layer, and blend its results `u = S(u)` and `v = P(v)` by shared logits `a`:

        cross_stitch    (u, v) <- softmax(a) (u, v), with a 2 x 2
        soft_attention  u = v <- softmax(a) . (u, v)
        hard_selection  u = v <- one of them, drawn by straight-through Gumbel-softmax; in inference the likelier

    There a batch takes two steps, as in the authors' code: one on CE(u) + CE(v), and one of the shared layers on their
    own path's loss. That path is the global model, which the first two variants lack. Two outputs predict by their
    mean softmax. `P` is initialised apart from `S`, except from an nnx module, which has only one set of weights.

    Travels: the shared layers and the blends' logits down; their change up.
    Clients keep: their private layers: in the learned variants, a whole model.
    Server holds: the shared layers and the logits.
    Departures: the rules follow the authors' code. That hard selection takes the likelier copy in inference is our
        reading.

    Args:
        variant: One of the seven above.
        cut: The layers below the cut of a fixed variant. A negative number counts those above it.
        temperature: That of hard selection's softmax.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    checks.choice("variant", variant, get_args(Variant))
    checks.number("temperature", temperature, above=0)
    if not isinstance(cut, int) or cut == 0:
        raise fj.UsageError(f"cut must count the layers below it from 1, or those above it from -1; got {cut!r}.")
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    fedavg = partial(fj.averaging, weighting=weighting, **options)
    require_task(task)
    if variant in ("private_top", "private_base"):
        private = below(cut) if variant == "private_base" else ~below(cut)
        return fj.keeping_private(fedavg(task, learning_rate), private, work).build("privatize")
    if variant in ("two_tops", "two_bases"):
        method = fedavg(two_copies(task, two_tops(cut) if variant == "two_tops" else two_bases(cut)), learning_rate)
    else:
        method = _learning_the_blends(fedavg(two_copies(task, _learned(variant, temperature)), learning_rate))
    return keeping_the_private_copy(method, work).build("privatize")


def _learned(variant: Variant, temperature: fj.Scalar) -> Wiring:
    def blends(layers: int, logits: jax.Array, key: fj.Key | None) -> list[Blend]:
        weights = selection(logits, key, temperature) if variant == "hard_selection" else jax.nn.softmax(logits)
        return [partial(_stitch if variant == "cross_stitch" else _attend, own) for own in weights]

    return Wiring(filters.everything, blends, logits_shape=(2, 2) if variant == "cross_stitch" else (2,))


def selection(logits: jax.Array, key: fj.Key | None, temperature: fj.Scalar) -> jax.Array:
    """One-hot rows, drawn with the chances `softmax(logits)` and with a soft draw's gradient. No key, no chance."""
    noise = 0 if key is None else jax.random.gumbel(key, logits.shape, logits.dtype)
    soft = jax.nn.softmax((logits + noise) / temperature)
    return jax.nn.one_hot(soft.argmax(axis=-1), 2, dtype=soft.dtype) + (soft - jax.lax.stop_gradient(soft))


def _stitch(weights: jax.Array, shared: jax.Array, private: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _attend(weights[0], shared, private)[0], _attend(weights[1], shared, private)[0]


def _attend(weights: jax.Array, shared: jax.Array, private: jax.Array) -> tuple[jax.Array, jax.Array]:
    blended = weights[0] * shared + weights[1] * private
    return blended, blended


def _learning_the_blends(method: fj.Method) -> fj.Method:
    """`method` with the second step of each batch, and a report of how much each layer's private copy counts."""

    def shared_loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward | jax.Array:
        return method.task.loss(({**model[0], "private": None}, model[1]), batch, key)

    shared_path = dataclasses.replace(method.solver, task=dataclasses.replace(method.task, loss=shared_loss))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        first = method.step(local, batch)
        second = shared_path.step(first.replace(key=fj.derive(first.key, fj.Purpose.METHOD)), batch)
        # Momentum and decay would move the rest too. The optimiser's moments are dicts like the parameters.
        params, optimizer = jax.tree.map(
            lambda old, new: {**old, "shared": new["shared"]} if _has_copies(old) else new,
            (first.params, first.optimizer),
            (second.params, second.optimizer),
            is_leaf=_has_copies,
        )
        return first.replace(params=params, optimizer=optimizer, model_state=second.model_state)

    def report(state: fj.State, data: fj.FederatedData) -> dict[str, float]:
        weights = jax.nn.softmax(state.params["mixing"])[..., 1]
        return {f"private_weight_{layer}": float(jnp.ravel(own)[-1]) for layer, own in enumerate(weights)}

    return method.extend(step=step, report=report)


def _has_copies(node: object) -> bool:
    return isinstance(node, dict) and "shared" in node
