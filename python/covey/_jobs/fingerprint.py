"""Digests of what an item or a function is, the same in every process.

Saved runs hold them, so a change here needs a new format of the run folder. Pickles would not do:
they vary with line numbers, addresses and the order of sets, and name a module's function without
its code.
"""

import collections
import ctypes
import dis
import functools
import hashlib
import itertools
import os
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch

from covey._jobs import segments, sources
from covey._jobs.culprit import captured, code_objects, used_globals
from covey._jobs.identity import ambient_name, is_python_class
from covey._jobs.sources import is_users_file

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_LONGEST_MANIFEST = 2000
_DEEPEST_WALK = 20_000
# Python and its libraries keep these in a class for their own ends.
_BOOKKEEPING = {
    *("__abstractmethods__", "__annotations__", "__dataclass_fields__", "__dataclass_params__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__orig_bases__", "__parameters__"),
    *("__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl", "_value2member_map_"),
}


def _is_users_module(module: Any) -> bool:
    path = getattr(module, "__dict__", {}).get("__file__")
    if path is None and getattr(module, "__spec__", None) is not None:  # a folder, or built in
        path = next(iter(module.__spec__.submodule_search_locations or ()), "<frozen")
    return not isinstance(path, str) or is_users_file(path)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_python_class(kind) and (
        module is None or kind.__module__ == "__main__" or _is_users_module(module)
    )


class _Uses(NamedTuple):
    """The names in a function's code, and those whose value it passes on whole."""

    names: frozenset[str]
    passed_on: frozenset[str]

    @classmethod
    def of(cls, function: types.FunctionType) -> "_Uses":
        codes = list(code_objects(function.__code__))
        passed_on = set()
        for code in codes:
            steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
            for step, following in itertools.pairwise(steps):
                is_load = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")
                if is_load and following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                    passed_on.add(step.argval)
        return cls(
            frozenset(name for code in codes for name in code.co_names), frozenset(passed_on)
        )

    def through(self, name: str) -> "_Uses | None":
        """None if a module of this name may be used in any way."""
        return None if name in self.passed_on or "__dict__" in self.names else self


def _settings_of(value: Any) -> Any:
    """Of what a library's decorator holds: its settings matter, and its caches do not."""
    if type(value) in _ATOMS:
        return value
    if type(value).__name__ != "autocast":
        return None
    return [getattr(value, name, None) for name in ("device", "fast_dtype", "_enabled")]


class Fingerprints:
    """Remembers large parts, so the objects must not change while it is in use."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, bytes]] = {}
        self.late_imports: dict[str, str] = {}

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
        walk.add_part("PyTorch's default dtype", str(torch.get_default_dtype()))
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_WALK))
        try:
            walk.add_part("the function", function)
        finally:
            sys.setrecursionlimit(limit)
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

    def add_part(self, name: str, value: Any, uses: _Uses | None = None) -> None:
        outer, self._hash = self._hash, hashlib.sha256()
        if isinstance(value, types.ModuleType):
            self._add_module(value, uses)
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
        elif kind is TypeVar or ambient_name(value):
            self._word(ambient_name(value) or value.__name__)
        else:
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
                registry = dict(getattr(function, "registry", {}))  # of singledispatch
                settings = [each for each in map(_settings_of, inner) if each is not None]
                inner = [function.__wrapped__, registry, *settings]
            self._add_all("library", inner)
            return
        uses = _Uses.of(function)
        self.add_part(f"the code of {name}", function.__code__)
        self.add_part(f"a default of {name}", (function.__defaults__, function.__kwdefaults__))
        for variable, value in (*captured(function), *used_globals(function)):
            if variable not in ("__file__", "__doc__"):
                self.add_part(f"{name}'s {variable}", value, uses.through(variable))
        if vars(function):
            self.add_part(f"an attribute of {name}", vars(function))
        self._add_surroundings(function, uses)

    def _add_surroundings(self, function: types.FunctionType, uses: _Uses) -> None:
        late = sources.late_imports(function)
        self._memory.late_imports.update(late)
        for name, path in late.items():
            self.add_part(f"the module {name}", sources.meaning_of(path))
        if uses.names & {"argv", "parse_args", "parse_known_args"}:
            self.add_part("the program's arguments", sys.argv[1:])
        home = sys.modules.get(function.__module__)
        if home is not None and home.__name__ != "__main__":
            self._add_if_outdated(home)
            if uses.names & {"globals", "eval"}:
                self._add_module(home, None)

    def _add_if_outdated(self, module: types.ModuleType) -> None:
        """Jobs run the file, and not the older code that this process holds."""
        if sources.is_outdated(module):
            self._add_file(module)

    def _add_file(self, module: types.ModuleType) -> None:
        path = vars(module).get("__file__") or ""
        self.add_part(f"the module {module.__name__}", sources.meaning_of(path))

    def _add_class(self, kind: type) -> None:
        if not _is_users_class(kind):
            self._word(kind.__module__.partition(".")[0], kind.__qualname__)
            return
        self._add_all(kind.__qualname__, kind.__bases__)
        for name, value in sorted(vars(kind).items()):
            if name not in _BOOKKEEPING and not isinstance(value, types.MemberDescriptorType):
                self._word(name)
                self.add_part(f"{kind.__qualname__}.{name}", value)

    def _add_module(self, module: types.ModuleType, uses: _Uses | None) -> None:
        """Of the user's own modules, what the code can reach."""
        self._word("module", module.__name__)
        if not _is_users_module(module) or not self._is_new(module, uses):
            return
        for name, value in sorted(vars(module).items()):
            is_definition = isinstance(value, (type, types.FunctionType))
            if name in uses.names and not name.startswith("__") if uses else is_definition:
                self._word(name)
                self.add_part(f"{module.__name__}.{name}", value, uses and uses.through(name))
        if uses:
            self._add_if_outdated(module)
        else:
            self._add_file(module)
