"""A Hydra program under `hydra/launcher=covey`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fake_gpus import Card
from helpers import command, ps, states
from hydra_programs import edit
from manual import ROOT, blocks

pytestmark = pytest.mark.slow

CONFIG = """
lr: 0.1
scale: 10
fault: null
started: ${now:%H-%M-%S.%f}
doubled: ${double:${lr}}
model: {_target_: __main__.Model, width: 3}
hydra:
  callbacks: {note: {_target_: parts.Note}}
  job: {env_set: {NUMBER: "${hydra.job.num}"}}
"""
PARTS = """
import time
from pathlib import Path
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("double", lambda x: 2 * x)

class Note(Callback):
    def on_multirun_start(self, config, **_):
        self.began = time.time()

    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, "note").write_text(job_return.status.name)
"""
TRAIN = """
import json, logging, os
from pathlib import Path
import covey, hydra
from hydra.core.hydra_config import HydraConfig
import parts, registers

class Model:
    def __init__(self, width):
        self.width = width

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    with open(hydra.utils.to_absolute_path("ran"), "a") as ran:
        print(cfg.lr, file=ran)
    logging.getLogger("train").info("training at %s", cfg.lr)
    if cfg.fault == cfg.lr and not os.path.exists("mended"):
        raise KeyError("no such layer") if cfg.lr > 1 else os._exit(3)
    seen = {
        "lr": cfg.lr, "doubled": cfg.doubled, "width": hydra.utils.instantiate(cfg.model).width,
        "number": os.environ["NUMBER"], "cwd": os.getcwd(),
        "cards": os.getenv("CUDA_VISIBLE_DEVICES"),
        "index": covey.job().index, "config": covey.job().config, "registered": json.REGISTERED,
    }
    Path(HydraConfig.get().runtime.output_dir, "seen").write_text(json.dumps(seen))
    covey.job().report({"loss": cfg.lr})
    return cfg.lr * cfg.scale

if __name__ == "__main__":
    main()
