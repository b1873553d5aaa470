"""A federated-learning simulator in JAX, in which whole rounds run as one compiled program."""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fedjax_lib import (  # noqa: F401
        aggregators,
        algorithms,
        attacks,
        augment,
        compression,
        datasets,
        environments,
        models,
        networks,
        peers,
        privacy,
        samplers,
        secure,
        terms,
    )
    from fedjax_lib.core.public import *  # noqa: F403
    from fedjax_lib.experiment.public import *  # noqa: F403

_MODULES = (
    "aggregators",
    "algorithms",
    "attacks",
    "augment",
    "compression",
    "datasets",
    "environments",
    "models",
    "networks",
    "peers",
    "privacy",
    "samplers",
    "secure",
    "terms",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without waiting for JAX."""
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__all__":
        return [*(name for module in _exporters() for name in module.__all__), *_MODULES]
    for module in () if name.startswith("_") else _exporters():
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__getattr__("__all__"), "__version__"])


def _exporters() -> Iterator[ModuleType]:
    return (importlib.import_module(f"{__name__}.{layer}.public") for layer in ("core", "experiment"))
