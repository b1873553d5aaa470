"""From an optimiser's settings to the optax transformation of each round."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import optax

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.step.optimizer_guards import guarded
from fedjax_lib.errors import UsageError

OptimizerName = Literal["sgd", "adam", "adagrad", "rmsprop", "yogi"]
Optimizer: TypeAlias = OptimizerName | optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


class DefaultRate(float):
    """A step size that the user did not choose, and which may therefore go unused."""


DEFAULT_RATE = DefaultRate(0.1)


def is_by_client(learning_rate: Rate) -> bool:
    """Whether it is one step size for each client."""
    return isinstance(learning_rate, list | tuple) or getattr(learning_rate, "ndim", 0) > 0


def rate_at(learning_rate: Rate, decay: Scalar, round_index: jax.Array, step: jax.Array | None = None) -> Scalar:
    """The step size in a round. A schedule is read at the round, or at `step` for a method that counts steps."""
    if is_by_client(learning_rate):
        raise UsageError("learning_rate must be one for all clients: this method's own rule is written in terms of it.")
    rate = learning_rate(round_index if step is None else step) if callable(learning_rate) else learning_rate
    rate = float(rate) if isinstance(rate, DefaultRate) else rate
    return rate if checks.is_exactly(decay, 1) else rate * decay ** round_index.astype(float)


def warm_up_and_decay(learning_rate: Rate, warmup_steps: int, decay_steps: Sequence[int], decay_factor: Scalar) -> Rate:
    """`learning_rate` over steps: reached linearly at the last warm-up step, and cut from each decay step on."""
    checks.rate("learning_rate", learning_rate)
    checks.count("warmup_steps", warmup_steps, at_least=0)
    checks.number("decay_factor", decay_factor, above=0, at_most=1)
    for step in decay_steps:
        checks.count("decay_steps", step)

    def schedule(step: jax.Array) -> Scalar:
        decays = sum((step >= start for start in decay_steps), jnp.zeros(()))
        warmth = jnp.minimum((step + 1) / max(warmup_steps, 1), 1)
        return rate_at(learning_rate, 1, step) * warmth * decay_factor**decays

    return schedule if warmup_steps or decay_steps else learning_rate


def per_round(
    prefix: str,
    optimizer: Optimizer,
    learning_rate: Rate,
    decay: Scalar = 1.0,
    *,
    momentum: Scalar = 0.0,
    nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    clip_norm: Scalar | None = None,
) -> Callable[..., optax.GradientTransformation]:
    """`(round_index, step=None, factor=None) ->` the optimiser, at `rate_at` times the factor.

    Errors name the arguments with `prefix`.
    """
    checks.rate(f"{prefix}learning_rate", learning_rate)
    checks.number(f"{prefix}momentum", momentum, at_least=0, below=1)
    checks.number(f"{prefix}weight_decay", weight_decay, at_least=0)
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    has_momentum = not checks.is_exactly(momentum, 0)
    if has_momentum and optimizer != "sgd":
        raise UsageError(f"{prefix}momentum belongs to SGD. Set it to 0, or use {prefix}optimizer='sgd'.")
    if nesterov and not has_momentum:
        raise UsageError(f"{prefix}nesterov is a kind of momentum. Set {prefix}momentum=0.9, or leave it out.")
    if isinstance(optimizer, optax.GradientTransformation):
        if not isinstance(learning_rate, DefaultRate) or not checks.is_exactly(decay, 1):
            raise UsageError(
                f"{prefix}optimizer already has a step size, so {prefix}learning_rate would be ignored. Leave "
                f"that out, or pass a function of the step size, as in {prefix}optimizer=optax.adam."
            )
    elif not callable(optimizer):
        checks.choice(f"{prefix}optimizer", optimizer, get_args(OptimizerName))

    before = []
    if clip_norm is not None:
        checks.number(f"{prefix}clip_norm", clip_norm, above=0)
        before.append(optax.stateless(lambda gradient, _: trees.clip(gradient, clip_norm)))
    if not checks.is_exactly(weight_decay, 0):
        before.append(optax.stateless(lambda gradient, params: trees.add(gradient, params, weight_decay)))
    if has_momentum:
        before.append(optax.trace(momentum, nesterov))

    def at(
        round_index: jax.Array, step: jax.Array | None = None, factor: jax.Array | None = None
    ) -> optax.GradientTransformation:
        if isinstance(optimizer, optax.GradientTransformation):
            last = optimizer
        else:
            build = getattr(optax, optimizer) if isinstance(optimizer, str) else optimizer
            rate = rate_at(learning_rate, decay, round_index, step)
            last = build(rate if factor is None else rate * factor)
        return optax.chain(*before, last if optimizer == "sgd" else guarded(f"{prefix}optimizer", last))

    return at
