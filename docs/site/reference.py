"""MkDocs hooks that make the API's pages: one for each public module, with the names in its `__all__`."""

import inspect
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

import fedjax_lib
from fedjax_lib.core import public as core
from fedjax_lib.experiment import public as experiment

ROOT = Path(__file__).parents[2]


def public_modules() -> Iterator[tuple[str, ModuleType]]:
    """The package, the modules that it exports and the families of methods that export more, by the user's names."""
    yield "fedjax_lib", fedjax_lib
    for name in fedjax_lib.__all__:
        if inspect.ismodule(module := getattr(fedjax_lib, name)) and hasattr(module, "__all__"):
            yield f"fedjax_lib.{name}", module
    for _, family in inspect.getmembers(fedjax_lib.algorithms, inspect.ismodule):
        if hasattr(family, "__all__"):
            yield family.__name__, family


def source_of(module: ModuleType, name: str) -> str:
    """Where a reader of the source finds the name. The package itself imports lazily, so none is found there."""
    exporters = (core, experiment) if module is fedjax_lib else (module,)
    return next(f"{exporter.__name__}.{name}" for exporter in exporters if name in exporter.__all__)


def page_of(title: str, module: ModuleType) -> str:
    parts = [f"# `{title}`", inspect.getdoc(module) or ""]
    for name in sorted(module.__all__, key=lambda name: (not name.islower(), name)):
        if not inspect.ismodule(getattr(module, name)):
            inherited = str(name == "Run").lower()  # Its figures are its base class's.
            options = f"{{show_root_full_path: false, show_if_no_docstring: true, inherited_members: {inherited}}}"
            parts.append(f"::: {source_of(module, name)}\n    options: {options}")
    return "\n\n".join(parts) + "\n"


@event_priority(100)  # Before mkdocstrings looks for the source.
def on_config(config: MkDocsConfig) -> None:
    staged = ROOT / "build/reference/fedjax_lib"
    shutil.rmtree(staged, ignore_errors=True)
    for folder, place in {"fedjax_lib": ".", "algorithms": "algorithms", "datasets": "datasets"}.items():
        shutil.copytree(ROOT / folder, staged / place, ignore=shutil.ignore_patterns("__pycache__"))
    section: Any = config.nav[-1]["API"]
    section += [{title.removeprefix("fedjax_lib."): f"api/{title}.md"} for title, _ in public_modules()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for title, module in public_modules():
        files.append(File.generated(config, f"api/{title}.md", content=page_of(title, module)))
