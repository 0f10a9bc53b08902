"""The random generators of a job, which go on from where its saved state left them."""

import collections
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from covey._jobs.process import frames

_DEEPEST, _MOST_OBJECTS = 5, 20_000

# For each kind of generator: how to get its state, and how to set it.
_KINDS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (lambda g: g.getstate(), lambda g, state: g.setstate(state)),
    np.random.RandomState: (lambda g: g.get_state(legacy=False), lambda g, s: g.set_state(s)),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
    torch.Generator: (
        lambda g: g.get_state().numpy(),
        lambda g, state: g.set_state(torch.from_numpy(state)),
    ),
}


def seed_cpu_generators(seed: int) -> None:
    """Seeds the CPU's global generators: Python's, NumPy's and PyTorch's."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _kind_of(value: Any) -> type | None:
    bases = type(value).__mro__
    return None if random.SystemRandom in bases else next((b for b in bases if b in _KINDS), None)


def _variables() -> Iterator[tuple[str, Any]]:
    """The variables of the job's own functions on the stack, and of their modules."""
    for frame in frames.stack():
        names, module = frames.local_variables(frame), frame.f_globals
        yield from [(f"{frame.f_code.co_name}:{name}", names[name]) for name in names]
        yield from [(f"{module.get('__name__')}.{name}", module[name]) for name in list(module)]


def _rank() -> int:
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if has_group else 0


class Generators:
    """The global generators, and after `find_own` also those that the job has made."""

    def __init__(self) -> None:
        self._all: dict[str, tuple[Any, type]] = {
            "random Random": (vars(random)["_inst"], random.Random),
            "numpy RandomState": (vars(np.random.mtrand)["_rand"], np.random.RandomState),
            "torch Generator": (torch.default_generator, torch.Generator),
        }

    def find_own(self, holders: Iterable[Any] = ()) -> None:
        """Names each generator by its path from a variable or from one of the `holders`, which is
        the same in every attempt."""
        queue = collections.deque((str(number), each, 0) for number, each in enumerate(holders))
        queue.extend((*each, 0) for each in _variables())
        seen = {id(generator) for generator, _ in self._all.values()}
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen or path.endswith(".__builtins__"):
                continue
            seen.add(id(value))
            if kind := _kind_of(value):
                self._all[f"{path} {kind.__name__}"] = value, kind
            elif depth < _DEEPEST:
                held = frames.contents(value).items()
                queue.extend((f"{path}.{name}", inner, depth + 1) for name, inner in held)

    def save(self) -> bytes:
        """The states as bytes, since torch.save would visit each of their thousand numbers."""
        own = {name: _KINDS[kind][0](generator) for name, (generator, kind) in self._all.items()}
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return pickle.dumps((own, [s.numpy() for s in on_gpus], _rank(), torch.initial_seed()))

    def restore(self, saved: bytes, step: int) -> None:
        own, on_gpus, rank, seed = pickle.loads(saved)
        if rank != _rank() and seed != torch.initial_seed():
            # This process draws other numbers than the one that saved, and must not repeat them.
            seed_cpu_generators(seed := hash((torch.initial_seed(), step)) % 2**32)
            torch.manual_seed(seed)
            return
        for name, (generator, kind) in self._all.items():
            if name in own:
                _KINDS[kind][1](generator, own[name])
        if on_gpus and torch.cuda.is_available():
            torch.cuda.init()  # or the job's lazy CUDA seed would overwrite these states
            torch.cuda.set_rng_state_all(
                map(torch.from_numpy, on_gpus[: torch.cuda.device_count()])
            )
