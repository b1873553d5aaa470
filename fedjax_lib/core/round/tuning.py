"""How a method says which of its settings a comparison tunes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fedjax_lib.errors import UsageError

Factory = TypeVar("Factory", bound=Callable[..., Any])
Declaration = dict[str, str | Sequence[Any] | None]
"""For each setting, its range or its values; None for a range around its default."""


def tunable(*names: str, **spaces: str | Sequence[Any]) -> Callable[[Factory], Factory]:
    """Declares what `compare --tune` varies in a method: `@tunable("learning_rate", mu="log:0.001:1")`.

    The first setting is searched alone, and then the others at its best value. Leave out those that say what the
    user wants, such as how private or how fair a model is, since the best score would always give them up.

    Args:
        names: Settings that range from a tenth to ten times their default.
        spaces: Settings with a list of values, or a range as `--vary` takes it.
    """
    if not all(isinstance(name, str) for name in names):
        raise UsageError('tunable takes the names of settings, as in @tunable("learning_rate", mu="log:0.001:1").')

    def declare(factory: Factory) -> Factory:
        factory.tunable = dict.fromkeys(names) | spaces  # type: ignore[attr-defined]
        return factory

    return declare


def declaration_of(factory: Callable[..., Any]) -> Declaration | None:
    """What a factory declares, if anything. A `functools.partial` has that of its function."""
    return getattr(factory, "tunable", getattr(getattr(factory, "func", None), "tunable", None))
