"""Describes all the Python state that a forward pass can reach.

A trace freezes Python, so it stands only while this description stays the same. Members with equal
descriptions share a trace; one whose description changes under its own forward pass has none.
"""

import argparse
import array
import collections
import contextlib
import dis
import functools
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey import _undo as undo

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy"})
_CLOCKS = frozenset({"time", "datetime"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_MAX_OBJECTS = 200_000


def _is_library(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The globals, the attributes and the imports that a function and its inner ones name."""
    instructions = list(dis.get_instructions(code))
    found = [
        {i.argval for i in instructions if i.opname.endswith("_GLOBAL")},
        set(code.co_names),
        {i.argval for i in instructions if i.opname == "IMPORT_NAME"},
    ]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for names, inner in zip(found, _names_in(constant), strict=True):
                names.update(inner)
    named_globals, attributes, imports = (tuple(sorted(names)) for names in found)
    return named_globals, attributes, imports


class Snapshot:
    def __init__(self, *roots: Any, undoable: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.hazard: str | None = None  # something that no trace can stand for
        self.reaches_optimizer = False
        self._tokens: list[Any] = []
        self._seen: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        # Each puts something back, and returns its name if it had changed.
        self._undos: list[Callable[[], str | None]] | None = [] if undoable else None
        self._roots = roots
        try:
            for root in roots:
                self._add(root)
        except RecursionError:
            self._refuse("it reaches too much Python state to watch")
        self.key = tuple(self._tokens)

    def restore(self) -> str | None:
        """Undoes changes since an undoable snapshot was taken, and names one if there were any."""
        now = Snapshot(*self._roots)
        if now.key == self.key and list(map(id, now.tensors)) == list(map(id, self.tensors)):
            return None
        changed = [name for put_back in self._undos or () if (name := put_back())]
        return changed[0] if changed else "Python state"

    def _on_restore(self, put_back: Callable[..., str | None], *arguments: Any) -> None:
        if self._undos is not None:
            self._undos.append(functools.partial(put_back, *arguments))

    def _refuse(self, hazard: str) -> None:
        self.hazard = self.hazard or hazard

    def _add(self, value: Any) -> None:
        kind: type = type(value)
        if kind in _ATOMS:
            self._tokens.append(value)
            return
        # An empty tuple is one object wherever it stands, so tuples have no identity here.
        if kind is not tuple:
            number = self._seen.get(id(value))
            if number is not None:
                self._tokens.append((number,))
                return
            self._seen[id(value)] = len(self._alive)
            self._alive.append(value)
        if len(self._alive) > _MAX_OBJECTS:
            raise RecursionError
        self._tokens.append(kind)
        _walker_for(kind)(self, value)

    def _add_entries(self, entries: Any, names: Any = None) -> None:
        """A dict, or those of its entries that are named."""
        if self._undos is not None:
            self._on_restore(undo.entries, entries, dict(entries), names)
        tokens = self._tokens
        for name in list(entries) if names is None else names:
            if name in entries:
                value = entries[name]
                if type(name) is str and type(value) in _ATOMS:
                    tokens += (name, value)
                else:
                    self._add(name)
                    self._add(value)
        tokens.append(...)

    def _add_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if nn.parameter.is_lazy(tensor):
            self._refuse("a tensor of it is not initialised")
            return
        self._tokens += (tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            self._refuse("a parameter has a gradient hook")

    def _add_module(self, module: nn.Module) -> None:
        entries = vars(module)
        for name in _HOOKS:
            if entries.get(name):
                self._refuse(f"a {type(module).__name__} has a hook")
                self._add(entries[name])
        if "_compiled_call_impl" in entries or isinstance(module, torch.jit.ScriptModule):
            self._refuse("it is compiled")
        if isinstance(module, torch.jit.ScriptModule):  # its attributes live in C++
            self._add_opaque(module)
            self._add(list(module.state_dict(keep_vars=True).values()))
            return
        self._add_class(type(module))
        # As _add_entries would, but this is where most of a call's set-up goes.
        tokens = self._tokens
        for mapping in (entries, module._parameters, module._buffers, module._modules):
            if self._undos is not None:
                self._on_restore(undo.entries, mapping, dict(mapping), None)
            for name, value in mapping.items():
                if name not in _BOOKKEEPING:
                    tokens.append(name)
                    if type(value) in _ATOMS:
                        tokens.append(value)
                    else:
                        self._add(value)
        tokens.append(...)

    def _add_class(self, kind: type) -> None:
        for base in _own_classes(kind):
            self._add(base)

    def _add_type(self, kind: type) -> None:
        self._tokens.append(kind)
        if getattr(kind, "__module__", None) in _CLOCKS:
            self._refuse("it reads the clock")
        if _is_library(kind.__module__):
            return
        self._add_class(kind)
        entries = vars(kind)
        if self._undos is not None:
            self._on_restore(undo.class_attributes, kind, dict(entries))
        for name, value in entries.items():
            is_dunder = name.startswith("__") and name.endswith("__")
            if not is_dunder or (isinstance(value, types.FunctionType) and name != "__init__"):
                self._tokens.append(name)
                self._add(value)

    def _add_function(self, function: types.FunctionType) -> None:
        self._tokens.append(id(function.__code__))
        self._alive.append(function.__code__)
        named_globals, attributes, imports = _names_in(function.__code__)
        reached = []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable is not yet bound
                reached.append(cell.cell_contents)
                self._on_restore(undo.cell, name, cell, reached[-1])
                self._add(reached[-1])
        if _is_library(function.__globals__.get("__name__")):
            return
        self._add(function.__defaults__)
        self._add(function.__kwdefaults__)
        self._add_entries(vars(function))
        self._add_entries(function.__globals__, named_globals)
        if {"id", "hash"} & set(named_globals):
            self._tokens.append(id(self._roots[0]))
        if {"globals", "eval", "exec"} & set(named_globals) - function.__globals__.keys():
            self._refuse(f"{function.__qualname__} looks up names as it runs")
        reached += [function.__globals__.get(name) for name in named_globals]
        for value in reached + [sys.modules.get(name) for name in imports]:
            self._add_named_attributes(value, attributes, set())

    def _add_named_attributes(self, module: Any, names: tuple[str, ...], done: set[int]) -> None:
        if not isinstance(module, types.ModuleType) or id(module) in done:
            return
        done.add(id(module))
        if module.__name__ in _CLOCKS:
            self._refuse("it reads the clock")
        elif module.__name__ == "os" and {"environ", "getenv"} & set(names):
            self._tokens.append(tuple(module.environ.items()))
        elif not _is_library(module.__name__):
            self._add_entries(vars(module), names)
            for name in names:
                self._add_named_attributes(vars(module).get(name), names, done)

    def _add_python_module(self, module: types.ModuleType) -> None:
        """Without the code that reads it, as when it is an attribute: its plain settings."""
        self._tokens.append(module.__name__)
        if not _is_library(module.__name__):
            entries = vars(module)
            self._add_entries(entries, [name for name in entries if type(entries[name]) in _ATOMS])

    def _add_builtin(self, function: Any) -> None:
        self._tokens.append(function.__qualname__)
        if getattr(function, "__module__", None) in _CLOCKS:
            self._refuse("it reads the clock")
        self._add(function.__self__)

    def _add_parts(self, value: Any, names: tuple[str, ...]) -> None:
        for name in names:
            self._add(getattr(value, name, None))

    def _add_mapping(self, mapping: Any) -> None:
        self._add_entries(mapping)
        if type(mapping) is not dict:
            self._add_instance(mapping)

    def _add_collection(self, values: Any) -> None:
        if self._undos is not None and not isinstance(values, tuple | frozenset):
            self._on_restore(undo.collection, values, list(values))
        if set(map(type, values)) <= _ATOMS:
            self._tokens.append((len(values), *values))
        else:
            self._tokens.append(len(values))
            for value in list(values):
                self._add(value)
        if type(values) not in (tuple, list):
            self._add_instance(values)

    def _add_instance(self, value: Any) -> None:
        self._add_class(type(value))
        if isinstance(getattr(value, "__dict__", None), dict):
            self._add_entries(vars(value))
        for base in _own_classes(value.__class__):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    held = getattr(value, name, None)
                    self._on_restore(undo.slot, value, name, held)
                    self._add(held)

    def _add_array(self, values: Any) -> None:
        data = np.asarray(values)
        self._tokens.append((data.shape, data.dtype, zlib.crc32(data.tobytes())))
        if self._undos is not None and data.flags.writeable:
            self._on_restore(undo.array, data, data.copy())

    def _add_generator(self, generator: Any) -> None:
        get, put = undo.state_accessors(generator)
        state = get()
        self._tokens.append(undo.state_token(state))
        self._on_restore(undo.generator, get, put, state)

    def _add_optimizer(self, optimizer: Any) -> None:
        """Its settings only: its parameters and their state change with every step."""
        self.reaches_optimizer = True
        for entries in getattr(optimizer, "param_groups", None) or [vars(optimizer)]:
            for name, value in entries.items():
                if name != "params" and not callable(value):
                    self._add(value)

    def _add_iterator(self, iterator: Any) -> None:
        self._refuse(f"it reaches an iterator ({type(iterator).__name__}), whose state is hidden")

    def _add_opaque(self, value: Any) -> None:
        self._tokens.append(id(value))


@functools.lru_cache(maxsize=1024)
def _own_classes(kind: Any) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not _is_library(base.__module__))


def _parts(*names: str) -> Callable[[Snapshot, Any], None]:
    return lambda snapshot, value: snapshot._add_parts(value, names)


_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_WALKERS: tuple[tuple[Any, Callable[[Snapshot, Any], None]], ...] = (
    (Tensor, Snapshot._add_tensor),
    (nn.Module, Snapshot._add_module),
    (type, Snapshot._add_type),
    (types.FunctionType, Snapshot._add_function),
    (types.BuiltinFunctionType, Snapshot._add_builtin),
    (types.ModuleType, Snapshot._add_python_module),
    (types.MethodType, _parts("__func__", "__self__")),
    ((staticmethod, classmethod), _parts("__func__")),
    (property, _parts("fget")),
    (functools.partial, _parts("func", "args", "keywords")),
    (random.SystemRandom, Snapshot._add_iterator),
    (_GENERATORS, Snapshot._add_generator),
    ((torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler), Snapshot._add_optimizer),
    ((np.ndarray, np.generic, array.array, bytearray), Snapshot._add_array),
    (dict, Snapshot._add_mapping),
    ((tuple, list, set, frozenset, collections.deque), Snapshot._add_collection),
    ((types.SimpleNamespace, argparse.Namespace, collections.UserDict), Snapshot._add_instance),
)


@functools.lru_cache(maxsize=1024)
def _walker_for(kind: type) -> Callable[[Snapshot, Any], None]:
    for kinds, walker in _WALKERS:
        if issubclass(kind, kinds):
            return walker
    if not _is_library(kind.__module__):
        return Snapshot._add_instance
    is_file = hasattr(kind, "write")
    return (
        Snapshot._add_iterator
        if issubclass(kind, Iterator) and not is_file
        else Snapshot._add_opaque
    )
