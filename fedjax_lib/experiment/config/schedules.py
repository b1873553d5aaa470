"""The schedules that a config can name. Each gives, for a round's index, the share of a learning rate to use."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import optax

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.errors import UsageError


def constant(warmup_rounds: int = 0) -> optax.Schedule | None:
    """The learning rate stays as it is, after any warm-up.

    Args:
        warmup_rounds: The rate rises linearly over so many rounds, and is whole in the last of them.
    """
    return _after_warmup(optax.constant_schedule(1.0), warmup_rounds) if warmup_rounds else None


def cosine(final: Scalar = 0.1, warmup_rounds: int = 0, horizon: int | None = None) -> optax.Schedule:
    """The learning rate falls along half a cosine wave.

    Args:
        final: The share of the rate that is left at the horizon, and from then on.
        warmup_rounds: The rate first rises linearly over so many rounds, and is whole in the last of them.
        horizon: The rounds that warm-up and decay take together. By default the `rounds` that the run begins with.
    """
    checks.number("final", final, at_least=0, at_most=1)
    decay = optax.cosine_decay_schedule(1.0, _decay_rounds(warmup_rounds, horizon), final)
    return _after_warmup(decay, warmup_rounds)


def linear(final: Scalar = 0.1, warmup_rounds: int = 0, horizon: int | None = None) -> optax.Schedule:
    """The learning rate falls by the same amount in every round.

    Args:
        final: The share of the rate that is left at the horizon, and from then on.
        warmup_rounds: The rate first rises linearly over so many rounds, and is whole in the last of them.
        horizon: The rounds that warm-up and decay take together. By default the `rounds` that the run begins with.
    """
    checks.number("final", final, at_least=0, at_most=1)
    return _after_warmup(optax.linear_schedule(1.0, final, _decay_rounds(warmup_rounds, horizon)), warmup_rounds)


def exponential(final: Scalar = 0.1, warmup_rounds: int = 0, horizon: int | None = None) -> optax.Schedule:
    """The learning rate falls by the same factor in every round.

    Args:
        final: The share of the rate that is left at the horizon, and from then on.
        warmup_rounds: The rate first rises linearly over so many rounds, and is whole in the last of them.
        horizon: The rounds that warm-up and decay take together. By default the `rounds` that the run begins with.
    """
    checks.number("final", final, above=0, at_most=1)
    exponent = optax.linear_schedule(0.0, 1.0, _decay_rounds(warmup_rounds, horizon))
    return _after_warmup(lambda index: final ** exponent(index), warmup_rounds)  # Optax's own cannot trace `final`.


def step(
    factor: Scalar = 0.1, milestones: Sequence[int] = (), warmup_rounds: int = 0, horizon: int | None = None
) -> optax.Schedule:
    """The learning rate is cut at a few rounds.

    Args:
        factor: What each cut multiplies the rate by.
        milestones: The rounds after which it is cut. By default a half and three quarters of the horizon.
        warmup_rounds: The rate first rises linearly over so many rounds, and is whole in the last of them.
        horizon: What the default milestones are shares of. By default the `rounds` that the run begins with.
    """
    checks.number("factor", factor, above=0, at_most=1)
    checks.count("horizon", horizon)
    assert horizon is not None
    milestones = milestones or sorted({(horizon + 1) // 2, (3 * horizon + 3) // 4})
    if list(milestones) != sorted(set(milestones)) or milestones[0] < max(warmup_rounds, 1):
        raise UsageError(f"milestones must rise, from round {max(warmup_rounds, 1)} on; got {list(milestones)}.")
    levels = [optax.constant_schedule(factor**cuts) for cuts in range(len(milestones) + 1)]
    return _after_warmup(optax.join_schedules(levels, [each - warmup_rounds for each in milestones]), warmup_rounds)


def _decay_rounds(warmup_rounds: int, horizon: int | None) -> int:
    checks.count("horizon", horizon)
    assert horizon is not None
    if warmup_rounds >= horizon:
        raise UsageError(f"warmup_rounds must be below the horizon of {horizon} rounds; got {warmup_rounds}.")
    return horizon - warmup_rounds


def _after_warmup(decay: optax.Schedule, rounds: int) -> optax.Schedule:
    """The first round's rate is not 0, which would waste it."""
    checks.count("warmup_rounds", rounds, at_least=0)
    if rounds == 0:
        return decay
    warmup = optax.linear_schedule(0.0, 1.0, rounds)
    return optax.join_schedules([lambda index: warmup(jnp.add(index, 1)), decay], [rounds])


SCHEDULES: dict[str, Callable[..., optax.Schedule | None]] = {
    each.__name__: each for each in (constant, cosine, linear, exponential, step)
}