"""


@pytest.fixture(autouse=True)
def _project(isolated, monkeypatch):
    monkeypatch.setattr(json, "REGISTERED", False, raising=False)
    Path("config.yaml").write_text(CONFIG)
    Path("parts.py").write_text(PARTS)
    Path("registers.py").write_text("import json\njson.REGISTERED = True\n")
    Path("train.py").write_text(TRAIN)


def seen(number, folder="s"):
    return json.loads(Path(folder, str(number), "seen").read_text())


def ran():
    values = sorted(Path("ran").read_text().split())
    Path("ran").write_text("")
    return values


def test_a_job_is_the_program_as_hydra_runs_it(multirun):
    options = "hydra.sweep.dir=s", "hydra.job.chdir=true", "hydra.sweeper.max_batch_size=2"
    said = multirun("lr=1,2,1", "+h=[4,5]", "model.width=7", *options)
    assert seen(2) == {
        "lr": 1,
        "doubled": 2,
        "width": 7,
        "number": "2",
        "cwd": os.path.abspath("s/2"),
        "cards": "",
        "index": 2,
        "registered": True,
        "config": {"lr": 1, "h": [4, 5], "model.width": 7},
    }
    assert "[train][INFO] - training at 2" in said
    assert Path("s/1/train.log").read_text().endswith("training at 2\n")
    assert Path("s/1/note").read_text() == "COMPLETED"
    command("report", "s/.covey", "--json", "a.json")
    members = sorted(json.loads(Path("a.json").read_text())["members"], key=lambda m: m["job"])
    assert [(m["config"]["lr"], m["metrics"]["result"]) for m in members] == [
        *((1, 10), (2, 20), (1, 10))
    ]


def test_failed_jobs_leave_the_others_and_run_again(multirun):
    said = multirun("lr=1,2", "fault=1,2", status=1)
    assert "KeyError: 'no such layer'" in said
    hint = re.search(r"To resume, repeat the command with (hydra.sweep.dir=(\S+) .*)", said)
    assert states(ps(f"{hint[2]}/.covey")) == ["failed", "done", "done", "failed"]
    assert Path(hint[2], "3/note").read_text() == "FAILED"
    assert len(ran()) == 4
    Path("mended").touch()
    said = multirun("lr=1,2", "fault=1,2", *hint[1].split())
    assert "#1 : lr=1 fault=2 was done before" in said
    assert ran() == ["1", "2"]


def test_a_stale_result_is_refused(multirun):
    multirun("lr=1", "hydra.sweep.dir=s")
    for name, old, new, cause in (
        ("config.yaml", "width: 3", "width: 4", "the config for lr=1 has changed"),
        ("config.yaml", "NUMBER:", "A: b, NUMBER:", "the config for lr=1 has changed"),
        ("train.py", "= width", "= width + 1", "the config for lr=1 has changed"),
        ("train.py", "* cfg.scale", "/ cfg.scale", "the code of main differs"),
        ("parts.py", "2 * x", "x + x + x", "<lambda> differs"),
        ("registers.py", "True", "1", "the module registers.py has changed"),
    ):
        edit(name, old, new)
        said = multirun("lr=1", "hydra.sweep.dir=s", "hydra.launcher.changed=error", status=1)
        assert cause in said
        assert "hydra.launcher.changed=rerun runs the jobs again" in said
        edit(name, new, old)
    multirun("lr=1", "hydra.sweep.dir=s")
    assert ran() == ["1"]


def test_only_an_edit_that_reaches_the_job_counts(multirun):
    line = "lr=1", "model.width=${scale}", "scale=2", "hydra.sweep.dir=s"
    multirun(*line)
    edit("config.yaml", "scale: 10", "scale: 11  # which is overridden")
    multirun(*line)
    assert len(ran()) == 1
    edit("config.yaml", "${double:${lr}}", "9")
    multirun(*line, "hydra.launcher.changed=keep")
    assert not ran()
    assert "has changed; running again" in multirun(*line)
    assert (seen(0)["doubled"], seen(0)["width"]) == (9, 2)


def test_a_task_from_a_module_shares_its_globals(multirun):
    Path("tasks").mkdir()
    Path("tasks/__init__.py").touch()
    Path("tasks/fit.py").write_text(
        "import hydra\nLR = None\ndef read():\n    return LR\n"
        "@hydra.main(version_base='1.3')\n"
        "def main(cfg):\n    global LR\n    LR = cfg.lr\n    print('read', read())\n"
    )
    Path("train.py").write_text("import parts, registers, tasks.fit\ntasks.fit.main()")
    assert "read 7" in multirun("+lr=7")


def test_jobs_get_cards_of_their_own(gpus, multirun, monkeypatch):
    gpus.install(Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    multirun("lr=1,2", "hydra.sweep.dir=s", "hydra.job.env_copy=[CUDA_VISIBLE_DEVICES]")
    assert sorted(seen(number)["cards"] for number in (0, 1)) == ["0", "1"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+hydra.job.env_set.CUDA_VISIBLE_DEVICES=a", "covey chooses each job's GPUs"),
        ("+hydra.launcher.n_jobs=2", "it has no option n_jobs, but only gpus, "),
        ("hydra.launcher.max_jobs=0", "covey: max_jobs must be a whole number from 1"),
    ],
)
def test_bad_options(multirun, override, message):
    assert message in multirun(override, status=1)


def test_the_manual(multirun):
    for language, code in blocks("hydra"):
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("covey"):
                assert "lr" in command(*line.split()[1:]).stdout
            else:
                multirun(*line.split()[4:])
    assert states(ps("runs/a/.covey")) == ["done"] * 3


@pytest.mark.parametrize(("version", "calls"), [("1.3", [2, 3]), ("1.4", [3])])
def test_optunas_sweeper(version, calls):
    folder = ROOT / "build/hydra" / version
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `make hydra-sweepers`")
    line = [sys.executable, "train.py", "-m", "hydra/launcher=covey", "hydra/sweeper=optuna"]
    line += ["lr=interval(0,1)", "hydra.sweeper.sampler.seed=1", "hydra.sweep.dir=s"]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    for trials in calls:
        subprocess.run([*line, f"hydra.sweeper.n_trials={trials}"], env=environment, check=True)
    rates = [seen(number)["lr"] for number in range(3)]
    assert ran() == sorted(map(str, rates))
    assert states(ps("s/.covey")) == ["done"] * 3
    assert f"version: {version}" in Path("s/2/.hydra/hydra.yaml").read_text()
    assert f"best_value: {min(rates) * 10}" in Path("s/optimization_results.yaml").read_text()


def test_other_hydra_programs_import_nothing_of_covey():
    Path("other.py").write_text(
        "import hydra, sys\n@hydra.main(version_base='1.3')\n"
        "def main(cfg):\n"
        "    print([m for m in sys.modules if m in ('torch', 'covey') or '.covey' in m])\n"
        "main()"
    )
    result = subprocess.run([sys.executable, "other.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("['hydra_plugins.covey_launcher']\n", "")
