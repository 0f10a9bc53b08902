"""How a fleet's time grows with threads, members and rows. Run it on an idle machine."""

import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, TensorDataset

from peers import Covey
from racing import announce, medians, parser_for, race
from tables import cell, table
from workloads import WORKLOADS

ROWS = {"tiny": 6_400, "mlp": 2_560, "lenet": 1_024, "resnet": 128, "transformer": 640}


def compare_threads(names: list[str], seconds: float, repeats: int) -> None:
    cores = torch.get_num_threads()
    table("Workload", "members", "1 thread", f"{cores} threads", "efficiency")
    for name in names:
        data = WORKLOADS[name].data()
        for count in (WORKLOADS[name].models, cores + 1, 1):
            rates = race({n: Covey(name, data, count, n) for n in (1, cores)}, seconds, repeats)
            efficiency = medians(rates)[cores] / medians(rates)[1] / cores
            cells = " | ".join(cell(rates[n]) for n in (1, cores))
            print(f"| {name} | {count} | {cells} | {efficiency:.0%} |", flush=True)


def timed(steps: int, call: Callable[[], object]) -> SimpleNamespace:
    """A contestant whose measurement is one call, however long."""

    def measure(seconds: float) -> float:
        start = time.perf_counter()
        call()
        return steps / (time.perf_counter() - start)

    return SimpleNamespace(measure=measure)


def compare_sizes(names: list[str], scale: float, repeats: int) -> None:
    def epoch(name: str, members: int, rows: int) -> SimpleNamespace:
        fleet, size = Covey(name, data, members).fleet, WORKLOADS[name].batch
        own = tuple(column[torch.arange(rows) % len(column)] for column in data)
        return timed(members * rows / size, lambda: fleet.fit(own, batch_size=size, progress=False))

    table("Workload", "members x rows", "an epoch", "10 x members", "10 x rows", "least ratio")
    for name in names:
        data, members = WORKLOADS[name].data(), WORKLOADS[name].models
        rows = max(1, round(ROWS[name] * scale))
        sizes = (members, rows), (10 * members, rows), (members, 10 * rows)
        rates = race({size: epoch(name, *size) for size in sizes}, 0, repeats, warm_ups=1)
        usual, *larger = medians(rates).values()
        cells = " | ".join(map(cell, rates.values()))
        print(
            f"| {name} | {members} x {rows:,} | {cells} | {min(larger) / usual:.2f} |", flush=True
        )


class Waiting(TensorDataset):
    """Each batch takes some time to arrive, as from a disk."""

    delay = 0.0

    def __getitems__(self, rows: list[int]) -> list:
        time.sleep(self.delay)
        return [self[row] for row in rows]


def compare_loading(name: str, scale: float, repeats: int) -> None:
    """With a loader that is as slow as the training."""
    workload, rows = WORKLOADS[name], max(1, round(5 * ROWS[name] * scale))
    data = tuple(column[:rows] for column in workload.data())
    fleet, steps = Covey(name, data).fleet, workload.models * rows / workload.batch
    loader = DataLoader(Waiting(*data), workload.batch, shuffle=True)
    runners = {
        "tensors": timed(steps, lambda: fleet.fit(data, batch_size=workload.batch, progress=False)),
        "the loader alone": timed(steps, lambda: list(loader)),
        "fit on the loader": timed(steps, lambda: fleet.fit(loader, progress=False)),
    }
    loader.dataset.delay = workload.models / max(runners["tensors"].measure(0) for _ in range(2))
    rates = race(runners, 0, repeats, warm_ups=0)
    training, loading, both = (1 / rate for rate in medians(rates).values())
    table("Workload", *runners, "share of the two in turn")
    cells = " | ".join(map(cell, rates.values()))
    print(f"| {name} | {cells} | {both / (training + loading):.0%} |")


def main() -> None:
    parser = parser_for(__doc__, ROWS, seconds=1.5)
    parser.add_argument("--scale", type=float, default=1, help="of the rows in an epoch")
    args = parser.parse_args()
    announce(args.repeats)
    compare_threads(args.workloads, args.seconds, args.repeats)
    compare_sizes(args.workloads, args.scale, args.repeats)
    compare_loading(args.workloads[len(args.workloads) // 2], args.scale, args.repeats)


if __name__ == "__main__":
    main()
