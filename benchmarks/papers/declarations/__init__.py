"""The reproductions, a module for each family of methods. Each is named by its variable."""

import importlib
import pkgutil

from reproduction import Reproduction

REPRODUCTIONS = {
    name: value
    for module in pkgutil.iter_modules(__path__)
    for name, value in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
    if isinstance(value, Reproduction)
}
