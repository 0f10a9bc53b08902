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
import inspect
import os
import pathlib
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch

from covey._base.bytecode import NameUses, captured, used_globals
from covey._base.stored_names import STORED_CLASSES, STORED_NAMES
from covey._base.torch_internals import AUTOCAST_SETTINGS, untyped_storage
from covey._jobs.identity import ATOMS, ambient_name, is_python_class
from covey._jobs.modules import user_modules
from covey._jobs.modules.installed import PYTHONS_FOLDERS, is_users_file
from covey._jobs.pickling import shared_memory
from covey._jobs.pickling.mapped import Mappings
from covey._jobs.pickling.texts import plain_type

_LONGEST_MANIFEST = 2000
_DEEPEST_WALK = 20_000
# Python and its libraries keep these attributes in a class for their own use.
_BOOKKEEPING = {
    *("__abstractmethods__", "__annotations__", "__dataclass_fields__", "__dataclass_params__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__orig_bases__", "__parameters__"),
    *("__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl", "_value2member_map_"),
}


def _was_users_file(path: str) -> bool:
    """The rule by which the digests in run folders up to format 3 were made."""
    return not path.startswith(("<frozen", *PYTHONS_FOLDERS)) and "site-packages" not in path


def _was_place_in_file(value: Any, address: int) -> tuple[str, int] | None:
    """The rule for mapped files in those digests."""
    root = shared_memory.root_of(value) if isinstance(value, np.ndarray) else None
    if isinstance(root, np.memmap) and root.mode != "c" and os.path.isfile(root.filename or ""):
        return str(root.filename), root.offset + address - root.ctypes.data
    return None


class _CodeText(NamedTuple):
    """A string in the code. A path in it stays as it is when the project moves."""

    text: str


def _settings_of(value: Any) -> Any:
    """The settings in a value that a library's decorator holds. Its caches must not count."""
    if type(value) in ATOMS:
        return value
    if type(value).__name__ != "autocast":
        return None
    return [getattr(value, name, None) for name in AUTOCAST_SETTINGS]


class Fingerprints:
    """Makes digests. It caches those of large parts, so the objects must not change meanwhile.

    Paths under `root` count relative to it, so that a project may move. Without a root, the digests
    are those of run folders up to format 3.
    """

    def __init__(self, root: str | None = None) -> None:
        self.root = None if root is None else os.path.abspath(root)
        self.is_users_file = _was_users_file if root is None else is_users_file
        self.known: dict[int, tuple[Any, bytes]] = {}
        self.late_imports: dict[str, str] = {}
        self._mappings = Mappings()

    def relative(self, text: str) -> str | list[str]:
        """Splits text at each mention of the root, so that the root's own path does not count."""
        if self.root in (None, "/") or self.root not in text:
            return text
        pieces = re.split(rf"(?<![\w.~-]){re.escape(self.root)}(?=[/:,;]|\Z)", text)
        return pieces if len(pieces) > 1 else text

    def place_in_file(self, value: Any, address: int) -> tuple[str | list[str], int] | None:
        """The file from which the value is mapped, if any, and the address as an offset in it."""
        if self.root is None:
            return _was_place_in_file(value, address)
        if not (mapping := self._mappings.of(value)):
            return None
        # The kernel has resolved every link in the mapping's path.
        path, root = mapping.path, os.path.join(os.path.realpath(self.root), "")
        name = ["", path[len(root) - 1 :]] if path.startswith(root) else path
        return name, mapping.offset + address - mapping.start

    def is_users_module(self, module: Any) -> bool:
        path = getattr(module, "__dict__", {}).get("__file__")
        if path is None and getattr(module, "__spec__", None) is not None:  # a folder, or built in
            path = next(iter(module.__spec__.submodule_search_locations or ()), "<frozen")
        return not isinstance(path, str) or self.is_users_file(path)

    def is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return is_python_class(kind) and (
            module is None or kind.__module__ == "__main__" or self.is_users_module(module)
        )

    def of_item(self, item: Any) -> bytes:
        hasher = _Hasher(self, is_item=True)
        if type(item) is dict and all(type(name) is str for name in item):
            item = dict(sorted(item.items()))
        hasher.add(item)
        return hasher.digest()

    def of_setting(self, value: Any) -> str:
        hasher = _Hasher(self, is_item=True)
        hasher.add(value)
        return hasher.digest().hex()

    def of_function(self, function: Any) -> str:
        """A line with a digest and a name for each part, the innermost first."""
        hasher = _Hasher(self, is_item=False)
        hasher.add_part("Python's version", tuple(sys.version_info[:2]))
        hasher.add_part("PyTorch's default dtype", str(torch.get_default_dtype()))
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_WALK))
        try:
            hasher.add_part("the function", function)
        finally:
            sys.setrecursionlimit(limit)
        hasher.add_part("its code", getattr(function, "__code__", None))
        return "\n".join([*hasher.parts[:-2][:_LONGEST_MANIFEST], *hasher.parts[-2:]])


