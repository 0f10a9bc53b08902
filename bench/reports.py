"""Times `covey report` on a run of 1,000 commands, 200 settings by 5 seeds, that each print 100
epochs of three metrics."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import cell, table

COVEY = Path(sys.executable).with_name("covey")
EPOCHS = """BEGIN {
    s += 1 + seed / 8
    for (i = 1; i <= 100; i++) print "a", s / i, "b", sin(s * i), "c", i % s
}"""
METRICS = [r"--metric=loss=a (\S+)", r"--metric=val_loss=b (\S+)", r"--metric=accuracy=c (\S+)"]


def milliseconds(*line: object) -> float:
    start = time.perf_counter()
    subprocess.run([COVEY, *map(str, line)], check=True, stdout=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=5, help="members in each group")
    options = parser.parse_args()
    seeds = min(options.seeds, options.members)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        grid = [f"--grid=s=range({options.members // seeds})", f"--grid=seed=range({seeds})"]
        jobs = [*grid, *METRICS, "--", "awk", "-v", "s={s}", "-v", "seed={seed}", EPOCHS]
        milliseconds("run", "--quiet", "--gpus=0", f"--dir={run}", *jobs)
        table("Output", "ms", "MB")
        for kind in ("leaderboard", "csv", "json", "html", "tensorboard"):
            path = Path(folder, kind)
            flags = [] if kind == "leaderboard" else [f"--{kind}={path}"]
            times = [milliseconds("report", run, *flags) for _ in range(3)]
            size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
            print(f"| {kind} | {cell(times)} | {size / 1e6:.1f} |")


if __name__ == "__main__":
    main()
