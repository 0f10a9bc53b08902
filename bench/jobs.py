"""Times covey's jobs beside multiprocessing and GNU parallel. Run it on an idle machine."""

import argparse
import contextlib
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import covey
from tables import cell, table

COVEY = str(Path(sys.executable).with_name("covey"))
CORES = len(os.sched_getaffinity(0))
PARTS = ("python", "commands", "transformers")
TRAINING_STEPS = 600

FIRST_JOB = """
import multiprocessing, sys, time, torch, covey
def clock(_): return time.time()
if __name__ == "__main__":
    start = time.time()
    if sys.argv[1] == "covey":
        print(covey.map(clock, [0])[0] - start)
    else:
        context = multiprocessing.get_context(sys.argv[1])
        context.set_forkserver_preload(["torch", "covey"])
        with context.Pool(1) as pool:
            print(pool.map(clock, [0])[0] - start)
"""


def fine_tune(folder: str) -> tuple[float, float, float]:
    """When the work began and ended, and the loss. The model is tiny, so starting is most of it."""
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    make_trainer, make_options = transformers.Trainer, transformers.TrainingArguments
    began = time.time()
    rows = [dict(tokenizer("ab"[i % 2], padding="max_length"), labels=i % 2) for i in range(64)]
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(None):
        options = make_options(
            output,
            max_steps=TRAINING_STEPS,
            report_to=[],
            disable_tqdm=True,
            save_strategy="no",
            use_cpu=True,
        )
        loss = make_trainer(model, options, train_dataset=rows).train().training_loss
    return began, time.time(), loss


def save_tiny_bert(folder: str) -> None:
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=16).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=48, num_hidden_layers=2, intermediate_size=96
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)


def touch_torch(value: int) -> int:
    return int(torch.ones(1).sum()) + value


