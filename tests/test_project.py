"""The header against its binding, the examples and the benchmarks."""

import ast
import ctypes
import enum
import json
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import covey
from covey import _library

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_binding_matches_the_header(tmp_path):
    facts = [f"COVEY_MAX_RANK == {_library.MAX_RANK}"]
    for kind in vars(_library).values():
        if isinstance(kind, enum.EnumMeta):
            facts += [f"COVEY_{entry.name} == {entry.value}" for entry in kind]
        elif isinstance(kind, type) and hasattr(kind, "_fields_"):
            name = "covey" + re.sub("[A-Z]", lambda m: "_" + m[0].lower(), kind.__name__)
            facts.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
            for field, _ in kind._fields_:
                facts.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
                facts.append(f"sizeof((({name} *)0)->{field}) == {getattr(kind, field).size}")
    assert len(facts) > 200
    lines = ["#include <stddef.h>", "#include <covey.h>"]
    (tmp_path / "facts.c").write_text(
        "\n".join(lines + [f'_Static_assert({f}, "");' for f in facts])
    )
    run("cc", "-std=c11", "-fsyntax-only", "-I", ROOT / "include", tmp_path / "facts.c")


def test_only_the_public_names_are_exported():
    fleets, jobs = "Fleet each", "Executor Failure JobsFailed Ray Slurm job map share"
    spaces = "ASHA EarlyStopping PBT Stopped choice grid integer loguniform sample uniform"
    public = [name for name in dir(covey) if not name.startswith("_")]
    assert public == sorted(covey.__all__) == sorted(f"{fleets} {jobs} {spaces}".split())
    declared = re.findall(r"COVEY_API [^(]*?(covey_\w+)\(", (ROOT / "include/covey.h").read_text())
    exported = run("nm", "--dynamic", "--defined-only", "-j", _library.lib._name).split()
    assert sorted(exported) == sorted(declared)


def test_every_tensor_that_the_package_makes_names_its_device():
    """C would read a default device's tensor as the host's memory."""
    makers = re.compile(r"torch\.(arange|(as_)?tensor|empty|eye|full|linspace|ones|rand\w*|zeros)")
    calls = [
        node
        for path in (ROOT / "python").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and makers.fullmatch(ast.unparse(node.func))
    ]
    assert len(calls) > 30
    assert [ast.unparse(c) for c in calls if "device" not in {k.arg for k in c.keywords}] == []


def test_the_demo():
    output = run(sys.executable, ROOT / "examples/digits.py", "--models", 4, "--epochs", 5)
    assert "members 0-3: native engine" in output
    assert re.search(r"[\d.]+ times as fast", output)
    assert float(re.search(r"^ +2 .* ([\d.]+)%$", output, re.MULTILINE)[1]) > 90


def test_the_lenets_reach_85_percent():
    output = run(sys.executable, ROOT / "examples/lenets.py", "--models", 4, "--rounds", 2)
    assert "Training of members 0-3: native engine" in output
    assert float(re.search(r"chosen member ([\d.]+)%", output)[1]) >= 85


