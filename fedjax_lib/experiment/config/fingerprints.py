"""Digests of the user's own code that a config names. It is read, and never run. This module must not import JAX.

Only the definitions that the named one leads to count, without comments, docstrings and type hints. So a script may
gain a line that predicts, and a module another model, while the runs that were made with them stay usable.
"""

import ast
import collections
import contextlib
import hashlib
import importlib.util
import inspect
import linecache
import site
import symtable
import sys
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeGuard

from fedjax_lib.experiment.config.plugins import working_folder_on_path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Import(NamedTuple):
    """`alias` stands for `module`, or for its `member`."""

    alias: str
    module: str
    member: str | None


class _Module(NamedTuple):
    """A module's imports, and for each name the other statements that give it its value."""

    package: str
    imports: list[_Import]
    statements: dict[str, list[ast.stmt]]


def fingerprints(reference: str) -> dict[str, str]:
    """A digest for the definition that `package.module:name` names, and for each of the user's own that it uses."""
    root, _, qualified = reference.partition(":")
    first = qualified.partition(".")[0]
    read = cache(partial(_read_module, root, first))
    digests = {}
    seen = set()
    wanted = [(root, first, frozenset(qualified.split(".")))]
    while wanted:
        if (item := wanted.pop()) in seen:
            continue
        seen.add(item)
        module_name, name, attributes = item
        if (module := read(module_name)) is None:
            continue
        statements = module.statements.get(name, [])
        imports = [each for each in module.imports if each.alias == name]
        if statements or imports:
            parts = [*map(ast.unparse, statements), *sorted({f"{each.module}:{each.member}" for each in imports})]
            digests[f"{module_name}:{name}"] = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
        else:
            wanted += [(each.module, name, attributes) for each in module.imports if each.alias == "*"]
            imports = [_Import(name, f"{module_name}.{name}", None)]  # It may be a module of this package.
        wanted += _imported(imports, attributes)
        for statement in statements:
            used = frozenset(node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
            wanted += [(module_name, each, used) for each in _globals_of(statement)]
            wanted += _imported(_imports_in(ast.walk(statement), module.package), used)
    return digests


def _imported(imports: Iterable[_Import], attributes: frozenset[str]) -> Iterator[tuple[str, str, frozenset[str]]]:
    """Of a whole module, any of the `attributes` that the code mentions may be used."""
    for each in imports:
        if each.member is None:
            yield from ((each.module, name, attributes) for name in attributes)
        else:
            yield each.module, each.member, attributes
            yield from ((f"{each.module}.{each.member}", name, attributes) for name in attributes)


def _read_module(root: str, first: str, name: str) -> _Module | None:
    path = _file_of(name, root)
    if path is not None:
        with contextlib.suppress(SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:  # Its import says why.
            return _parse(file.read(), name if path.stem == "__init__" else name.rpartition(".")[0])
    elif name == root and (cell := _cell_of(getattr(sys.modules.get(root), first, None))):
        return _parse(cell, "")
    return None


def _file_of(name: str, root: str) -> Path | None:
    """The source of a module that is the user's: one in the package of `root`, or one that is not installed."""
    top, *rest = name.split(".")
    if top in sys.modules:
        file = getattr(sys.modules[top], "__file__", None)
        folders = getattr(sys.modules[top], "__path__", ())
    else:
        with working_folder_on_path():
            spec = importlib.util.find_spec(top) if top else None
        file, folders = (spec.origin, spec.submodule_search_locations or ()) if spec else (None, ())
    paths = [Path(file)] if file else []
    if rest:
        stems = [Path(folder, *rest) for folder in folders]
        paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    path = next((path for path in paths if path.suffix == ".py" and path.is_file()), None)
    if path is None or top == "fedjax_lib":
        return None
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return path if top == root.partition(".")[0] or not any(map(path.is_relative_to, installed)) else None


def _cell_of(definition: object) -> str:
    """The notebook cell that made a function or a class. A class knows it only through its methods."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    for function in (inspect.unwrap(each) for each in members if inspect.isfunction(each)):
        own = function.__module__ == definition.__module__ and function.__code__.co_filename != "<string>"
        if own and (lines := linecache.getlines(function.__code__.co_filename)):
            return "".join(lines)
    return ""


def _parse(source: str, package: str) -> _Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    body = [inner for each in tree.body for inner in (each.body if _is_main_guard(each) else [each])]
    imports = list(_imports_in((node for each in body for node in _in_module_scope(each)), package))
    imported = {each.alias for each in imports}
    statements = collections.defaultdict(list)
    functions = {each.name: each for each in body if isinstance(each, ast.FunctionDef)}
    for statement in body:
        for name in {*_changed_by(statement, imported), *_changed_through(statement, functions, imported)}:
            statements[name].append(statement)
    return _Module(package, imports, dict(statements))


def _is_main_guard(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _in_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_module_scope(child)


def _changed_by(statement: ast.stmt, imported: set[str]) -> Iterator[str]:
    """The names that a statement binds, or whose values it may change, as `WIDTHS.append(8)` does."""
    for node in _in_module_scope(statement):
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from _owner(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            is_method = isinstance(node.value.func, ast.Attribute)
            yield from (name for name in _owner(node.value.func) if is_method and name not in imported)


def _changed_through(statement: ast.stmt, functions: dict[str, ast.FunctionDef], imported: set[str]) -> Iterator[str]:
    """The globals that a statement may change by running the module's own code, as `setup()` and `@register` do."""
    runs = [node.value for node in _in_module_scope(statement) if isinstance(node, ast.Expr)]
    for run in [*runs, *getattr(statement, "decorator_list", ())]:
        called = run.func if isinstance(run, ast.Call) else run
        for name in set(_owner(called)) - imported:
            if name in functions:
                yield from _changed_within(functions[name], imported) - functions.keys()
            elif isinstance(called, ast.Attribute):
                yield name


def _changed_within(function: ast.FunctionDef, imported: set[str]) -> set[str]:
    nodes = list(ast.walk(function))
    changed = {name for node in nodes if isinstance(node, ast.stmt) for name in _changed_by(node, imported)}
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return declared | changed.intersection(_globals_of(function))


def _owner(node: ast.expr) -> list[str]:
    """The name with which `a.b[0].c` begins."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def _imports_in(nodes: Iterable[ast.AST], package: str) -> Iterator[_Import]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                yield _Import(each.asname, each.name, None) if each.asname else _Import(top, top, None)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            yield from (_Import(each.asname or each.name, module, each.name) for each in node.names)


def _globals_of(statement: ast.stmt) -> Iterator[str]:
    scopes = [symtable.symtable(ast.unparse(statement), "", "exec")]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
