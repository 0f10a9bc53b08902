"""Times covey on a GPU beside PyTorch's ways of training many models. Run it on an idle card."""

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import peers
from peers import Covey, Data
from racing import check_parity, medians, race
from tables import cell, table
from workloads import WORKLOADS

TARGETS = {"tiny": 50, "mlp": 12, "lenet": 12, "transformer": 12, "resnet": 3}  # times the loop
PROCESSES = 8


def on_gpu(data: Data) -> Data:
    return data[0].cuda(), data[1].cuda()


def drained(kind: type) -> type:
    """Counts the time that the card needs for what was queued."""

    class Drained(kind):
        def measure(self, seconds: float) -> float:
            start = time.perf_counter()
            rate = super().measure(seconds)
            queued = time.perf_counter() - start
            torch.cuda.synchronize()
            return rate * queued / (time.perf_counter() - start)

    return Drained


class Graphed(peers.Vmap):
    """The vmap peer's step as one CUDA graph."""

    OPTIONS = ("fused", "capturable")

    def __init__(self, name: str, data: Data) -> None:
        super().__init__(name, data)
        self._batch, self._steps = next(self._batches), 0
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with sdpa_kernel(SDPBackend.MATH):
            with torch.cuda.stream(stream):
                for _ in range(3):
                    self._members = self._step(self._batch)
            torch.cuda.synchronize()
            self._optimizer.zero_grad()
            with torch.cuda.graph(self._graph):
                self._step(self._batch)

    def _advance(self) -> int:
        for fixed, new in zip(self._batch, next(self._batches), strict=True):
            fixed.copy_(new)
        self._graph.replay()
        self._steps += 1
        if self._steps % 64 == 0:  # or the queue could hold minutes
            torch.cuda.synchronize()
        return self._members


def serve(connection: Connection) -> None:
    torch.set_num_threads(1)
    loop, loaded = None, None
    while True:
        try:
            name, seconds = connection.recv()
        except EOFError:
            return
        if name != loaded:
            share = -(-WORKLOADS[name].models // PROCESSES)
            loop, loaded = drained(peers.Loop)(name, on_gpu(WORKLOADS[name].data()), share), name
        connection.send(loop.measure(seconds))


class Processes:
    """Each with its own context and its share of the models, without MPS."""

    def __init__(self) -> None:
        context, self._connections, self.workload = multiprocessing.get_context("spawn"), [], ""
        for _ in range(PROCESSES):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs,), daemon=True).start()
            self._connections.append(ours)

    def measure(self, seconds: float) -> float:
        for connection in self._connections:
            connection.send((self.workload, seconds))
        return sum(connection.recv() for connection in self._connections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), metavar="WORKLOAD")
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(TARGETS):
        parser.error(f"{', '.join(unknown)}: the workloads are {', '.join(TARGETS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; cuDNN may use TF32.")
    print(f"Model-steps a second: the median of {args.repeats}, and half their range.")
    kinds = {"loop": peers.Loop, "vmap": peers.Vmap, "vmap with CUDA graphs": Graphed}
    table("Workload", "processes", *kinds, "covey", "times the loop", "target", "times the graphs")
    processes, misses = Processes(), []
    for name in args.workloads:
        data, processes.workload = on_gpu(WORKLOADS[name].data()), name
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            try:
                check_parity(Covey, name, data)
            except SystemExit as miss:  # the other workloads are still worth timing
                misses.append(str(miss))
                continue
        runners = {label: drained(kind)(name, data) for label, kind in kinds.items()}
        runners = {"processes": processes, **runners, "covey": Covey(name, data)}
        rates = race(runners, args.seconds, args.repeats)
        own = medians(rates)["covey"]
        loop, graphs = (own / medians(rates)[label] for label in ("loop", "vmap with CUDA graphs"))
        cells = " | ".join(map(cell, rates.values()))
        print(f"| {name} | {cells} | {loop:.1f} | {TARGETS[name]} | {graphs:.2f} |", flush=True)
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
