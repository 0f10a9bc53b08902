"""The benchmarks run and print their tables. Their speeds are not judged here."""

import json
import re
import sys
from pathlib import Path

import pytest

from helpers import output_of

FOLDER = Path(__file__).parents[2] / "bench"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("populations.py --rows 64 --epochs 2 --repeats 1 --reports 5 --members 4", 11),
        ("search.py --seeds 1 --members 4 --epochs 2 --rows 64", 4),
        ("calls.py tiny --seconds 0.01 --repeats 1 --rows 64", 2),
        ("call_costs.py --members 4 --repeats 1 --no-limits", 9),
        ("fleets.py tabular --peers loop --seconds 0.01 --repeats 1", 3),
        ("scaling.py transformer --seconds 0.01 --repeats 1 --scale 0.01", 5),
        ("reports.py --members 5", 5),
        ("steps.py ppo-run transformer --seconds 0.01 --repeats 1 --models 2 --peers vmap", 2),
        ("probes.py transformer --probes 4 --steps 2 --repeats 1", 1),
        ("sweep.py odd-mlp:3x7 --seconds 0.01 --repeats 1 --least 0", 1),
    ],
)
def test_the_other_benchmarks_run(line, rows, run_main):
    assert len(re.findall(r"^\| .*\d%? \|$", run_main(FOLDER, line), re.MULTILINE)) == rows


def test_the_tabular_benchmark_runs(run_main, monkeypatch):
    pytest.importorskip("joblib", "1.5")
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # since each worker would import PyTorch
    output = run_main(FOLDER, "tabular.py --rehearse --epochs 5")
    accuracies = re.findall(r"^\| (?:covey|skorch) \| ([\d.]+) ", output, re.MULTILINE)
    assert [float(own) > 50 for own in accuracies] == [True, True]
    assert "covey (native)" in output


def test_the_sweep_fails_at_a_cliff(run_main):
    with pytest.raises(SystemExit, match="slower than the loop on odd-mlp:3x7"):
        run_main(FOLDER, "sweep.py odd-mlp:3x7 --seconds 0.01 --repeats 1 --least inf")


def test_the_benchmark_runs(tmp_path, run_main):
    line = "fleets.py tiny --seconds=0.05 --repeats=1 --peers=vmap --json=a.json"
    output = run_main(FOLDER, line)
    assert len(re.findall(r"^\| tiny \|.*\d%? \|$", output, re.MULTILINE)) == 3
    result = json.loads((tmp_path / "a.json").read_text())["workloads"]["tiny"]
    vmap, own = (result["contestants"][label]["median"] for label in ("vmap", "covey"))
    assert result["times_pytorch"] == own / vmap
    flops = 2 * 32 * (2 * 16 * 32 + 3 * 32 * 32 + 3 * 32 * 10)
    assert result["share_of_ceiling"] == pytest.approx(own * flops / result["ceiling_flops"])


def test_the_jobs_benchmark_runs():
    options = ["--scale=0.01", "--repeats=1", "--only", "python", "commands"]
    output = output_of([sys.executable, FOLDER / "jobs.py", *options])
    assert len(re.findall(r"^\| .*\d.* \|$", output, re.MULTILINE)) == 8
