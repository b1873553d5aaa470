"""A user's own code, named in a config as `package.module:name`. This module must not import JAX."""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeGuard

from fedjax_lib.errors import UsageError

_REFERENCE = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def is_reference(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and _REFERENCE.fullmatch(name) is not None


def resolve(key: str, reference: str) -> Callable[..., Any]:
    """The function or class that the config's `key` refers to. Its module may be in the working folder."""
    if not is_reference(reference):
        raise UsageError(f"{key} must be written package.module:name; got {reference!r}.")
    module_name, _, name = reference.partition(":")
    try:
        with working_folder_on_path():
            found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import fails: the traceback says where.
        raise UsageError(
            f"{key}={reference}: there is no module {module_name!r}. Write its name without .py, and work in its "
            "folder, install it, or add its folder to PYTHONPATH."
        ) from None
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise UsageError(f"{key}={reference}: {module_name} has no function or class {name!r}.")
    return found


def reference_to(key: str, function: object) -> str:
    """The name under which `resolve` finds `function` again."""
    reference = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    with contextlib.suppress(UsageError):
        if resolve(key, reference) is function:
            return reference
    raise UsageError(
        f"{key} must be a function or class at the top level of a module, so that the run can be resumed by its "
        f"name; got {function!r:.60}."
    )


@contextlib.contextmanager
def working_folder_on_path() -> Iterator[None]:
    """It comes last, so that a folder such as `datasets` there hides no installed package."""
    before = list(sys.path)
    sys.path += [folder] if (folder := str(Path.cwd())) not in sys.path else []
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if folder not in before:
            sys.path.remove(folder)
