"""Pickles a function and its items for jobs.

An item's pickle refers to what the function's already holds, so that they share in the job whatever
they shared in the caller.
"""

import functools
import io
import os
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from covey._base.tensors import span_in_memory, span_of_array
from covey._base.torch_internals import typed_storage, untyped_storage
from covey._jobs import identity
from covey._jobs.modules import import_hook
from covey._jobs.modules.patches import Patch, apply_all
from covey._jobs.modules.settings import Selection, Settings
from covey._jobs.pickling import mapped, shared_memory, texts
from covey._jobs.pickling.errors import explain, failure
from covey._jobs.pickling.shared_memory import BlockAddress
from covey._jobs.pickling.tensor_buffers import (
    SHARED_FROM,
    SMALL_VIEW,
    Arena,
    BufferReader,
    BufferWriter,
)

_INLINE_LIMIT = 4 << 10

PickleData = bytes | BlockAddress


@dataclass
class Arguments:
    """Stands in place of an item, for a function that takes any arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class WithPolicy:
    """Stands in place of a function, so that the items share objects with its policy too."""

    function: Any
    policy: Any


@dataclass
class Pickled:
    data: PickleData
    buffers: BufferWriter
    # By id: the object's number in the pickle, and the object, so that the id stays its own.
    memo: dict[int, tuple[int, Any]]
    selection: Selection | None
    # The settings of the user's modules that it holds, by names such as "config.OPTIONS['lr']".
    settings: dict[str, Patch]
    # The real paths of the files behind the value's mapped arrays and tensors.
    mapped_files: list[str]


class _StillImporting(RuntimeError):
    pass


def pickle_for_job(
    value: Any,
    name: str,
    arena: Arena,
    held: list[Any],
    after: Pickled | None = None,
    *,
    with_settings: bool = True,
) -> Pickled:
    """Adds to `held` the memory and classes that must live until the job has ended. An item is
    pickled `after` its function."""
    buffers = BufferWriter(arena, held, after.buffers if after else None)
    pickler = _JobPickler(buffers, after)
    _dump(pickler, arena, value, name, f"cannot send {name} to a job")
    selection = after.selection.branch() if after and after.selection else None
    if with_settings and not after:
        trial = functools.partial(_try, arena)
        selection = Selection(Settings(lambda value: failure(trial, value) is None))
    settings: dict[str, Patch] = {}
    # A setting may be a function that uses further settings.
    while selection and (patches := selection.extend(pickler.take_definitions(), pickler.copied)):
        settings |= {label: patch for label, patch in patches.items() if patch.path}
        for label, patch in patches.items():
            reason = f"cannot send {label}, which the caller has set, to a job"
            _dump(pickler, arena, patch, label, reason)
    body = pickler.finish()
    on_import = None
    if selection and not after:
        on_import, others = selection.on_import()
        settings |= others
    held += pickler.classes
    data = pickle.dumps((buffers.lay_out(), on_import)) + body
    carried = selection, settings, sorted(buffers.mapped_files)
    if after and len(data) <= _INLINE_LIMIT:
        return Pickled(data, buffers, {}, *carried)
    held.append(block := arena.block_of_bytes(data))
    return Pickled(block.place, buffers, {} if after else pickler.memo.copy(), *carried)


def _dump(pickler: "_JobPickler", arena: Arena, value: Any, name: str, refusal: str) -> None:
    try:
        pickler.dump(value)
    except (MemoryError, _StillImporting):
        raise
    except Exception as error:
        refused = value.value if isinstance(value, Patch) else value
        cause = explain(refused, name, functools.partial(_try, arena))
        raise TypeError(f"{refusal}: {cause}") from error


def _try(arena: Arena, value: Any) -> None:
    _JobPickler(BufferWriter(arena, [], None), None).dump(value)


def is_small_view(value: Any) -> bool:
    if type(value) is not torch.Tensor or vars(value) or not shared_memory.is_dense_tensor(value):
        return False
    whole = value.untyped_storage().nbytes()
    return whole >= SHARED_FROM and value.nbytes < whole * SMALL_VIEW


class _MainGlobals:
    """The script's functions share their globals in the job too, as its __main__."""

    def __reduce__(self) -> tuple[Any, ...]:
        return identity.main_globals, ()


