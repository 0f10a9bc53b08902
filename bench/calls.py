"""What `step`, `predict` and a fleet's start cost. Run it on an idle machine."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import covey
from peers import CoveySteps, Predicting, Vmap, make_models
from racing import announce, medians, parser_for, race
from tables import cell, table
from workloads import WORKLOADS

PREDICTED_ROWS = {"tiny": 10_000, "lenet": 2_000}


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
        rates = race(runners, seconds, repeats)
        ratio = medians(rates)[None] / max(medians(rates)[size] for size in sizes.values())
        print(f"| {name} | {' | '.join(map(cell, rates.values()))} | {ratio:.2f} |", flush=True)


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
    parser = parser_for(__doc__, PREDICTED_ROWS, seconds=2)
    parser.add_argument("--rows", type=int, help="to predict, instead of each workload's own")
    args = parser.parse_args()
    announce(args.repeats)
    compare_steps(args.seconds, args.repeats)
    compare_predictions(args.workloads, args.seconds, args.repeats, args.rows)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds = fresh.submit(first_step_seconds).result()
    print(f"\nFrom Fleet(...) to the end of 256 tiny members' first step: {seconds:.2f} s")


if __name__ == "__main__":
    main()
