"""Whether tensors still have the memory and the layout that they had.

Asking PyTorch takes longer than a small member's step. So this finds, by their values in a probe,
the words in which PyTorch keeps the answers, and then has C compare those. It never writes, and
where a word is not found it asks PyTorch after all.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey._jobs import native

_SIZES, _STRIDES, _OFFSET = (
    (7, 11, 13, 17, 19),
    (23, 29, 31, 37, 41),
    43,
)  # like no count of references
_INLINE_RANK = len(_SIZES)  # longer shapes lie elsewhere
_TENSOR_BYTES, _STORAGE_BYTES = 168, 32  # well within PyTorch's TensorImpl and StorageImpl


class _Words(NamedTuple):
    """Offsets in bytes."""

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
def _words() -> _Words | None:
    probe = torch.empty(4000, device="cpu").as_strided(_SIZES, _STRIDES, _OFFSET)
    storage, inside = probe.untyped_storage(), functools.partial(_find, probe._cdata, _TENSOR_BYTES)
    try:
        return _Words(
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


class Whereabouts:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        words, addresses = _words(), list[int]()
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
        self._addresses = np.array(addresses, np.uint64)
        values = [ctypes.c_uint64.from_address(address).value for address in addresses]
        self._values = np.array(values, np.uint64)

    def hold(self) -> bool:
        addresses, values = self._addresses.ctypes.data, self._values.ctypes.data
        return bool(native.lib.covey_words_hold(addresses, values, len(self._values))) and all(
            tensor.data_ptr() == address and tensor.is_set_to(alias)
            for tensor, alias, address in self._asked
        )
