"""The method that trains a global model for another, which adds personal models to it."""

from collections.abc import Mapping
from typing import Any

import fedjax_lib as fj
from fedjax_lib import checks


def solver_named(name: str, task: fj.Task, learning_rate: fj.Rate, settings: Mapping[str, Any]) -> fj.Algorithm:
    from fedjax_lib import algorithms  # Not at the top: that package imports this module.

    checks.choice("global_solver", name, algorithms.__all__)
    try:
        return getattr(algorithms, name)(task, learning_rate, **settings)
    except TypeError as error:
        _, is_unknown, setting = str(error).partition("unexpected keyword argument ")
        if not is_unknown:
            raise
        raise fj.UsageError(f"global_solver is {name!r}, which has no setting {setting}. Leave that out.") from None


def require_one_global_model(algorithm: fj.Algorithm, method: fj.Method | None) -> None:
    """Refuse an algorithm, by its stages or by its `method`, unless it sends every client one model of the task."""
    if method is None:
        obstacle = "has several stages"
    elif method.personal_model is not None:
        obstacle = "gives clients models of their own already"
    elif method.server_model is not None:
        obstacle = "trains something else than the task's model"
    else:
        return
    raise fj.UsageError(
        f"global_solver must train one global model, and {algorithm.name} {obstacle}. "
        "Choose one such as 'fedavg', 'fedadam' or 'scaffold'."
    )
