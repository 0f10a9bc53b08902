"""A few of a state's numbers, which tell where in its training a job stands."""

import math

from torch import Tensor
from torch.utils import _pytree as pytree

from covey._listener import is_plain
from covey._population.states import State

_TENSORS, _FROM_EACH = 64, 16


def of(state: State) -> list[float]:
    leaves = pytree.tree_leaves(state)
    tensors = [t.detach().flatten() for t in leaves if isinstance(t, Tensor) and is_plain(t)]
    return [
        value
        for tensor in tensors[:_TENSORS]
        if tensor.is_floating_point()
        for value in tensor[:: 1 + len(tensor) // _FROM_EACH].tolist()
    ]


def is_back_at(now: list[float], first: list[float], latest: list[float]) -> bool:
    """Whether it is much nearer to its first report than its latest one was."""
    is_alike = len(now) == len(first) == len(latest)
    return is_alike and math.dist(now, first) <= math.dist(latest, first) / 2
