"""Times covey beside PyTorch's ways of training many models. Run it on an idle machine."""

import argparse
import copy
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import covey
from peers import (
    Covey,
    CoveySteps,
    CoveyVmap,
    Data,
    Loop,
    Predicting,
    Processes,
    Vmap,
    make_models,
)
from tables import cell, table
from workloads import WORKLOADS

PEERS = {"loop": Loop, "processes": Processes, "vmap": Vmap}
WITHOUT_VMAP = ("lstm",)
PREDICTED_ROWS = {"tiny": 10_000, "lenet": 2_000}
SCALED = ("tiny", "mlp", "lenet", "resnet")


def check_parity(kind: type[Covey], name: str, data: Data) -> None:
    """Nothing is timed that does not take PyTorch's step."""
    workload, subject = WORKLOADS[name], kind(name, data)
    x, y = (column[: workload.batch] for column in data)
    twins = copy.deepcopy(subject.models)
    subject.fleet.step(x, y)
    errors = []
    for model, twin in zip(subject.models, twins, strict=True):
        start = parameters_to_vector(twin.parameters()).detach()
        F.cross_entropy(twin(x), y).backward()
        workload.optimizer(twin.parameters(), **workload.options).step()
        found, expected = (parameters_to_vector(m.parameters()).detach() for m in (model, twin))
        errors.append(float((found - expected).norm() / (expected - start).norm()))
    if not (statistics.median(errors) <= 1e-3 and all(error <= 1e-2 for error in errors)):
        raise SystemExit(f"{name}: covey's step differs from PyTorch's by up to {max(errors):.2g}")


def race(runners: dict, seconds: float, repeats: int) -> dict[str, list[float]]:
    """Interleaved, so that a change in the machine's speed falls on all alike."""
    for runner in runners.values():
        for _ in range(3):
            runner.measure(seconds / 6)
    rates: dict[str, list[float]] = {label: [] for label in runners}
    for _ in range(repeats):
        for label, runner in runners.items():
            rates[label].append(runner.measure(seconds))
    return rates


def medians(rates: dict[str, list[float]]) -> dict[str, float]:
    return {label: statistics.median(values) for label, values in rates.items()}


def compare_with_peers(names: list[str], seconds: float, repeats: int) -> None:
    kinds = {**PEERS, "covey": Covey, "covey's vmap": CoveyVmap}
    table("Workload", *PEERS, "covey", "times the best", "covey's vmap", "times vmap")
    for name in names:
        data = WORKLOADS[name].data()
        able = {
            label: kinds[label]
            for label in kinds
            if name not in WITHOUT_VMAP or "vmap" not in label
        }
        for label in able.keys() - PEERS:
            check_parity(able[label], name, data)
        rates = race({label: kind(name, data) for label, kind in able.items()}, seconds, repeats)
        speeds = medians(rates)
        cells = [cell(rates[label]) if label in able else "cannot" for label in kinds]
        cells.insert(-1, f"{speeds['covey'] / max(speeds.get(label, 0) for label in PEERS):.2f}")
        stacked = speeds["covey's vmap"] / speeds["vmap"] if "vmap" in able else None
        cells.append("" if stacked is None else f"{stacked:.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_steps(seconds: float, repeats: int) -> None:
    table("Workload", "vmap", "fleet.step", "times vmap")
    data = WORKLOADS["tiny"].data()
    rates = race({"vmap": Vmap("tiny", data), "step": CoveySteps("tiny", data)}, seconds, repeats)
    ratio = medians(rates)["step"] / medians(rates)["vmap"]
    print(f"| tiny | {' | '.join(map(cell, rates.values()))} | {ratio:.2f} |", flush=True)


def compare_predictions(names: list[str], seconds: float, repeats: int, rows: int | None) -> None:
    sizes = {"loop, batches of 32": 32, "of 512": 512, "of all rows": 10**9}
    table("Rows a second", *sizes, "predict", "times the best")
    for name in names:
        x = WORKLOADS[name].data()[0][: rows or PREDICTED_ROWS[name]]
        runners = {size: Predicting(name, x, size) for size in (*sizes.values(), None)}
        torch.testing.assert_close(runners[None].predict(), runners[512].predict())
        rates = race(runners, seconds / 2, repeats)
        ratio = medians(rates)[None] / max(medians(rates)[size] for size in sizes.values())
        print(f"| {name} | {' | '.join(map(cell, rates.values()))} | {ratio:.2f} |", flush=True)


def compare_thread_counts(names: list[str], seconds: float, repeats: int) -> None:
    """Fleets that do not divide among the cores."""
    cores = torch.get_num_threads()
    table("Workload", "members", "1 thread", f"{cores} threads", "speed-up")
    for name in names:
        data = WORKLOADS[name].data()
        for count in (1, cores + 1):
            rates = race({n: Covey(name, data, count, n) for n in (1, cores)}, seconds / 2, repeats)
            ratio = statistics.median(rates[cores]) / statistics.median(rates[1])
            cells = " | ".join(cell(rates[n]) for n in (1, cores))
            print(f"| {name} | {count} | {cells} | {ratio:.2f} |", flush=True)


def first_step_seconds() -> float:
    workload = WORKLOADS["tiny"]
    x, y = (column[: workload.batch] for column in workload.data())
    models = make_models(workload, workload.models)
    optimizers = [workload.optimizer(m.parameters(), **workload.options) for m in models]
    start = time.perf_counter()
    covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), engine="native").fit(
        (x, y), progress=False
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, help="to predict, instead of each workload's own")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"{', '.join(unknown)}: the workloads are {', '.join(WORKLOADS)}")

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((x.partition(": ")[2] for x in lines if x.startswith("model name")), "unknown")
    print(f"{processor}, {torch.get_num_threads()} cores, PyTorch {torch.__version__}")
    print(f"Model-steps a second: the median of {args.repeats}, and half their range.")
    compare_with_peers(args.workloads, args.seconds, args.repeats)
    timing = args.seconds, args.repeats
    if "tiny" in args.workloads:
        compare_steps(*timing)
    compare_predictions(
        [name for name in args.workloads if name in PREDICTED_ROWS], *timing, args.rows
    )
    compare_thread_counts([name for name in args.workloads if name in SCALED], *timing)

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as fresh:
        seconds = fresh.submit(first_step_seconds).result()
    print(f"\nFrom Fleet(...) to the end of 256 tiny members' first step: {seconds:.2f} s")


if __name__ == "__main__":
    main()
