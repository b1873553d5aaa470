"""A factory's config keys, read from its signature and its docstring."""

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import docstring_parser

from fedjax_lib.algorithms.personalisation.pfedhn.method import with_hypernetwork
from fedjax_lib.core.base.types import Rate
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.mixed_models import Tasks
from fedjax_lib.core.step.solver import local_solver
from fedjax_lib.networks import rayleigh

# Where the `**options` of a method end up, and so where their defaults and help are written.
_SHARED = (rayleigh, with_hypernetwork, local_solver, averaging)
_PLAIN = bool | int | str | list | tuple | None
_FILLED_BY_THE_RUNNER = ("task", "data", "outputs", "rngs", "parent", "name")


class Setting(NamedTuple):
    annotation: object
    default: object
    help: str


_ARCHITECTURES = Setting(
    list[dict[str, Any]],
    [],
    "For clients that differ: one table an architecture, of the model's keys that it changes and optionally its "
    "`compute_dtype` or the `bits` of its weights. In Python, pass a list of tasks.",
)


def settings_of(factory: Callable[..., object]) -> dict[str, Setting]:
    """The arguments of `factory` that a TOML value can fill."""
    parameters = arguments_of(factory)
    help_texts = _help(factory)
    if "task" in parameters:
        help_texts = {name: text for shared in _SHARED for name, text in _help(shared).items()} | help_texts
    settings = {
        name: Setting(annotation, _plain(parameter.default), help_texts.get(name, ""))
        for name, parameter in parameters.items()
        if name not in _FILLED_BY_THE_RUNNER and (annotation := _annotation(parameter))
    }
    if "task" in parameters and (rate := settings.get("learning_rate")) and _is_rate(parameters["learning_rate"]):
        settings["learning_rate"] = rate._replace(annotation=operator.or_(rate.annotation, list[float]))
    takes_several_tasks = "task" in parameters and parameters["task"].annotation == Tasks
    return settings | {"architectures": _ARCHITECTURES} if takes_several_tasks else settings


def arguments_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The factory's parameters, with `**options: Unpack[...]` spelt out."""
    parameters: dict[str, inspect.Parameter] = {}
    for name, parameter in _signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            shared = {key: value for each in _SHARED for key, value in _signature(each).parameters.items()}
            # A user's method that does not say what its options are hands them on to `averaging`.
            options = typing.get_args(parameter.annotation)[:1] or ([Options] if "task" in parameters else [])
            parameters |= {
                key: shared[key] for each in options for key in each.__annotations__ if key not in parameters
            }
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            parameters[name] = parameter
    return parameters


def summary_of(factory: Callable[..., object]) -> str:
    """The first paragraph of the factory's docstring."""
    return " ".join((inspect.getdoc(getattr(factory, "func", factory)) or "").split("\n\n")[0].split())


def _signature(factory: Callable[..., object]) -> inspect.Signature:
    if isinstance(factory, type) and type(factory).__call__ is not type.__call__:  # As nnx modules have.
        factory = functools.partial(inspect.getattr_static(factory, "__init__"), None)
    try:
        return inspect.signature(factory, eval_str=True)
    except NameError:  # An annotation names something that is imported only for type checkers.
        return inspect.signature(factory)


def _annotation(parameter: inspect.Parameter) -> object:
    """The values that a config may give, if any. Without an annotation, the default is the guide."""
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return _toml_part(parameter.annotation)
    if isinstance(parameter.default, float):
        return float
    return Any if parameter.default is parameter.empty or isinstance(parameter.default, _PLAIN) else None


def _is_rate(parameter: inspect.Parameter) -> bool:
    """Whether a method's step size may be whatever its solver takes, and so also one a client."""
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, float)
    return all(member in typing.get_args(parameter.annotation) for member in typing.get_args(Rate))


def _help(factory: Callable[..., object]) -> dict[str, str]:
    text = inspect.getdoc(getattr(factory, "func", factory)) or ""
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    return {entry.arg_name: " ".join((entry.description or "").split()) for entry in parsed.params}


def _toml_part(annotation: object) -> object:
    """The members of a union that TOML can express; None if there is none."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kept = []
    for member in typing.get_args(annotation) if is_union else (annotation,):
        origin = typing.get_origin(member)
        item, *_ = typing.get_args(member) or [None]
        if member in (bool, int, float, str, type(None), dict[str, Any]) or origin is typing.Literal:
            kept.append(member)
        elif origin in (collections.abc.Sequence, list, tuple) and (item := _toml_part(item)):
            kept.append(types.GenericAlias(list, item))
    return None if kept in ([], [type(None)]) else functools.reduce(operator.or_, kept)


def _plain(default: object) -> object:
    if isinstance(default, tuple):
        return list(default)
    return float(default) if isinstance(default, float) else default
