"""The user's own modules, as they were at the call, so that a later edit reaches no queued job."""

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey._jobs.culprit import code_objects
from covey._jobs.identity import remember_source


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return ("<frozen", *(os.path.join(folder, "") for folder in folders))


def is_users_file(path: str) -> bool:
    return not path.startswith(_library_folders()) and "site-packages" not in path


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes() if path.endswith(".py") else None
    return None


@functools.lru_cache(maxsize=256)
def _parse(source: bytes | None) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):  # the job's own import will say so
        return ast.parse(source or b"")
    return ast.parse("")


def meaning_of(path: str) -> str:
    """A file without its comments and layout."""
    return ast.dump(_parse(_read(path)))


def _imported(package: str, level: int, module: str, names: Iterable[str]) -> list[str]:
    start = package.split(".")[: len(package.split(".")) + 1 - level] if level else []
    base = ".".join(part for part in (*start, module) if part)
    return [base, *(f"{base}.{name}" for name in names)]


def _imports_in(function: types.FunctionType) -> list[str]:
    found, package = [], function.__globals__.get("__package__") or ""
    for code in code_objects(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found += _imported(package, level.argval, step.argval, names.argval or ())
    return found


def late_imports(function: types.FunctionType) -> dict[str, str]:
    """The files of the user's modules that its own import statements would run, by name."""
    paths: dict[str, str] = {}
    names = _imports_in(function)
    while names:
        folders, prefix = None, ""
        for part in names.pop().split("."):
            prefix = f"{prefix}.{part}".lstrip(".")
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
            if spec is None or not is_users_file(spec.origin or ""):
                break
            folders = list(spec.submodule_search_locations or ())
            if prefix in paths or not spec.origin:
                continue
            paths[prefix] = spec.origin
            package = prefix if folders else prefix.rpartition(".")[0]
            for node in ast.walk(_parse(_read(spec.origin))):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    wanted = [alias.name for alias in node.names]
                    names += _imported(package, node.level, node.module or "", wanted)
    return paths


# By path: a module's spec, which a reload replaces, and its source when covey first saw it.
_first_seen: dict[str, tuple[Any, bytes | None]] = {}


def is_outdated(module: types.ModuleType) -> bool:
    """Whether its file is known to have been edited since the import."""
    path, spec = vars(module).get("__file__") or "", vars(module).get("__spec__")
    source = _read(path)
    if path not in _first_seen or _first_seen[path][0] is not spec:
        _first_seen[path] = spec, source
    first = _first_seen[path][1]
    return first != source and ast.dump(_parse(first)) != ast.dump(_parse(source))


@dataclass
class Sources:
    """By module: its path, and its source unless it is compiled."""

    files: dict[str, tuple[str, bytes | None]]

    @classmethod
    def capture(cls, more: dict[str, str]) -> "Sources":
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


class _EditedFinder(Sources):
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


class _PathFinder(Sources):
    """Finds the modules that the caller loaded by their paths, outside sys.path."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name][0])
        if any(known.startswith(f"{name}.") for known in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
