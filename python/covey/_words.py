"""Whether tensors still have the memory and layout that they had, and dicts their contents.

Asking takes longer than a small member's step. So this finds, by probing, the words of memory that
hold the answers, and then has C compare those. It never writes, and where a word is not found, the
question is asked after all.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey._jobs import native

# The probe's, which no count of references is likely to equal.
_SIZES, _STRIDES, _OFFSET = (7, 11, 13, 17, 19), (23, 29, 31, 37, 41), 43
_INLINE_RANK = len(_SIZES)  # longer shapes lie elsewhere
_TENSOR_BYTES, _STORAGE_BYTES = 168, 32  # well within PyTorch's TensorImpl and StorageImpl


class _Offsets(NamedTuple):
    """In bytes."""

    inside: int  # of the Python object
    data: int  # of the storage
    storage: int  # these, of the tensor's inside
    offset: int
    rank: int
    sizes: list[int]
    strides: list[int]


def _find(address: int, size: int, value: int) -> int:
    return 8 * list((ctypes.c_uint64 * (size // 8)).from_address(address)).index(value)


@functools.cache
def _tensor_offsets() -> _Offsets | None:
    probe = torch.empty(4000, device="cpu").as_strided(_SIZES, _STRIDES, _OFFSET)
    storage, inside = probe.untyped_storage(), functools.partial(_find, probe._cdata, _TENSOR_BYTES)
    try:
        return _Offsets(
            _find(id(probe), torch._C.TensorBase.__basicsize__, probe._cdata),
            _find(storage._cdata, _STORAGE_BYTES, storage.data_ptr()),
            inside(storage._cdata),
            inside(_OFFSET),
            inside(_INLINE_RANK),
            list(map(inside, _SIZES)),
            list(map(inside, _STRIDES)),
        )
    except ValueError:
        return None


@functools.cache
def _version_offset() -> int | None:
    """Of the count of changes that a dict keeps (PEP 509), where Python still heeds it."""
    probe, offset = {"": 0}, object.__basicsize__ + 8
    version = ctypes.c_uint64.from_address(id(probe) + offset)
    before, probe[""] = version.value, 1
    return offset if sys.version_info < (3, 13) and version.value > before else None


class _Words:
    def __init__(self, addresses: list[int]) -> None:
        self._addresses = np.array(addresses, np.uint64)
        self._values = np.empty_like(self._addresses)
        self._arguments = self._addresses.ctypes.data, self._values.ctypes.data, len(addresses)
        self.read()

    def read(self) -> None:
        native.lib.covey_words_read(*self._arguments)

    def hold(self) -> bool:
        return bool(native.lib.covey_words_hold(*self._arguments))


class Versions:
    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts, offset = dicts, _version_offset()
        self._words = None if offset is None else _Words([id(d) + offset for d in dicts])

    def renew(self) -> None:
        if self._words is not None:
            self._words.read()

    def hold(self) -> bool:
        """True only if none has been written to."""
        return self._words is not None and self._words.hold()


class Whereabouts:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        words, addresses = _tensor_offsets(), list[int]()
        self._tensors = tensors
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # so none is freed
        self._asked = []
        for tensor, storage in zip(tensors, self._storages, strict=True):
            rank, inside = tensor.dim(), tensor._cdata
            if words is None or rank > _INLINE_RANK:
                self._asked.append((tensor, tensor.data, tensor.data_ptr()))
                continue
            # The object's word comes first: the rest may be freed memory once it has changed.
            addresses += (id(tensor) + words.inside, storage._cdata + words.data)
            layout = (words.rank, *words.sizes[:rank], *words.strides[:rank])
            addresses += [inside + word for word in (words.storage, words.offset, *layout)]
        self._words = _Words(addresses)

    def hold(self) -> bool:
        return self._words.hold() and all(
            tensor.data_ptr() == address and tensor.is_set_to(alias)
            for tensor, alias, address in self._asked
        )
