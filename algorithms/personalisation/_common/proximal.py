"""Steps that pull one model towards another."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Batch, PyTree, Rate, Scalar
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.optimizers import rate_at
from fedjax_lib.core.step.solver import Local, LocalOptions
from fedjax_lib.errors import UsageError


def towards(tree: PyTree, target: PyTree, share: Scalar) -> PyTree:
    """`(1 - share) * tree + share * target`."""
    return trees.add(tree, trees.subtract(target, tree), share)


def require_stable(rate_name: str, rate: Rate, strength_name: str, strength: Scalar) -> None:
    """Refuse an explicit pull whose every step overshoots by more than it corrects."""
    checks.rate(rate_name, rate)
    checks.number(strength_name, strength, at_least=0)
    if not callable(rate) and not checks.is_traced((rate, strength)) and float(rate) * float(strength) >= 2:
        raise UsageError(
            f"{rate_name} times {strength_name} must be below 2, or the pull diverges; got {rate} x {strength}. "
            "Lower one of them."
        )


def step_size(learning_rate: Rate, options: LocalOptions) -> Callable[[jax.Array], Scalar]:
    """The clients' step size in each round, for a rule that needs it outside the optimiser."""
    if isinstance(options.get("optimizer"), optax.GradientTransformation):
        raise UsageError(
            "optimizer hides its step size, which this method needs. Pass a function of the step size, "
            "as in optimizer=optax.adam, and a learning_rate."
        )
    return partial(rate_at, learning_rate, options.get("learning_rate_decay", 1.0))


def anchored(
    base: Method,
    rate: Callable[[jax.Array], Scalar],
    anchor: Callable[[dict[str, PyTree], PyTree], tuple[PyTree, Scalar]],
) -> Method:
    """Clients go on from their own model, and each step ends with a pull that is stable at any strength.

        z, s = anchor(message, own parameters),  once a round
        v <- (v - lr g(v) + lr s z) / (1 + lr s)

    This is the exact minimiser of `<g, u> + ||u - v||^2 / (2 lr) + s / 2 ||u - z||^2`.
    """

    def local_init(message: Message, client: Client) -> Local:
        local = base.solver.start(message, client, model=client.memory["personal"])
        target, strength = anchor(message, local.params)
        pull = jnp.asarray(rate(client.round) * strength, float)
        return local.with_scratch(anchor=target, share=pull / (1 + pull))

    def step(local: Local, batch: Batch) -> Local:
        local = base.step(local, batch)
        return local.replace(params=towards(local.params, local.scratch["anchor"], local.scratch["share"]))

    return base.extend(local_init=local_init, step=step)
