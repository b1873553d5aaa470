"""Steps that pull one model towards another."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import checks, trees


def towards(tree: fj.PyTree, target: fj.PyTree, share: fj.Scalar) -> fj.PyTree:
    """`(1 - share) * tree + share * target`."""
    return trees.add(tree, trees.subtract(target, tree), share)


def require_stable(rate_name: str, rate: fj.Rate, strength_name: str, strength: fj.Scalar) -> None:
    """Refuse an explicit pull whose every step overshoots by more than it corrects."""
    checks.rate(rate_name, rate)
    checks.number(strength_name, strength, at_least=0)
    if not callable(rate) and not checks.is_traced((rate, strength)) and float(rate) * float(strength) >= 2:
        raise fj.UsageError(
            f"{rate_name} times {strength_name} must be below 2, or the pull diverges; got {rate} x {strength}. "
            "Lower one of them."
        )


def step_size(learning_rate: fj.Rate, options: fj.LocalOptions) -> Callable[[jax.Array], fj.Scalar]:
    """The clients' step size in each round, for a rule that needs it outside the optimiser."""
    if isinstance(options.get("optimizer"), optax.GradientTransformation):
        raise fj.UsageError(
            "optimizer hides its step size, which this method needs. Pass a function of the step size, "
            "as in optimizer=optax.adam, and a learning_rate."
        )
    return partial(fj.rate_at, learning_rate, options.get("learning_rate_decay", 1.0))


def anchored(
    base: fj.Method,
    rate: Callable[[jax.Array], fj.Scalar],
    anchor: Callable[[dict[str, fj.PyTree], fj.PyTree], tuple[fj.PyTree, fj.Scalar]],
) -> fj.Method:
    """Clients go on from their own model, and each step ends with a pull that is stable at any strength.

        z, s = anchor(message, own parameters),  once a round
        v <- (v - lr g(v) + lr s z) / (1 + lr s)

    This is the exact minimiser of `<g, u> + ||u - v||^2 / (2 lr) + s / 2 ||u - z||^2`.
    """

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        local = base.solver.start(message, client, model=client.memory["personal"])
        target, strength = anchor(message, local.params)
        pull = jnp.asarray(rate(client.round) * strength, float)
        return local.with_scratch(anchor=target, share=pull / (1 + pull))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local = base.step(local, batch)
        return local.replace(params=towards(local.params, local.scratch["anchor"], local.scratch["share"]))

    return base.extend(local_init=local_init, step=step)
