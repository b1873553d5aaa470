"""From an optimiser's settings to the optax transformation of each round."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import optax

from fedjax_lib.core import checks, trees
from fedjax_lib.core.types import Rate, Scalar
from fedjax_lib.errors import UsageError

OptimizerName = Literal["sgd", "adam", "adagrad", "rmsprop", "yogi"]
Optimizer: TypeAlias = OptimizerName | optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


class DefaultRate(float):
    """A step size that the user did not choose, and which may therefore go unused."""


DEFAULT_RATE = DefaultRate(0.1)


def per_round(
    prefix: str,
    optimizer: Optimizer,
    learning_rate: Rate,
    decay: Scalar = 1.0,
    *,
    momentum: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    clip_norm: Scalar | None = None,
) -> Callable[[jax.Array], optax.GradientTransformation]:
    """A function from the round's index to its optimiser. Errors name the arguments with `prefix`."""
    checks.rate(f"{prefix}learning_rate", learning_rate)
    checks.number(f"{prefix}momentum", momentum, at_least=0, below=1)
    checks.number(f"{prefix}weight_decay", weight_decay, at_least=0)
    has_momentum = not checks.is_exactly(momentum, 0)
    if has_momentum and optimizer != "sgd":
        raise UsageError(f"{prefix}momentum belongs to SGD. Set it to 0, or use {prefix}optimizer='sgd'.")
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
        before.append(optax.trace(momentum))

    def at(round_index: jax.Array) -> optax.GradientTransformation:
        if isinstance(optimizer, optax.GradientTransformation):
            return optax.chain(*before, optimizer)
        rate = learning_rate(round_index) if callable(learning_rate) else learning_rate
        rate = float(rate) if isinstance(rate, DefaultRate) else rate
        if not checks.is_exactly(decay, 1):
            rate = rate * decay ** round_index.astype(float)
        build = getattr(optax, optimizer) if isinstance(optimizer, str) else optimizer
        return optax.chain(*before, build(rate))

    return at
