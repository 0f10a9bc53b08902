"""Makes plain PyTorch draw what the vmap engine would."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from covey._listener import tensors_in
from covey._vmap import noise
from covey._vmap.tape import portable_ops
from covey._watch import with_defaults


class _Draws(TorchDispatchMode):
    def __init__(self, key: Tensor, tables: dict[Any, Tensor]) -> None:
        TorchDispatchMode.__init__(self)
        self._key, self._tables, self._count = key, tables, 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name not in noise.DRAWS:
            return result
        first = tensors_in(result)[0]
        which = (self._count, first.shape)
        if which not in self._tables:
            self._tables[which] = noise.table(*which).to(self._key.device)
        self._count += 1
        args = with_defaults(func, args)
        drawn = noise.draw(name, self._tables[which], self._key, args, first.dtype)
        return drawn if isinstance(drawn, tuple) else result.copy_(drawn)


@contextlib.contextmanager
def drawing(key: Tensor, tables: dict[Any, Tensor]) -> Iterator[None]:
    """For one forward pass. `tables` keeps what later ones on the key's device can use again."""
    with portable_ops(), _Draws(key, tables):
        yield