@pytest.mark.parametrize(
    ("line", "result", "least"),
    [
        ("ensemble.py --models 3 --epochs 4", r"ensemble: ([\d.]+)%", 85),
        ("folds.py --epochs 4", r"best: ([\d.]+)%", 92),
        ("federated.py --rounds 6", r"round 6: ([\d.]+)%", 85),
        ("pbt_toy.py --seeds 2", r"Q = 0.390 and 0.390\n.* at least ([\d.]+)", 1.19),
        ("pbt.py --members 4 --epochs 3 --rows 2000", r"^2 copies[^%]* ([\d.]+)%", 55),
        ("optuna_fleet.py --batches 2", r"(?s)1, on the native.*best of 32: ([\d.]+)%", 88),
        ("two_models.py", r"\[2, (\d+), 10\]\n.*\n(?:Prediction of member .: native.*\n){2}", 1000),
    ],
)
@pytest.mark.filterwarnings("ignore:Argument ``constant_liar``")  # experimental in Optuna 4
def test_an_example(line, result, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", line.split())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert float(re.search(result, capsys.readouterr().out)[1]) >= least


def test_the_pbt_example_reads_both_versions_of_cifar_and_runs_as_jobs(tmp_path):
    labels = torch.arange(40, dtype=torch.uint8) % 10
    pixels = torch.randint(256, [40, 3072], dtype=torch.uint8)
    for name in ("data_batch_1", "test_batch"):
        for folder in ("binary", "python"):
            (tmp_path / folder).mkdir(exist_ok=True)
        torch.column_stack([labels, pixels]).numpy().tofile(tmp_path / f"binary/{name}.bin")
        batch = {"labels": labels.tolist(), "data": pixels.numpy()}
        (tmp_path / "python" / name).write_bytes(pickle.dumps(batch))
    example = ROOT / "examples/pbt.py"
    for folder in ("binary", "python"):
        x, y = runpy.run_path(str(example))["cifar"](tmp_path / folder, "test_batch")
        assert torch.equal(((x * 0.252 + 0.473) * 255).round().flatten(1).byte(), pixels)
        assert y.tolist() == labels.tolist()
    options = ["--cifar", tmp_path / "binary", "--jobs", "--members=4", "--epochs=2"]
    assert re.match("[1-9] copies were made", run(sys.executable, example, *options))


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("populations.py --rows 64 --epochs 2 --repeats 1 --reports 5", 6),
        ("search.py --seeds 1 --members 4 --epochs 2 --rows 64", 4),
        ("calls.py tiny --seconds 0.01 --repeats 1 --rows 64", 2),
        ("scaling.py transformer --seconds 0.01 --repeats 1 --scale 0.01", 5),
        ("reports.py --members 5", 5),
        ("sweep.py odd-mlp:3x7 --seconds 0.2 --repeats 1", 1),
    ],
)
def test_the_other_benchmarks_run(line, rows, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", line.split())
    monkeypatch.syspath_prepend(ROOT / "bench")
    runpy.run_path(str(ROOT / "bench" / sys.argv[0]), run_name="__main__")
    assert len(re.findall(r"^\| .*\d%? \|$", capsys.readouterr().out, re.MULTILINE)) == rows


def test_the_list_of_ops_is_current():
    page = runpy.run_path(str(ROOT / "scripts/list_ops.py"))["page"]()
    assert (ROOT / "docs/ops.md").read_text() == page, "run `make format`"


def test_the_benchmark_runs(tmp_path):
    options = ["--seconds=0.05", "--repeats=1", "--peers=vmap", f"--json={tmp_path / 'a.json'}"]
    output = run(sys.executable, ROOT / "bench/fleets.py", "tiny", *options)
    assert len(re.findall(r"^\| tiny \|.*\d%? \|$", output, re.MULTILINE)) == 3
    result = json.loads((tmp_path / "a.json").read_text())["workloads"]["tiny"]
    vmap, own = (result["contestants"][label]["median"] for label in ("vmap", "covey"))
    assert result["times_pytorch"] == own / vmap
    flops = 2 * 32 * (2 * 16 * 32 + 3 * 32 * 32 + 3 * 32 * 10)
    assert result["share_of_ceiling"] == pytest.approx(own * flops / result["ceiling_flops"])


def test_the_jobs_benchmark_runs():
    output = run(sys.executable, ROOT / "bench/jobs.py", "--scale", 0.01, "--repeats", 1)
    assert len(re.findall(r"^\| .*\d.* \|$", output, re.MULTILINE)) == 8


def test_fifty_models_from_one_script_and_again_without_training(tmp_path):
    line = [sys.executable, ROOT / "examples/fifty_models.py", "--epochs", 3, "--dir", tmp_path]
    output = run(*line)
    assert float(re.search(r"ensemble of all 50: ([\d.]+)%", output)[1]) > 85
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("results/*")}
    assert run(*line) == output
    assert [path.stat().st_mtime_ns for path in written] == list(written.values())
    assert len(written) == 50


def test_an_optuna_study_of_jobs_prunes_some():
    output = run(sys.executable, ROOT / "examples/optuna_jobs.py", "--trials=16", "--epochs=5")
    complete, pruned = map(int, re.match(r"(\d+) complete, (\d+) pruned", output).groups())
    assert complete + pruned == 16
    assert pruned > 0
    assert float(re.search(r"best: ([\d.]+)%", output)[1]) > 80


def test_fleets_in_jobs():
    output = run(sys.executable, ROOT / "examples/fleets_in_jobs.py", "--models=50", "--per-job=20")
    assert "50 models in 3 jobs, on the native engine" in output
    assert float(re.search(r"best: ([\d.]+)%", output)[1]) > 88
