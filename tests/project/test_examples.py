"""The examples, at small sizes."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from helpers import output_of

FOLDER = Path(__file__).parents[2] / "examples"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Argument ``constant_liar``"),  # experimental in Optuna 4
]


def test_the_demo():
    output = output_of([sys.executable, FOLDER / "digits.py", "--models=4", "--epochs=5"])
    assert "members 0-3: native engine" in output
    assert re.search(r"[\d.]+ times as fast", output)
    assert float(re.search(r"^ +2 .* ([\d.]+)%$", output, re.MULTILINE)[1]) > 90


def test_the_lenets_reach_85_percent(run_main):
    output = run_main(FOLDER, "lenets.py --models 4 --rounds 2")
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
        ("lora_sweep.py --rows 48 --epochs 1", r"(?s)Training of members 0-(\d): native.*best", 5),
        ("probes.py --rows 960", r"(?s)members 48-63: native[^\n]*once.*layer 4: ([\d.]+)%", 55),
        # An agent that acts at random lasts about 22 steps.
        ("ppo.py --seeds 2 --updates 15", r"return (\d+)\n.*\n(?:.*0-1: native.*\n){2}", 90),
        ("two_models.py", r"\[2, (\d+), 10\]\n.*\n(?:Prediction of member .: native.*\n){2}", 1000),
    ],
)
def test_an_example(line, result, least, run_main):
    assert float(re.search(result, run_main(FOLDER, line))[1]) >= least


@pytest.mark.parametrize(
    ("line", "error", "most"),
    [
        # Each untrained model is above twice that.
        ("pinns.py --models 2 --epochs 6", r"median ([\d.]+)%", 25),
        ("dcgan_sweep.py --rates 0.002 --rows 2400", r"([\d.]+), from 2\d", 9),
        ("sparse_autoencoders.py --k 4 --rates 0.003 0.01 --epochs 4", r"0.01 +([\d.]+)%", 20),
    ],
)
def test_an_example_with_its_own_step_learns_natively(line, error, most, run_main):
    output = run_main(FOLDER, line)
    assert set(re.findall(r"Training of .*: (\w+) engine", output)) == {"native"}
    assert "in PyTorch" not in output
    assert float(re.search(error, output)[1]) <= most


def test_the_pbt_example_reads_both_versions_of_cifar_and_runs_as_jobs(tmp_path, run_main):
    labels = torch.arange(40, dtype=torch.uint8) % 10
    labels[36:] = 10  # no member gets a held-out row right, so the last to report always copies
    pixels = torch.randint(256, [40, 3072], dtype=torch.uint8)
    for name in ("data_batch_1", "test_batch"):
        for folder in ("binary", "python"):
            (tmp_path / folder).mkdir(exist_ok=True)
        torch.column_stack([labels, pixels]).numpy().tofile(tmp_path / f"binary/{name}.bin")
        batch = {"labels": labels.tolist(), "data": pixels.numpy()}
        (tmp_path / "python" / name).write_bytes(pickle.dumps(batch))
    example = FOLDER / "pbt.py"
    for folder in ("binary", "python"):
        x, y = runpy.run_path(str(example))["cifar"](tmp_path / folder, "test_batch")
        assert torch.equal(((x * 0.252 + 0.473) * 255).round().flatten(1).byte(), pixels)
        assert y.tolist() == labels.tolist()
    output = run_main(FOLDER, "pbt.py --cifar binary --jobs --members=4 --epochs=2")
    assert re.match("[1-9] copies were made", output)


def test_fifty_models_from_one_script_and_again_without_training(tmp_path):
    line = [sys.executable, FOLDER / "fifty_models.py", "--epochs=3", "--dir", tmp_path]
    output = output_of(line)
    assert float(re.search(r"ensemble of all 50: ([\d.]+)%", output)[1]) > 85
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("results/*")}
    assert output_of(line) == output
    assert [path.stat().st_mtime_ns for path in written] == list(written.values())
    assert len(written) == 50


def test_an_optuna_study_of_jobs_prunes_some(run_main):
    output = run_main(FOLDER, "optuna_jobs.py --trials=16 --epochs=5")
    complete, pruned = map(int, re.match(r"(\d+) complete, (\d+) pruned", output).groups())
    assert complete + pruned == 16
    assert pruned > 0
    assert float(re.search(r"best: ([\d.]+)%", output)[1]) > 80


def test_fleets_in_jobs(run_main):
    output = run_main(FOLDER, "fleets_in_jobs.py --models=50 --per-job=20")
    assert "50 models in 3 jobs, on the native engine" in output
    assert float(re.search(r"best: ([\d.]+)%", output)[1]) > 88
