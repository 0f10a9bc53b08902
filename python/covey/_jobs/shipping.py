"""Pickles a function and its items for jobs.

An item's pickle refers to what the function's already holds, so that they share in the job whatever
they shared in the caller.
"""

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

from covey._jobs import identity, segments
from covey._jobs.cargo import SHARED_FROM, SLIVER, Arena, Cargo, Unloaded
from covey._jobs.culprit import explain
from covey._jobs.segments import Place
from covey._sharing import span_in_memory

_INLINE_LIMIT = 4 << 10

Parcel = bytes | Place


@dataclass
class Call:
    """Stands in place of an item, for a function that takes any arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Governed:
    """Stands in place of a function, so that the items share objects with its policy too."""

    function: Any
    policy: Any


@dataclass
class Shipment:
    parcel: Parcel
    cargo: Cargo
    # By id: the object's number in the pickle, and the object, so that the id stays its own.
    memo: dict[int, tuple[int, Any]]


class _StillImporting(RuntimeError):
    pass


def ship(
    value: Any, name: str, arena: Arena, held: list[Any], after: Shipment | None = None
) -> Shipment:
    """Adds to `held` what must live until the job has ended. An item goes `after` its function."""
    pickler = _Pickler(Cargo(arena, held, after.cargo if after else None), after)
    try:
        body = pickler.dumps(value)
    except (MemoryError, _StillImporting):
        raise
    except Exception as error:
        cause = explain(
            value, name, lambda part: _Pickler(Cargo(arena, [], None), None).dumps(part)
        )
        raise TypeError(f"cannot send {name} to a job: {cause}") from error
    held += pickler.classes
    data = pickle.dumps(pickler.cargo.lay_out()) + body
    if after and len(data) <= _INLINE_LIMIT:
        return Shipment(data, pickler.cargo, {})
    held.append(block := arena.block_of_bytes(data))
    return Shipment(block.place, pickler.cargo, {} if after else pickler.memo.copy())


def is_sliver(value: Any) -> bool:
    if type(value) is not torch.Tensor or vars(value) or not segments.is_dense_tensor(value):
        return False
    whole = value.untyped_storage().nbytes()
    return whole >= SHARED_FROM and value.nbytes < whole * SLIVER


class _MainGlobals:
    """The script's functions share their globals in the job too, as its __main__."""

    def __reduce__(self) -> tuple[Any, ...]:
        return identity.main_globals, ()


def _refuse_half_imported(value: Any) -> None:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    module = sys.modules.get(name)
    if getattr(getattr(module, "__spec__", None), "_initializing", False):
        raise _StillImporting(
            f"the module {name} starts jobs while it is being imported, and each job would import "
            "it and do so again; start them from a function, or under `if __name__ == '__main__'`"
        )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, cargo: Cargo, after: Shipment | None) -> None:
        self._file = io.BytesIO()
        self.cargo = cargo
        self._earlier = after.memo if after else {}
        self._named: dict[str, Any] = {}
        self.classes: list[tuple[type, str, str]] = []
        super().__init__(self._file)
        self.globals_ref[id(identity.main_globals())] = _MainGlobals()

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump((dict(self._named), list(self.classes)))
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if value is self.cargo:
            return -1
        known = self._earlier.get(id(value))
        return known[0] if known else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.TypedStorage):
            return _typed, (value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._reduce_storage(value)
        if is_sliver(value) and value.is_cpu and not value.requires_grad:
            return self._reduce_sliver(value)
        if segments.is_plain_array(value):
            return self._reduce_array(value)
        if isinstance(value, types.CodeType):
            return identity.reduce_code(value)
        reduced = identity.reduce_common(value) or super().reducer_override(value)
        if isinstance(value, (type, types.FunctionType, types.ModuleType)):
            self._note_definition(value, is_by_value=reduced is not NotImplemented)
        return reduced

    def _note_definition(self, value: Any, is_by_value: bool) -> None:
        if not is_by_value:
            _refuse_half_imported(value)
        elif identity.is_named_in_main(value) and "." not in value.__qualname__:
            self._named[value.__qualname__] = value
        if is_by_value and isinstance(value, type) and identity.is_python_class(value):
            self.classes.append((value, identity.token_for(value), value.__qualname__))

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        on_cpu, size = storage.cpu(), storage.nbytes()
        extent = on_cpu.data_ptr(), on_cpu.data_ptr() + size
        piece = self.cargo.add(on_cpu, storage, extent, extent) if size else 0
        return _storage, (self.cargo, piece, size, storage.device.type == "cuda")

    def _reduce_sliver(self, tensor: torch.Tensor) -> Any:
        storage, (low, high) = tensor.untyped_storage(), span_in_memory(tensor)
        whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        piece = self.cargo.add(tensor, storage, (low, high), whole)
        return _tensor, (self.cargo, piece, high - low, tensor.dtype, tensor.shape, tensor.stride())

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        root: Any = segments.root_of(array)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        if segments.is_mapped_file(array):
            mode = "r" if root.mode == "r" else "r+"
            source = os.fspath(root.filename), mode, root.offset, root.nbytes
            return _mapped_array, (source, array.ctypes.data - root.ctypes.data, layout)
        part = segments.array_extent(array)
        piece = self.cargo.add(array, root, part, segments.array_extent(root))
        return _array, (self.cargo, piece, array.ctypes.data - part[0], layout)


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    """As PyTorch's own functions for unpickling expect a storage."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _storage(cargo: Unloaded, piece: int, size: int, was_on_gpu: bool) -> Any:
    storage: Any = cargo.storage(piece, size) if size else torch.UntypedStorage(0, device="cpu")
    if was_on_gpu and int(os.environ["COVEY_JOB_GPUS"]):
        storage = storage.cuda()
    return _typed(storage, torch.uint8)


def _tensor(cargo: Unloaded, piece: int, size: int, dtype: torch.dtype, *layout: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(cargo.storage(piece, size), 0, *layout)


def _view(kind: Any, buffer: Any, offset: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, strides, is_writeable = layout
    array: Any = np.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    array.flags.writeable = is_writeable
    return array


def _array(cargo: Unloaded, piece: int, first: int, layout: tuple[Any, ...]) -> Any:
    buffer, offset = cargo.buffer(piece)
    return _view(np.ndarray, buffer, offset + first, layout)


def _mapped_array(source: tuple[Any, ...], offset: int, layout: tuple[Any, ...]) -> Any:
    path, mode, start, size = source
    whole: Any = np.memmap(path, np.uint8, mode, start, (size,))
    array = _view(np.memmap, whole, offset, layout)
    vars(array).update(vars(whole))
    return array


class Receipt(pickle.Unpickler):
    """Opens a parcel, to give its `value`. An item is opened `after` its function."""

    def __init__(self, parcel: Parcel, after: "Receipt | None" = None) -> None:
        if isinstance(parcel, Place):
            span = segments.span_of([parcel])
            parcel = segments.attach(span)[parcel.offset - span.offset :]
        file = io.BytesIO(parcel)
        self._cargo: Unloaded = Unloaded(pickle.load(file), after._cargo if after else None)
        self._earlier = after.memo.copy() if after else {}
        super().__init__(file)
        self.value = self.load()
        named, classes = self.load()
        identity.main_globals().update(named)
        for kind, token, name in classes:
            identity.received_classes[kind] = token
            if "<locals>" not in name:
                kind.__qualname__ = name  # which cloudpickle shortens

    def persistent_load(self, pid: int) -> Any:
        return self._cargo if pid < 0 else self._earlier[pid]