def timed(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def covey_rate(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return timed(count, lambda: covey.map(touch_torch, range(count), gpus=0, dir=folder))


def pool_rate(method: str, count: int) -> float:
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["torch", "covey"])
    with context.Pool(CORES, maxtasksperchild=1) as pool:
        return timed(count, lambda: pool.map(touch_torch, range(count), chunksize=1))


def first_job_seconds(method: str) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(FIRST_JOB)
        script.flush()
        return float(subprocess.check_output([sys.executable, script.name, method]))


def family(pid: int) -> list[int]:
    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout
    return [pid, *(member for child in listed.split() for member in family(int(child)))]


def about(pid: int, file: str) -> str:
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/{file}").read_text()
    except OSError:
        return ""


def megabytes(pid: int, measure: str = "VmHWM") -> float:
    peak = re.search(rf"{measure}:\s+(\d+)", about(pid, "status"))
    return int(peak[1]) * 1024 / 1e6 if peak else 0


def start_commands(tool: str, lines: list[str], folder: str) -> subprocess.Popen:
    listing = Path(folder, "commands")
    listing.write_text("\n".join(lines) + "\n")
    if tool == "covey":
        line = [COVEY, "run", "--quiet", "--gpus=0", f"--dir={folder}/run", f"--file={listing}"]
    else:
        line = ["parallel", f"-j{CORES}", "--joblog", f"{folder}/log", "-a", listing]
    environment = os.environ | {"PARALLEL_SHELL": "/bin/sh", "PARALLEL_HOME": folder}
    return subprocess.Popen(line, env=environment, stderr=subprocess.DEVNULL)


def command_rate(tool: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if start_commands(tool, [f": {i}" for i in range(count)], folder).wait():
            raise SystemExit(f"{tool} failed")
        return count / (time.perf_counter() - start)


def while_waiting(tool: str, count: int, seconds: float) -> tuple[float, float]:
    """Peak megabytes and the percentage of a core, of all its processes, behind long jobs."""

    def cpu_seconds(pids: list[int]) -> float:
        return sum(int(Path(f"/proc/{p}/schedstat").read_text().split()[0]) for p in pids) / 1e9

    def settled(owner: subprocess.Popen) -> list[int]:
        """Its own processes, once its jobs sleep and its passing helpers have ended."""
        earlier: dict[int, str] = {}
        while owner.poll() is None:
            names = {pid: about(pid, "comm") for pid in family(owner.pid)}
            if names == earlier and "sleep\n" in names.values():
                return [pid for pid, name in names.items() if name != "sleep\n"]
            earlier = names
            time.sleep(seconds / 2)
        raise SystemExit(f"{tool} failed")

    with tempfile.TemporaryDirectory() as folder:
        lines = [f"exec sleep 600 # python train.py --lr 0.001 --seed {i}" for i in range(count)]
        owner = start_commands(tool, lines, folder)
        try:
            own = settled(owner)
            before = cpu_seconds(own)
            time.sleep(seconds)
            return sum(map(megabytes, own)), (cpu_seconds(own) - before) / seconds * 100
        finally:
            if owner.poll() is None:
                subprocess.run(["kill", *map(str, family(owner.pid))], stderr=subprocess.DEVNULL)
            owner.wait()


def behind_a_queue(count: int, many: int) -> tuple[float, float]:
    """The rate of the first jobs of many, and the megabytes that the queue takes."""
    owner, before = os.getpid(), megabytes(os.getpid(), "VmRSS")

    def work(config: dict) -> tuple[float, float]:
        job, taken, moment = covey.job(), 0.0, time.time()
        if job.index == count:
            supervisor = subprocess.check_output(["pgrep", "-P", str(owner), "-x", "covey"])
            taken = megabytes(owner, "VmRSS") - before + megabytes(int(supervisor))
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.run([COVEY, "cancel", job.dir.parents[1]], check=True)
        return moment, taken

    with tempfile.TemporaryDirectory() as folder:
        covey.map(work, [{}], gpus=0)  # or a fault would fail every job of the queue in turn
        configs = covey.grid(lr=[0.1], seed=range(many))
        results = covey.map(work, configs, gpus=0, dir=folder, errors="return")
    return count / (results[count][0] - results[0][0]), results[count][1]


def interleaved(repeats: int, **measures: Callable[[], float]) -> dict[str, list[float]]:
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(repeats)]
    return {name: [figures[name] for figures in rounds] for name in measures}


def python_jobs(count: int, many: int, repeats: int) -> None:
    covey_rate(4 * CORES), pool_rate("forkserver", CORES)  # both servers have then imported
    rates = interleaved(
        repeats,
        spawn=lambda: pool_rate("spawn", 2 * CORES),
        forkserver=lambda: pool_rate("forkserver", count),
        covey=lambda: covey_rate(count),
    )
    firsts = interleaved(repeats, **{name: lambda n=name: first_job_seconds(n) for name in rates})
    table("A fresh process for each Python job", *rates)
    print("| jobs a second |", " | ".join(map(cell, rates.values())), "|")
    print("| seconds to the first |", " | ".join(map(cell, firsts.values())), "|")
    rate, memory = behind_a_queue(count, many)
    print(f"| jobs a second, with {many:,} queued | not run | not run | {rate:.1f} |")
    print(f"| MB for that queue | not run | not run | {memory:.0f} |")


def transformers_jobs(count: int) -> None:
    """One job at a time, so that a job's start is the time from the end of the one before it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "covey"])

    def in_pool(folders: list[str]) -> list[tuple[float, float, float]]:
        with context.Pool(1, maxtasksperchild=1) as pool:
            return pool.map(fine_tune, folders, chunksize=1)

    def in_covey(folders: list[str]) -> list[tuple[float, float, float]]:
        with tempfile.TemporaryDirectory() as run:
            return covey.map(fine_tune, folders, gpus=0, cpus=1, max_jobs=1, dir=run)

    rows: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_bert(folder)
        for run in (in_pool, in_covey):
            start = time.time()
            began, ended, losses = zip(*run([folder] * count), strict=True)
            waits = [b - e for b, e in zip(began, (start, *ended), strict=False)]
            figures = {
                "seconds to the first job's training": waits[0],
                "to the second's, from the first's end": waits[1],
                "to each later one's, at most": max(waits[2:]),
                "seconds of training": statistics.median(
                    e - b for b, e in zip(began, ended, strict=True)
                ),
                f"seconds for all {count}": ended[-1] - start,
            }
            for name, figure in figures.items():
                rows.setdefault(name, []).append(f"{figure:.2f}")
            rows.setdefault("different losses", []).append(str(len(set(losses))))
    table("Jobs that use transformers' Trainer", "forkserver", "covey")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")


def commands(count: int, many: int, repeats: int, seconds: float) -> None:
    tools = ("parallel", "covey")
    rates = interleaved(repeats, **{tool: lambda t=tool: command_rate(t, count) for tool in tools})
    ratio = statistics.median(rates["covey"]) / statistics.median(rates["parallel"])
    table("Empty commands", "GNU parallel", "covey")
    print(
        f"| a second, of {count:,} |",
        " | ".join(map(cell, rates.values())),
        f"({ratio:.1f} times) |",
    )
    print(f"| a second, of {many:,} | not run | {command_rate('covey', many):,.0f} |")
    memory, cpu = zip(*(while_waiting(tool, many, seconds) for tool in tools), strict=True)
    print(f"| MB with {many:,} queued | {memory[0]:.0f} | {memory[1]:.0f} |")
    print(f"| % of a core while waiting | {cpu[0]:.3f} | {cpu[1]:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the job counts and waits")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    count, many = round(1000 * args.scale), round(100_000 * args.scale)
    if "python" in args.only:
        python_jobs(count // 5, many, args.repeats)
    if "commands" in args.only:
        commands(count, many, args.repeats, max(10 * args.scale, 1))
    if "transformers" in args.only:
        transformers_jobs(count=4)


if __name__ == "__main__":
    main()
