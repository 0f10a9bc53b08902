"""All that differs between a CUDA device and the CPU. Fleets call torch.cuda only here."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from covey._gpus import allowance
from covey._library import lib

T = TypeVar("T")

_LANES = 8  # the driver's own number of work queues
_WORTH_PINNING = 64 << 20  # bytes at most, since PyTorch keeps pinned memory for good


class Card:
    """A device on which work is done by the time its call returns."""

    is_asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def free_bytes(self) -> int:
        return int(lib.covey_available_memory())

    def speed(self) -> float:
        """Against other cards of its kind."""
        return 1

    def may_round(self, convolves: bool) -> bool:
        """Whether it may multiply float32 with fewer bits."""
        return False

    def generators(self) -> list[torch.Generator]:
        return []

    def upload(self, tensor: Tensor) -> Tensor:
        """Without waiting for the card's work."""
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Tensor:
        """A tensor on the CPU, which holds the values once the next `mark` has been awaited."""
        return tensor.cpu()

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work so far."""
        return lambda: None

    def current(self) -> AbstractContextManager[Any]:
        """Within it, a bare "cuda" means this card."""
        return contextlib.nullcontext()

    def lane(self, number: int) -> AbstractContextManager[Any]:
        """Work within it follows the card's work so far, and overlaps with other lanes'."""
        return self.current()

    def join(self) -> None:
        """Makes later work follow all lanes'."""

    def capture(self, step: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Records the step's work without doing it. Each replay writes to the tensors it gave."""
        raise NotImplementedError


class CudaCard(Card):
    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._lanes = [torch.cuda.Stream(device) for _ in range(_LANES)]
        self._copying, self._capturing = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def _stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def free_bytes(self) -> int:
        used = torch.cuda.memory_allocated(self.device)
        cached = torch.cuda.memory_reserved(self.device) - used
        return max(0, min(torch.cuda.mem_get_info(self.device)[0] + cached, allowance() - used))

    def speed(self) -> float:
        return float(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def may_round(self, convolves: bool) -> bool:
        try:
            return convolves or torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:  # it was set through PyTorch's newer switches
            return True

    def generators(self) -> list[torch.Generator]:
        return [torch.cuda.default_generators[self.device.index]]

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.nbytes > _WORTH_PINNING:
            return tensor.to(self.device)
        with torch.cuda.stream(self._copying):
            copy = tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        self._stream().wait_stream(self._copying)
        copy.record_stream(self._stream())
        return copy

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=tensor.device == self.device)

    def mark(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._stream().record_event().synchronize
        return wait

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    @contextlib.contextmanager
    def lane(self, number: int) -> Iterator[None]:
        stream = self._lanes[number % _LANES]
        stream.wait_stream(self._stream())
        with self.current(), torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        for stream in self._lanes:
            self._stream().wait_stream(stream)

    def capture(self, step: Callable[[], T]) -> tuple[Callable[[], None], T]:
        try:
            return self._capture(step)
        except RuntimeError:
            # A failed capture leaves the card's generator refusing to draw, until one succeeds.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._capture(lambda: None)
            raise

    def _capture(self, step: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Not by torch.cuda.graph, which stays on its stream if the capture fails."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        # Or this graph could use a workspace that another graph's pool owns, and will free.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # a graph has a pool of its own
        with self.current(), torch.cuda.stream(self._capturing):
            # Not global, which would bar a DataLoader's thread from pinning memory meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return graph.replay, result


@functools.cache
def card_of(device: torch.device) -> Card:
    return (CudaCard if device.type == "cuda" else Card)(device)


def gpu_count() -> int:
    return torch.cuda.device_count()


def stream_of(gpu: int) -> int:
    """The handle of PyTorch's current stream there."""
    return int(torch.cuda.current_stream(gpu).cuda_stream) if torch.cuda.is_initialized() else 0


def free_cached_memory() -> None:
    """The C library cannot allocate what PyTorch keeps."""
    torch.cuda.empty_cache()


def numbered(device: torch.device) -> torch.device:
    is_bare = device.type == "cuda" and device.index is None
    if not is_bare:
        return device
    return torch.device("cuda", torch.cuda.current_device() if gpu_count() else 0)
