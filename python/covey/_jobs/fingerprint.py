"""Digests of what an item or a function is, the same in every process.

Saved runs hold them, so a change here needs a new format of the run folder. Pickles would not do:
they vary with line numbers, addresses and the order of sets, and name a module's function without
its code.
"""

import ast
import collections
import ctypes
import dis
import functools
import hashlib
import importlib.machinery
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from covey._jobs import segments
from covey._jobs.culprit import captured, code_objects, used_globals

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_LONGEST_MANIFEST = 2000
# Python and its libraries keep these in a class for their own ends.
_BOOKKEEPING = {
    *("__abstractmethods__", "__annotations__", "__dataclass_fields__", "__dataclass_params__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__orig_bases__", "__parameters__"),
    *("__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl", "_value2member_map_"),
}


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return ("<frozen", *(os.path.join(folder, "") for folder in folders))


def is_users_file(path: str) -> bool:
    return not path.startswith(_library_folders()) and "site-packages" not in path


def _is_users_module(module: Any) -> bool:
    path = getattr(module, "__dict__", {}).get("__file__")
    if path is None and getattr(module, "__spec__", None) is not None:  # a folder, or built in
        path = next(iter(module.__spec__.submodule_search_locations or ()), "<frozen")
    return not isinstance(path, str) or is_users_file(path)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_pythons = kind.__flags__ & (1 << 9) and not kind.__flags__ & (1 << 8)  # heap, and mutable
    return bool(is_pythons) and (
        module is None or kind.__module__ == "__main__" or _is_users_module(module)
    )