class _Hasher:
    def __init__(self, fingerprints: Fingerprints, is_item: bool, seen: Any = None) -> None:
        self.parts: list[str] = []
        self._fingerprints, self._is_item = fingerprints, is_item
        self._hash = hashlib.sha256()
        self._seen: Any = {} if seen is None else seen
        self._count = 0

    def digest(self) -> bytes:
        return self._hash.digest()[:16]

    def _word(self, *words: object) -> None:
        self._hash.update(ascii(words).encode())

    def add_part(self, name: str, value: Any, uses: NameUses | None = None) -> None:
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
        kind = plain_type(value)
        if self._fingerprints.root and self._add_path(value):
            return
        if kind in ATOMS:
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

    def _add_path(self, value: Any) -> bool:
        """Adds a value of a type that may hold a path. False for any other value."""
        kind = type(value)
        if kind in (str, np.str_) or issubclass(kind, pathlib.PurePath):
            name = "Path" if issubclass(kind, pathlib.PurePath) else kind.__name__
            self._word(self._fingerprints.relative(str(value)), name)
        elif kind is bytes and value.startswith(b"/"):
            self._word(self._fingerprints.relative(os.fsdecode(value)), "path in bytes")
        elif kind is _CodeText:
            self._word(value.text, "str")
        else:
            return False
        return True

    def _add_source(self, name: str, path: str) -> None:
        self.add_part(f"the module {name}", self._as_written(user_modules.meaning_of(path)))

    def _as_written(self, value: Any) -> Any:
        return _CodeText(value) if self._fingerprints.root and type(value) is str else value

    def _is_new(self, value: Any, aspect: object = None) -> bool:
        if (key := (id(value), aspect)) in self._seen:
            self._word("again", self._seen[key][0])
            return False
        self._count += 1
        self._seen[key] = self._count, value
        return True

    def _apart(self, value: Any) -> bytes:
        hasher = _Hasher(self._fingerprints, self._is_item, collections.ChainMap({}, self._seen))
        hasher.add(value)
        return hasher.digest()

    def _is_large(self, value: Any) -> bool:
        is_definition = self._is_item and isinstance(value, (type, types.FunctionType))
        is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter) and (
            shared_memory.is_dense_tensor(value)
            or (value.layout == torch.strided and not value.numel())
        )
        is_storage = isinstance(value, torch.UntypedStorage)
        return is_definition or is_tensor or is_storage or shared_memory.is_plain_array(value)

    def _add_remembered(self, value: Any) -> None:
        if id(value) not in self._fingerprints.known:
            hasher = _Hasher(self._fingerprints, is_item=False)
            if isinstance(value, (type, types.FunctionType)):
                hasher.add(value)
            else:
                hasher._add_data(value)
            self._fingerprints.known[id(value)] = value, hasher.digest()
        self._hash.update(self._fingerprints.known[id(value)][1])

    def _add_data(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if self._fingerprints.root and value.dtype.kind == "U" and type(value) is np.ndarray:
                self._add_all(f"texts {value.shape}", value.ravel().tolist())
                return
            self._word("array", value.dtype.descr, value.shape)
            if self._add_mapped(value, value.ctypes.data, value.strides):
                return
            dense = np.ascontiguousarray(value)
            address, size = dense.ctypes.data, dense.nbytes
        elif isinstance(value, torch.Tensor):
            self._word("tensor", str(value.dtype), tuple(value.shape), value.requires_grad)
            if self._add_mapped(value.untyped_storage(), value.data_ptr(), value.stride()):
                return
            copy = value.detach().cpu().contiguous()
            address, size = copy.data_ptr(), copy.nbytes
        else:
            if self._add_mapped(value, value.data_ptr(), value.nbytes()):
                return
            storage = value.cpu()
            address, size = storage.data_ptr(), storage.nbytes()
        self._hash.update((ctypes.c_char * size).from_address(address) if size else b"")

    def _add_mapped(self, value: Any, address: int, layout: Any) -> bool:
        """Adds a mapped value by its file's name, as any file that a job reads. False if the value
        is not mapped."""
        if place := self._fingerprints.place_in_file(value, address):
            self._word(*place, layout)
        return place is not None

    def _add_object(self, value: Any) -> None:
        kind = plain_type(value)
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
            self._add_all(str(value.dtype), [untyped_storage(value)])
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
            # Either the job imports the object with its module, or the pickler will refuse it by
            # name.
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
                value = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
                self.add(self._as_written(value))

    def _add_function(self, function: types.FunctionType) -> None:
        name = function.__qualname__
        if self._fingerprints.root is None and function.__module__ in STORED_NAMES:
            function = inspect.unwrap(function)  # Fleet's methods had no decorators in format 3
        if not self._fingerprints.is_users_file(function.__code__.co_filename):
            self._word(STORED_NAMES.get(function.__module__, function.__module__), name)
            inner = [value for _, value in captured(function)]
            if hasattr(function, "__wrapped__"):
                registry = dict(getattr(function, "registry", {}))  # of singledispatch
                settings = [each for each in map(_settings_of, inner) if each is not None]
                inner = [function.__wrapped__, registry, *settings]
            self._add_all("library", inner)
            return
        uses = NameUses.of(function)
        self.add_part(f"the code of {name}", function.__code__)
        self.add_part(f"a default of {name}", (function.__defaults__, function.__kwdefaults__))
        for variable, value in (*captured(function), *used_globals(function)):
            if variable not in ("__file__", "__doc__"):
                self.add_part(f"{name}'s {variable}", value, uses.through(variable))
        if vars(function):
            self.add_part(f"an attribute of {name}", vars(function))
        self._add_surroundings(function, uses)

    def _add_surroundings(self, function: types.FunctionType, uses: NameUses) -> None:
        late = user_modules.late_imports(function, self._fingerprints.is_users_file)
        self._fingerprints.late_imports.update(late)
        for name, path in late.items():
            self._add_source(name, path)
        if uses.names & {"argv", "parse_args", "parse_known_args"}:
            self.add_part("the program's arguments", sys.argv[1:])
        home = sys.modules.get(function.__module__)
        if home is not None and home.__name__ != "__main__":
            self._add_if_outdated(home)
            if uses.names & {"globals", "eval"}:
                self._add_module(home, None)

    def _add_if_outdated(self, module: types.ModuleType) -> None:
        """Jobs run the file, and not the older code that this process holds."""
        if user_modules.is_outdated(module):
            self._add_file(module)

    def _add_file(self, module: types.ModuleType) -> None:
        self._add_source(module.__name__, vars(module).get("__file__") or "")

    def _add_class(self, kind: type) -> None:
        if not self._fingerprints.is_users_class(kind):
            name = STORED_CLASSES.get((kind.__module__, kind.__qualname__), kind.__qualname__)
            self._word(kind.__module__.partition(".")[0], name)
            return
        self._add_all(kind.__qualname__, kind.__bases__)
        for name, value in sorted(vars(kind).items()):
            if name not in _BOOKKEEPING and not isinstance(value, types.MemberDescriptorType):
                self._word(name)
                self.add_part(f"{kind.__qualname__}.{name}", value)

    def _add_module(self, module: types.ModuleType, uses: NameUses | None) -> None:
        """Adds a module's name, and for one of the user's modules, what the code can reach in
        it."""
        self._word("module", module.__name__)
        if not self._fingerprints.is_users_module(module) or not self._is_new(module, uses):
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
