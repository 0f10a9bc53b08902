"""How contestants are checked and timed."""

import argparse
import copy
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

from peers import NAMED, Covey, Data

CHECKED_MEMBERS = 64


def check_step(name: str, models: Sequence[nn.Module], batch: Data, step: Callable) -> None:
    """Nothing is timed that does not take PyTorch's step. `step` trains the models on the batch."""
    workload, twins, errors = NAMED[name], copy.deepcopy(models[:CHECKED_MEMBERS]), []
    step(*batch)
    for model, twin in zip(models, twins, strict=False):
        start = parameters_to_vector(twin.parameters()).detach()
        F.cross_entropy(twin(batch[0]), batch[1]).backward()
        workload.optimizer(twin.parameters(), **workload.options).step()
        found, expected = (parameters_to_vector(m.parameters()).detach() for m in (model, twin))
        errors.append(float((found - expected).norm() / (expected - start).norm()))
    # Of a few members, one ReLU on the other side of zero decides the median.
    is_usual = len(errors) < 5 or statistics.median(errors) <= 1e-3
    if not (is_usual and all(error <= 1e-2 for error in errors)):
        raise SystemExit(f"{name}: a step differs from PyTorch's by up to {max(errors):.2g}")


def check_parity(kind: type[Covey], name: str, data: Data) -> None:
    subject, rows = kind(name, data), slice(NAMED[name].batch)
    check_step(name, subject.models, (data[0][rows], data[1][rows]), subject.fleet.step)


def race(runners: dict, seconds: float, repeats: int, warm_ups: int = 3) -> dict[str, list[float]]:
    """Interleaved, so that a change in the machine's speed falls on all alike."""
    for runner in runners.values():
        for _ in range(warm_ups):
            runner.measure(seconds / 6)
    rates: dict[str, list[float]] = {label: [] for label in runners}
    for _ in range(repeats):
        for label, runner in runners.items():
            rates[label].append(runner.measure(seconds))
    return rates


def medians(rates: dict[str, list[float]]) -> dict[str, float]:
    return {label: statistics.median(values) for label, values in rates.items()}


def parser_for(description: str, names: Iterable[str], seconds: float) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", type=known, default=list(names), metavar="WORKLOAD")
    parser.add_argument("--seconds", type=float, default=seconds, help="of each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    return parser


def announce(repeats: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((x.partition(": ")[2] for x in lines if x.startswith("model name")), "unknown")
    machine = f"{processor}, {torch.get_num_threads()} cores, PyTorch {torch.__version__}"
    print(f"{machine}\nModel-steps a second: the median of {repeats}, and half their range.")
    return machine


def save(path: Path | None, results: dict) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