class Fingerprints:
    """Remembers large parts, so the objects must not change while it is in use."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, bytes]] = {}

    def of_item(self, item: Any) -> bytes:
        walk = _Walk(self, is_item=True)
        if type(item) is dict and all(type(name) is str for name in item):
            item = dict(sorted(item.items()))
        walk.add(item)
        return walk.digest()

    def of_function(self, function: Any) -> str:
        """A line with a digest and a name for each part, the innermost first."""
        walk = _Walk(self, is_item=False)
        walk.add_part("Python's version", tuple(sys.version_info[:2]))
        walk.add_part("the function", function)
        walk.add_part("its code", getattr(function, "__code__", None))
        return "\n".join([*walk.parts[:-2][:_LONGEST_MANIFEST], *walk.parts[-2:]])


class _Walk:
    def __init__(self, memory: Fingerprints, is_item: bool, seen: Any = None) -> None:
        self.parts: list[str] = []
        self._memory, self._is_item = memory, is_item
        self._hash = hashlib.sha256()
        self._seen: Any = {} if seen is None else seen
        self._count = 0

    def digest(self) -> bytes:
        return self._hash.digest()[:16]

    def _word(self, *words: object) -> None:
        self._hash.update(ascii(words).encode())

    def add_part(self, name: str, value: Any, attributes: frozenset[str] | None = None) -> None:
        outer, self._hash = self._hash, hashlib.sha256()
        if isinstance(value, types.ModuleType):
            self._add_module(value, attributes)
        else:
            self.add(value)
        self.parts.append(f"{self.digest().hex()} {name}")
        outer.update(self.digest())
        self._hash = outer

    def _add_all(self, kind: str, values: Iterable[Any]) -> None:
        self._word(kind)
        for value in values:
            self.add(value)
        self._word("end")

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self._word(hex(value) if kind is int else value, kind.__name__)
        elif kind is tuple:
            self._add_all("tuple", value)
        elif isinstance(value, (set, frozenset)):
            self._word(kind.__name__, sorted(self._apart(inner) for inner in value))
        elif isinstance(value, np.generic) and not value.dtype.hasobject:
            self._word(value.dtype.descr, value.tobytes())
        elif kind is types.CodeType:
            self._add_code(value)
        elif self._is_large(value):
            self._add_remembered(value)
        elif isinstance(value, types.ModuleType):
            self._add_module(value, None)
        elif self._is_new(value):
            self._add_object(value)

    def _is_new(self, value: Any, aspect: object = None) -> bool:
        if (key := (id(value), aspect)) in self._seen:
            self._word("again", self._seen[key][0])
            return False
        self._count += 1
        self._seen[key] = self._count, value
        return True

    def _apart(self, value: Any) -> bytes:
        walk = _Walk(self._memory, self._is_item, collections.ChainMap({}, self._seen))
        walk.add(value)
        return walk.digest()

    def _is_large(self, value: Any) -> bool:
        is_definition = self._is_item and isinstance(value, (type, types.FunctionType))
        is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter) and (
            segments.is_dense_tensor(value) or (value.layout == torch.strided and not value.numel())
        )
        is_storage = isinstance(value, torch.UntypedStorage)
        return is_definition or is_tensor or is_storage or segments.is_plain_array(value)

    def _add_remembered(self, value: Any) -> None:
        if id(value) not in self._memory.known:
            walk = _Walk(self._memory, is_item=False)
            if isinstance(value, (type, types.FunctionType)):
                walk.add(value)
            else:
                walk._add_data(value)
            self._memory.known[id(value)] = value, walk.digest()
        self._hash.update(self._memory.known[id(value)][1])

    def _add_data(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._word("array", value.dtype.descr, value.shape)
            root: Any = segments.root_of(value)
            if segments.is_mapped_file(value):
                # Like any other file that a job reads, it counts by its name.
                start = root.offset + value.ctypes.data - root.ctypes.data
                self._word(os.fspath(root.filename), start, value.strides)
                return
            dense = np.ascontiguousarray(value)
            address, size = dense.ctypes.data, dense.nbytes
        elif isinstance(value, torch.Tensor):
            self._word("tensor", str(value.dtype), tuple(value.shape), value.requires_grad)
            copy = value.detach().cpu().contiguous()
            address, size = copy.data_ptr(), copy.nbytes
        else:
            storage = value.cpu()
            address, size = storage.data_ptr(), storage.nbytes()
        self._hash.update((ctypes.c_char * size).from_address(address) if size else b"")

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._add_all("list", value)
        elif kind is dict:
            self._add_all("dict", (part for pair in value.items() for part in pair))
        elif kind is types.FunctionType:
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif kind is types.MethodType:
            self._add_all("method", (value.__func__, value.__self__))
        elif isinstance(value, torch.TypedStorage):
            self._add_all(str(value.dtype), [value._untyped_storage])
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif value is not os.environ:
            self._add_reduced(value)

    def _add_reduced(self, value: Any) -> None:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # It is in a module that the job imports for itself, or the pickler will name it.
            reduced = type(value).__qualname__
        if isinstance(reduced, str):
            self._add_all(reduced, [getattr(value, "__wrapped__", None)])
            return
        rebuild, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self._word(getattr(rebuild, "__name__", None))
        self._add_all("object", (type(value), arguments, state, *(items or ()), *(pairs or ())))

    def _add_code(self, code: types.CodeType) -> None:
        self._word(code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0xC)
        self._word(getattr(code, "co_exceptiontable", b""))
        for instruction in dis.get_instructions(code):
            if instruction.opname not in ("NOP", "EXTENDED_ARG"):
                self._word(instruction.opname)
                is_constant = instruction.opcode in dis.hasconst and instruction.arg is not None
                self.add(
                    code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
                )

    def _add_function(self, function: types.FunctionType) -> None:
        name = function.__qualname__
        if not is_users_file(function.__code__.co_filename):
            self._word(function.__module__, name)
            inner = [value for _, value in captured(function)]
            if hasattr(function, "__wrapped__"):
                # A decorator's settings matter, and its caches do not.
                inner = [function.__wrapped__, *(value for value in inner if type(value) in _ATOMS)]
            self._add_all("library", inner)
            return
        codes = list(code_objects(function.__code__))
        attributes = frozenset(attribute for code in codes for attribute in code.co_names)
        self.add_part(f"the code of {name}", function.__code__)
        self.add_part(f"a default of {name}", (function.__defaults__, function.__kwdefaults__))
        for variable, value in (*captured(function), *used_globals(function)):
            if variable not in ("__file__", "__doc__"):
                self.add_part(f"{name}'s {variable}", value, attributes)
        if vars(function):
            self.add_part(f"an attribute of {name}", vars(function))
        package = function.__globals__.get("__package__") or ""
        for path, tree in _sources(_imports_in(codes, package)).items():
            self.add_part(f"the module {path}", tree)

    def _add_class(self, kind: type) -> None:
        if not _is_users_class(kind):
            self._word(kind.__module__.partition(".")[0], kind.__qualname__)
            return
        self._add_all(kind.__qualname__, kind.__bases__)
        for name, value in sorted(vars(kind).items()):
            if name not in _BOOKKEEPING and not isinstance(value, types.MemberDescriptorType):
                self._word(name)
                self.add_part(f"{kind.__qualname__}.{name}", value)

    def _add_module(self, module: types.ModuleType, attributes: frozenset[str] | None) -> None:
        """Of the user's own modules, what the code can reach by these names."""
        self._word("module", module.__name__)
        if not _is_users_module(module) or not self._is_new(module, attributes):
            return
        takes_any = attributes is None or attributes & {"getattr", "vars", "__dict__"}
        for name, value in sorted(vars(module).items()):
            is_definition = isinstance(value, (type, types.FunctionType))
            is_named = attributes and name in attributes and not name.startswith("__")
            if is_named or (takes_any and is_definition):
                self._word(name)
                self.add_part(f"{module.__name__}.{name}", value, attributes)


def _imported(package: str, level: int, module: str, names: Iterable[str]) -> list[str]:
    start = package.split(".")[: len(package.split(".")) + 1 - level] if level else []
    base = ".".join(part for part in (*start, module) if part)
    return [base, *(f"{base}.{name}" for name in names)]


def _imports_in(codes: list[types.CodeType], package: str) -> list[str]:
    found = []
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found += _imported(package, level.argval, step.argval, names.argval or ())
    return found


def _sources(names: list[str]) -> dict[str, str]:
    """The user's modules that these imports would run, parsed and not imported."""
    trees: dict[str, str] = {}
    while names:
        folders, prefix = None, ""
        for part in names.pop().split("."):
            prefix = f"{prefix}.{part}".lstrip(".")
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
            if spec is None or not is_users_file(spec.origin or ""):
                break
            folders = list(spec.submodule_search_locations or ())
            if prefix in trees or not spec.origin or not spec.origin.endswith(".py"):
                continue
            try:
                tree = ast.parse(Path(spec.origin).read_bytes())
            except (OSError, SyntaxError):
                break  # the job's own import will say so
            trees[prefix] = ast.dump(tree)
            package = prefix if folders else prefix.rpartition(".")[0]
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    wanted = [alias.name for alias in node.names]
                    names += _imported(package, node.level, node.module or "", wanted)
    return trees