def _refuse_half_imported(value: Any) -> None:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    if import_hook.is_importing(sys.modules.get(name)):
        raise _StillImporting(
            f"the module {name} starts jobs while it is being imported, and each job would import "
            "it and do so again; start them from a function, or under `if __name__ == '__main__'`"
        )


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffers: BufferWriter, after: Pickled | None) -> None:
        self._file = io.BytesIO()
        self._buffers = buffers
        self._earlier = after.memo if after else {}
        self._named: dict[str, Any] = {}
        self.classes: list[tuple[type, str, str]] = []
        self.copied: set[int] = set()  # the ids of the definitions that are pickled by value
        self._definitions: list[Any] = []
        super().__init__(self._file)
        self.globals_ref[id(identity.main_globals())] = _MainGlobals()

    def take_definitions(self) -> list[Any]:
        """The functions, classes and modules that were pickled since the last call."""
        definitions, self._definitions = self._definitions, []
        return definitions

    def finish(self) -> bytes:
        self.dump((dict(self._named), list(self.classes)))
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if value is self._buffers:
            return -1
        known = self._earlier.get(id(value))
        return known[0] if known else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            return typed_storage, (untyped_storage(value), value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._reduce_storage(value)
        is_part = is_small_view(value) and value.is_cpu and not value.requires_grad
        if is_part and not self._buffers.file_of(value.untyped_storage()):
            return self._reduce_small_view(value)
        if shared_memory.is_plain_array(value):
            return self._reduce_array(value)
        if isinstance(value, texts.SharedTexts):
            return texts.unpacking, (texts.plain_type(value), value.packed)
        if isinstance(value, types.CodeType):
            return identity.reduce_code(value)
        reduced = identity.reduce_common(value) or super().reducer_override(value)
        if isinstance(value, identity.DEFINITIONS):
            self._note_definition(value, is_by_value=reduced is not NotImplemented)
        return reduced

    def _note_definition(self, value: Any, is_by_value: bool) -> None:
        self._definitions.append(value)
        self.copied.update([id(value)] if is_by_value else [])
        if not is_by_value:
            _refuse_half_imported(value)
        elif identity.is_named_in_main(value) and "." not in value.__qualname__:
            self._named[value.__qualname__] = value
        if is_by_value and isinstance(value, type) and identity.is_python_class(value):
            self.classes.append((value, identity.token_for(value), value.__qualname__))

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if source := self._buffers.file_of(storage):
            first = storage.data_ptr() - source.mapping.start
            return _mapped_storage, (source, first, storage.nbytes())
        on_cpu, size = storage.cpu(), storage.nbytes()
        extent = on_cpu.data_ptr(), on_cpu.data_ptr() + size
        piece = self._buffers.add(on_cpu, storage, extent, extent) if size else 0
        return _storage, (self._buffers, piece, size, storage.device.type == "cuda")

    def _reduce_small_view(self, tensor: torch.Tensor) -> Any:
        storage, (low, high) = tensor.untyped_storage(), span_in_memory(tensor)
        whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        piece = self._buffers.add(tensor, storage, (low, high), whole)
        layout = tensor.shape, tensor.stride()
        return _tensor, (self._buffers, piece, high - low, tensor.dtype, *layout)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        root: Any = shared_memory.root_of(array)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        if source := self._buffers.file_of(array):
            names = ("filename", "offset", "mode") if isinstance(array, np.memmap) else ()
            details = {name: getattr(array, name) for name in names}
            first = array.ctypes.data - source.mapping.start
            return _mapped_array, (source, first, layout, details)
        part = span_of_array(array)
        piece = self._buffers.add(array, root, part, span_of_array(root))
        return _array, (self._buffers, piece, array.ctypes.data - part[0], layout)


def _storage(buffers: BufferReader, piece: int, size: int, was_on_gpu: bool) -> Any:
    storage: Any = buffers.storage(piece, size) if size else torch.UntypedStorage(0, device="cpu")
    if was_on_gpu and int(os.environ["COVEY_JOB_GPUS"]):
        storage = storage.cuda()
    return typed_storage(storage, torch.uint8)


def _tensor(buffers: BufferReader, piece: int, size: int, dtype: torch.dtype, *layout: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(buffers.storage(piece, size), 0, *layout)


def _view(kind: Any, buffer: Any, offset: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, strides, is_writeable = layout
    array: Any = np.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    array.flags.writeable = is_writeable
    return array


def _array(buffers: BufferReader, piece: int, first: int, layout: tuple[Any, ...]) -> Any:
    buffer, offset = buffers.buffer(piece)
    return _view(np.ndarray, buffer, offset + first, layout)


def _mapped_storage(source: mapped.MappedFile, first: int, size: int) -> Any:
    return typed_storage(
        shared_memory.storage_in(mapped.map_again(source), first, size), torch.uint8
    )


def _mapped_array(
    source: mapped.MappedFile, first: int, layout: tuple[Any, ...], details: dict[str, Any]
) -> Any:
    buffer = mapped.map_again(source)
    array = _view(np.memmap if details else np.ndarray, buffer, first, layout)
    if details:
        vars(array).update(details, _mmap=buffer)
    return array


class Unpickled(pickle.Unpickler):
    """Loads a pickle into `value`, and applies its settings. An item is loaded `after` its
    function."""

    def __init__(self, data: PickleData, after: "Unpickled | None" = None) -> None:
        if isinstance(data, BlockAddress):
            span = shared_memory.span_of([data])
            data = shared_memory.attach(span)[data.offset - span.offset :]
        file = io.BytesIO(data)
        layout, on_import = pickle.load(file)
        if on_import:
            on_import.install()
        self._reader: BufferReader = BufferReader(layout, after._reader if after else None)
        self._earlier = after.memo.copy() if after else {}
        super().__init__(file)
        self.value = self.load()
        patches = []
        while isinstance(last := self.load(), Patch):
            patches.append(last)
        named, classes = last
        identity.main_globals().update(named)
        for kind, token, name in classes:
            identity.received_classes[kind] = token
            if "<locals>" not in name:
                kind.__qualname__ = name  # cloudpickle has shortened it
        apply_all(patches)

    def persistent_load(self, pid: int) -> Any:
        return self._reader if pid < 0 else self._earlier[pid]
