"""Describes all the Python state that a forward pass can reach.

A trace freezes Python, so it stands only while this description stays the same. Members with equal
descriptions share a trace; one whose description changes under its own forward pass has none.
"""

import argparse
import array
import collections
import contextlib
import functools
import gc
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, MappingView, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey import _undo as undo
from covey._code import inherited_names, is_library, names_in, own_classes

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
)
_CLOCKS = frozenset({"time", "datetime"})
_LOOKUPS = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller"})
_RESEEDING = frozenset({"manual_seed", "set_rng_state", "fork_rng"})
# Objects of these libraries, iterators apart, hold nothing that a forward pass would compute with.
_INERT = frozenset(
    """_abc _io _thread abc builtins contextlib dataclasses datetime decimal enum
    fractions inspect io logging numpy operator pathlib re torch types typing uuid""".split()  # noqa: SIM905
)
_VIEWS = (types.MappingProxyType, memoryview, threading.local, MappingView)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_UNWATCHED = _BOOKKEEPING - {"_parameters", "_buffers", "_modules"}
_MAX_OBJECTS = 200_000


class Snapshot:
    def __init__(self, *roots: Any, undoable: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.hazard: str | None = None  # something that no trace can stand for
        self.is_restorable = True
        self.is_incomplete = self.rebinds = False
        self.optimizers: list[Any] = []  # and schedulers
        # Methods and helpers are followed only once some code that can run names them.
        self._named: set[str] | None = {"forward"}  # None once anything may be looked up
        self._unnamed: list[tuple[str, Any]] = []
        self._tokens: list[Any] = []
        self._seen: dict[int, int] = {}
        self.objects: list[Any] = []  # so that no id is used twice
        # What a vigil must watch to know that this still stands; unless values can change in place.
        self.containers: list[Any] = []
        self.named_entries: list[tuple[Any, str]] = []
        self.sized: list[Any] = []
        self.is_volatile = False
        # Each puts something back, and returns its name if it had changed.
        self._undos: list[Callable[[], str | None]] | None = [] if undoable else None
        self._roots = roots
        try:
            for root in roots:
                self._add(root)
            self._follow_names()
        except RecursionError:
            self.is_incomplete = self.is_volatile = True
            self._refuse("it reaches too much Python state to watch")
        if self.optimizers and self._named is not None and "step" in self._named:
            self.is_restorable = False
            self._refuse("it may step an optimizer or scheduler of its own")
        self.key = tuple(self._tokens)

    def _follow_names(self) -> None:
        while ready := [e for e in self._unnamed if self._named is None or e[0] in self._named]:
            self._unnamed = [e for e in self._unnamed if self._named and e[0] not in self._named]
            for name, value in ready:
                self._tokens.append(name)
                self._add(value)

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
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
        if len(self.objects) > _MAX_OBJECTS:
            raise RecursionError
        self._tokens.append(kind)
        method, arguments = _walker_for(kind)
        getattr(self, method)(value, *arguments)

    def _add_entries(self, entries: Any, names: Any = None) -> None:
        """A dict, or those of its entries that are named."""
        if self._undos is not None:
            self._on_restore(undo.entries, entries, dict(entries), names)
        if names is None:
            self.containers.append(entries)
        else:
            self.named_entries += [(entries, name) for name in names]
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
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            if hooks:
                self.containers.append(hooks)
                self._refuse("a parameter has a gradient hook")

    def _add_module(self, module: nn.Module) -> None:
        entries = vars(module)
        self.containers.append(module)
        for name in _HOOKS:
            if entries.get(name):
                self._refuse(f"a {type(module).__name__} has a hook")
                self._add(entries[name])
        if "_compiled_call_impl" in entries or isinstance(module, torch.jit.ScriptModule):
            self._refuse("it is compiled")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            self._refuse("it spans several GPUs")
        if isinstance(module, torch.jit.ScriptModule):  # its attributes live in C++
            self.is_volatile = True
            self._add_opaque(module)
            self._add(list(module.state_dict(keep_vars=True).values()))
            return
        kind: type = type(module)
        self._add_class(kind)
        self.named_entries += [(entries, name) for name in entries if name not in _UNWATCHED]
        # As _add_entries would, but this is where most of a call's set-up goes.
        tokens = self._tokens
        for mapping in (entries, module._parameters, module._buffers, module._modules):
            # Not all of its attributes, since most are PyTorch's own empty dicts.
            (self.containers if mapping and mapping is not entries else self.sized).append(mapping)
            if self._undos is not None:
                self._on_restore(undo.entries, mapping, dict(mapping), None)
            for name, value in mapping.items():
                if name not in _BOOKKEEPING:
                    tokens.append(name)
                    if type(value) in _ATOMS:
                        tokens.append(value)
                    elif mapping is entries and not inherited_names(kind):
                        self._unnamed.append((name, value))
                    else:
                        self._add(value)
        tokens.append(...)

    def _add_class(self, kind: type) -> None:
        for base in own_classes(kind):
            self._add(base)

    def _add_type(self, kind: type) -> None:
        self._tokens.append(kind)
        if is_library(kind.__module__):
            return
        self._add_class(kind)
        entries = vars(kind)
        self.containers += gc.get_referents(entries)  # the dict behind that view
        if self._undos is not None:
            self._on_restore(undo.class_attributes, kind, dict(entries))
        for name, value in entries.items():
            if name.startswith("__") and name.endswith("__"):
                if isinstance(value, types.FunctionType) and name != "__init__":
                    self._add(value)
            elif type(value) in _ATOMS or name in inherited_names(kind):
                self._tokens.append(name)
                self._add(value)
            else:
                self._unnamed.append((name, value))

    def _add_function(self, function: types.FunctionType) -> None:
        self._tokens.append(id(function.__code__))
        self.objects.append(function.__code__)
        self.containers += (function, *(function.__closure__ or ()))
        enclosed = []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable is not yet bound
                enclosed.append(cell.cell_contents)
                self._on_restore(undo.cell, name, cell, enclosed[-1])
                self._add(enclosed[-1])
        if not is_library(function.__globals__.get("__name__")):
            self._add(function.__defaults__)
            self._add(function.__kwdefaults__)
            self._add_entries(vars(function))
            self._add_code(function.__code__, function.__globals__, enclosed)

    def _add_code(self, code: types.CodeType, scope: dict[str, Any], enclosed: list[Any]) -> None:
        names = names_in(code)
        self.rebinds |= names.rebinds
        if self._named is not None and _LOOKUPS.isdisjoint(names.attributes):
            self._named.update(names.attributes)
        else:
            self._named = None
        self._add_entries(scope, names.globals)
        builtins = set(names.globals).difference(scope)
        if builtins & {"id", "hash"}:
            self._tokens.append(id(self._roots[0]))
        reached = [*enclosed, *map(scope.get, names.globals), *map(sys.modules.get, names.imports)]
        for value in reached:
            self._add_named_attributes(value, names.attributes, set())
        for applies, hazard in (
            (builtins & {"globals", "eval", "exec"}, "looks up names as it runs"),
            (_RESEEDING.intersection(names.attributes), "seeds PyTorch's generator"),
            (any(map(_is_clock, reached)), "reads the clock"),
        ):
            if applies:
                self._refuse(f"{code.co_name} at {code.co_filename}:{code.co_firstlineno} {hazard}")

    def _add_named_attributes(self, module: Any, names: tuple[str, ...], done: set[int]) -> None:
        if not isinstance(module, types.ModuleType) or id(module) in done:
            return
        done.add(id(module))
        if module.__name__ == "os" and {"environ", "getenv"} & set(names):
            self._tokens.append(tuple(module.environ.items()))
            self.is_volatile = True
        elif not is_library(module.__name__):
            self._add_entries(vars(module), names)
            for name in names:
                self._add_named_attributes(vars(module).get(name), names, done)

    def _add_python_module(self, module: types.ModuleType) -> None:
        """Without the code that reads it, as when it is an attribute: its plain settings."""
        self._tokens.append(module.__name__)
        if not is_library(module.__name__):
            entries = vars(module)
            self.containers.append(entries)
            self._add_entries(entries, [name for name in entries if type(entries[name]) in _ATOMS])

    def _add_builtin(self, function: Any) -> None:
        self._tokens.append(function.__qualname__)
        if _is_clock(function):
            self._refuse(f"it reads the clock, through {function.__qualname__}")
        self._add(function.__self__)

    def _add_parts(self, value: Any, *names: str) -> None:
        for name in names:
            self._add(getattr(value, name, None))

    def _add_referent(self, reference: Callable[[], Any]) -> None:
        self._add(reference())

    def _add_mapping(self, mapping: Any) -> None:
        self._add_entries(mapping)
        if type(mapping) is not dict:
            self._add_instance(mapping)

    def _add_collection(self, values: Any) -> None:
        if not isinstance(values, tuple | frozenset):
            self.containers.append(values)
            if self._undos is not None:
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
        self.containers.append(value)
        self._add_class(type(value))
        if isinstance(getattr(value, "__dict__", None), dict):
            self._add_entries(vars(value))
        for base in own_classes(value.__class__):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    held = getattr(value, name, None)
                    self._on_restore(undo.slot, value, name, held)
                    self._add(held)

    def _add_array(self, values: Any) -> None:
        data = np.asarray(values)
        self.is_volatile |= not isinstance(values, np.generic)
        self._tokens.append((data.shape, data.dtype, zlib.crc32(data.tobytes())))
        if self._undos is not None and data.flags.writeable:
            self._on_restore(undo.array, data, data.copy())

    def _add_generator(self, generator: Any) -> None:
        get, put = undo.state_accessors(generator)
        state, self.is_volatile = get(), True
        self._tokens.append(undo.state_token(state))
        self._on_restore(undo.generator, get, put, state)

    def _add_optimizer(self, optimizer: Any) -> None:
        """Its settings only: its parameters and their state change with every step."""
        self.optimizers.append(optimizer)
        self.is_volatile = True
        for entries in getattr(optimizer, "param_groups", None) or [vars(optimizer)]:
            for name, value in entries.items():
                if name != "params" and not callable(value):
                    self._add(value)

    def _add_hidden(self, value: Any) -> None:
        self._add_opaque(value)
        self.is_restorable = False
        kind = "an iterator" if isinstance(value, Iterator) else "an object"
        self._refuse(f"it reaches {kind} ({type(value).__name__}) whose state is hidden")

    def _add_opaque(self, value: Any) -> None:
        self._tokens.append(id(value))


def _is_clock(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__ in _CLOCKS
    return isinstance(value, type | types.BuiltinFunctionType) and value.__module__ in _CLOCKS


# The method that describes each kind of object, with its further arguments. The first match wins.
_WALKERS: tuple[tuple[Any, ...], ...] = (
    (Tensor, "_add_tensor"),
    (nn.Module, "_add_module"),
    (type, "_add_type"),
    (types.FunctionType, "_add_function"),
    (types.BuiltinFunctionType, "_add_builtin"),
    (types.ModuleType, "_add_python_module"),
    (types.MethodType, "_add_parts", "__func__", "__self__"),
    ((staticmethod, classmethod), "_add_parts", "__func__"),
    (weakref.ref, "_add_referent"),
    (property, "_add_parts", "fget"),
    (functools.partial, "_add_parts", "func", "args", "keywords"),
    ((functools.cached_property, functools.partialmethod), "_add_parts", "func"),
    (type(functools.cache(len)), "_add_parts", "__wrapped__"),
    ((random.SystemRandom, *_VIEWS), "_add_hidden"),
    (
        (random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
        "_add_generator",
    ),
    ((torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler), "_add_optimizer"),
    ((np.ndarray, np.generic, array.array, bytearray), "_add_array"),
    (dict, "_add_mapping"),
    ((tuple, list, set, frozenset, collections.deque), "_add_collection"),
    ((types.SimpleNamespace, argparse.Namespace), "_add_instance"),
    ((collections.UserDict, collections.UserList, collections.ChainMap), "_add_instance"),
)


@functools.lru_cache(maxsize=1024)
def _walker_for(kind: type) -> tuple[str, Sequence[str]]:
    for kinds, method, *arguments in _WALKERS:
        if issubclass(kind, kinds):
            return method, arguments
    if not is_library(kind.__module__):
        return "_add_instance", ()
    is_iterator = issubclass(kind, Iterator) and not hasattr(kind, "write")
    is_descriptor = hasattr(kind, "__get__")  # such as a named tuple's fields
    is_inert = is_descriptor or (kind.__module__.partition(".")[0] in _INERT and not is_iterator)
    return "_add_opaque" if is_inert else "_add_hidden", ()
