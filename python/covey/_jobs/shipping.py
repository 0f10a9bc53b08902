"""Pickles functions and items for jobs. Large arrays and tensors go by shared memory."""

import ctypes
import io
import linecache
import marshal
import os
import pickle
import sys
import types
import weakref
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from covey._jobs import segments
from covey._jobs.culprit import explain
from covey._jobs.segments import Block, Place

_SHARED_FROM = 64 << 10
_INLINE_LIMIT = 4 << 10
# A view of less than this share of a large storage travels without the rest.
_SLIVER = 1 / 16

Parcel = bytes | Place


@dataclass
class Call:
    """Stands in place of an item, for a function that takes any arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Shipper:
    """Copies the same data only once. Unless it `is_frozen`, data may change between parcels."""

    def __init__(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._segment = segments.Segment()
        self._blocks: weakref.WeakValueDictionary[Any, Block] = weakref.WeakValueDictionary()
        self._sources: weakref.WeakKeyDictionary[Block, Any] = weakref.WeakKeyDictionary()

    def ship(self, value: Any, name: str, held: list[Any], is_common: bool = False) -> Parcel:
        """Adds to `held` what must live until the job has ended."""
        try:
            data = _Pickler(self, held).dumps(value)
        except MemoryError:
            raise
        except Exception as error:
            cause = explain(value, name, lambda part: _Pickler(self, held).dumps(part))
            raise TypeError(f"cannot send {name} to a job: {cause}") from error
        if len(data) <= _INLINE_LIMIT and not is_common:
            return data
        block = self._blocks.get(key := hash(data))
        if block is None or not block.holds(data, len(data)):
            block = self._blocks[key] = Block(self._segment, data, len(data))
        held.append(block)
        return block.place

    def block_for(self, source: Any, address: int, size: int) -> Block:
        block = self._blocks.get(key := (address, size))
        if block is None or not (
            (self._is_frozen and self._sources[block]() is source) or block.holds(address, size)
        ):
            block = self._blocks[key] = Block(self._segment, address, size)
        self._sources[block] = weakref.ref(source)
        return block


class _MainGlobals:
    """The script's functions share their globals in the job too, as its __main__."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_named_in_main(value: Any) -> bool:
    return (
        isinstance(value, (type, types.FunctionType))
        and value.__module__ == "__main__"
        and _main_globals().get(value.__qualname__) is value
    )


def is_sliver(value: Any) -> bool:
    if type(value) is not torch.Tensor or vars(value) or not segments.is_dense_tensor(value):
        return False
    whole = value.untyped_storage().nbytes()
    return whole >= _SHARED_FROM and value.nbytes < whole * _SLIVER


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle would drop the file's name, and with it the source in tracebacks."""
    is_on_disk = os.path.exists(code.co_filename)
    return _code, (marshal.dumps(code), [] if is_on_disk else linecache.getlines(code.co_filename))


def _code(data: bytes, lines: list[str]) -> Any:
    code = marshal.loads(data)
    if lines:  # of a notebook's cell
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, shipper: Shipper, held: list[Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._shipper, self._held = shipper, held
        self._definitions: dict[str, Any] = {}
        self.globals_ref[id(_main_globals())] = _MainGlobals()

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump(dict(self._definitions))
        return self._file.getvalue()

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
            return reduce_code(value)
        if is_named_in_main(value):
            self._definitions[value.__qualname__] = value
        return super().reducer_override(value)

    def _locate(self, source: Any, low: int, high: int) -> tuple[Place, int]:
        if found := segments.find_shared(low, high - low):
            self._held.append(found[0])
            return found[0].place, found[1]
        block = self._shipper.block_for(source, low, high - low)
        self._held.append(block)
        return block.place, 0

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        was_on_gpu = storage.device.type == "cuda"
        storage = storage.cpu()
        low, size = storage.data_ptr(), storage.nbytes()
        if size >= _SHARED_FROM or (size and segments.find_shared(low, size)):
            return _storage, (*self._locate(storage, low, low + size), size, was_on_gpu)
        return _storage, (ctypes.string_at(low, size) if size else b"", 0, size, was_on_gpu)

    def _reduce_sliver(self, tensor: torch.Tensor) -> Any:
        low, high = segments.tensor_extent(tensor)
        if tensor.nbytes < _SHARED_FROM and not segments.find_shared(low, high - low):
            return tensor.clone().__reduce_ex__(self.proto)
        place, offset = self._locate(tensor.untyped_storage(), low, high)
        return _tensor, (place, offset, high - low, tensor.dtype, tensor.shape, tensor.stride())

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        root: Any = segments.root_of(array)
        low, high = segments.array_extent(array)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        if segments.is_mapped_file(array):
            mode = "r" if root.mode == "r" else "r+"
            source = os.fspath(root.filename), mode, root.offset, root.nbytes
            return _mapped_array, (source, array.ctypes.data - root.ctypes.data, layout)
        if not segments.find_shared(low, high - low):
            if array.nbytes < _SHARED_FROM:
                return NotImplemented
            if root.flags.forc and array.nbytes >= root.nbytes * _SLIVER:
                low, high = segments.array_extent(root)
            elif array.nbytes < (high - low) * _SLIVER:
                return self._reduce_array(array.copy())
        place, offset = self._locate(root, low, high)
        return _array, (place, offset + array.ctypes.data - low, layout)


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    """As PyTorch's own functions for unpickling expect a storage."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _storage(source: Parcel, offset: int, size: int, was_on_gpu: bool) -> Any:
    storage: Any = torch.UntypedStorage(0 if isinstance(source, Place) else size, device="cpu")
    if isinstance(source, Place):
        storage = segments.storage_in(segments.attach(source), offset, size)
    elif size:
        ctypes.memmove(storage.data_ptr(), source, size)
    if was_on_gpu and int(os.environ["COVEY_JOB_GPUS"]):
        storage = storage.cuda()
    return _typed(storage, torch.uint8)


def _tensor(place: Place, offset: int, size: int, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    storage = segments.storage_in(segments.attach(place), offset, size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, *layout)


def _view(kind: Any, buffer: Any, offset: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, strides, is_writeable = layout
    array: Any = np.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    array.flags.writeable = is_writeable
    return array


def _array(place: Place, offset: int, layout: tuple[Any, ...]) -> Any:
    return _view(np.ndarray, segments.attach(place), offset, layout)


def _mapped_array(source: tuple[Any, ...], offset: int, layout: tuple[Any, ...]) -> Any:
    path, mode, start, size = source
    whole: Any = np.memmap(path, np.uint8, mode, start, (size,))
    array = _view(np.memmap, whole, offset, layout)
    vars(array).update(vars(whole))
    return array


def receive(parcel: Parcel) -> Any:
    data = parcel if isinstance(parcel, bytes) else segments.attach(parcel).raw
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    _main_globals().update(unpickler.load())
    return value
