"""The user's own modules, as they were at the call, so that a later edit reaches no queued job."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey._base.bytecode import code_objects, instructions
from covey._jobs.identity import remember_source
from covey._jobs.modules.installed import is_users_file


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes() if path.endswith(".py") else None
    return None


@functools.lru_cache(maxsize=256)
def _parse(source: bytes | None) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):  # the job's own import will say so
        return ast.parse(source or b"")
    return ast.parse("")


def tree_of(path: str) -> ast.Module:
    return _parse(_read(path))


def meaning_of(path: str) -> str:
    """The file's syntax tree as text, which leaves out comments and layout."""
    return ast.dump(tree_of(path))


def imported(package: str, level: int, module: str, names: Iterable[str]) -> list[str]:
    start = package.split(".")[: len(package.split(".")) + 1 - level] if level else []
    base = ".".join(part for part in (*start, module) if part)
    return [base, *(f"{base}.{name}" for name in names)]


def imports_of(tree: ast.Module, package: str) -> list[str]:
    """The modules that the file's import statements may name."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            wanted = [alias.name for alias in node.names]
            names += imported(package, node.level, node.module or "", wanted)
    return names


def imports_in(function: types.FunctionType) -> tuple[str, ...]:
    return _imports_in(function.__code__, function.__globals__.get("__package__") or "")


@functools.lru_cache(maxsize=1 << 16)
def _imports_in(outermost: types.CodeType, package: str) -> tuple[str, ...]:
    found = []
    for code in code_objects(outermost):
        steps = instructions(code)
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found += imported(package, level.argval, step.argval, names.argval or ())
    return tuple(found)


def late_imports(
    function: types.FunctionType, is_users: Callable[[str], bool] = is_users_file
) -> dict[str, str]:
    """The files of the user's modules that the function's own import statements would run, by the
    modules' names."""
    return files_behind(imports_in(function), is_users)


def files_behind(
    dotted_names: Iterable[str], is_users: Callable[[str], bool] = is_users_file
) -> dict[str, str]:
    """The files of the user's modules that an import of these names would run."""
    paths: dict[str, str] = {}
    names = list(dotted_names)
    while names:
        folders, prefix = None, ""
        for part in names.pop().split("."):
            prefix = f"{prefix}.{part}".lstrip(".")
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
            if spec is None or not is_users(spec.origin or ""):
                break
            folders = list(spec.submodule_search_locations or ())
            if prefix in paths or not spec.origin:
                continue
            paths[prefix] = spec.origin
            package = prefix if folders else prefix.rpartition(".")[0]
            names += imports_of(tree_of(spec.origin), package)
    return paths


# By path: a module's spec, which a reload replaces, and its source when covey first saw it.
_first_seen: dict[str, tuple[Any, bytes | None]] = {}


def is_outdated(module: types.ModuleType) -> bool:
    """Whether the module's file is known to have been edited since the import."""
    path, spec = vars(module).get("__file__") or "", vars(module).get("__spec__")
    source = _read(path)
    if path not in _first_seen or _first_seen[path][0] is not spec:
        _first_seen[path] = spec, source
    first = _first_seen[path][1]
    return first != source and ast.dump(_parse(first)) != ast.dump(_parse(source))


@dataclass
class ModuleSources:
    """The path of each of the user's modules, and its source unless the module is compiled."""

    files: dict[str, tuple[str, bytes | None]]

    @classmethod
    def capture(cls, more: dict[str, str]) -> "ModuleSources":
        paths = dict(more)
        for name, module in sys.modules.copy().items():
            path = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if isinstance(path, str) and name != "__main__" and is_users_file(path):
                paths[name] = path
                is_outdated(module)
        return cls({name: (path, _read(path)) for name, path in paths.items()})

    def install(self) -> None:
        sys.meta_path.insert(0, _EditedFinder(self.files))
        sys.meta_path.append(_PathFinder(self.files))


class _EditedFinder(ModuleSources):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        path, source = self.files.get(name, ("", None))
        if source is None or source == _read(path):
            return None
        remember_source(path, importlib.util.decode_source(source).splitlines(keepends=True))
        loader = _Loader(name, path)
        loader.source = source
        return importlib.util.spec_from_file_location(name, path, loader=loader)


class _Loader(importlib.machinery.SourceFileLoader):
    source = b""

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _PathFinder(ModuleSources):
    """Finds the modules that the caller loaded by their paths, outside sys.path."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name][0])
        if any(known.startswith(f"{name}.") for known in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
