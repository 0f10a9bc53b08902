"""What programs rely on under Hydra's own launcher, where all jobs run in the program's process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hydra_programs import edit, write

pytestmark = pytest.mark.slow


def program(body, top="", config="x: 0"):
    main = "@hydra.main(config_path='.', config_name='config', version_base='1.3')\ndef main(cfg):"
    write(
        config_yaml=config,
        train_py="import hydra, json, os, sys\nfrom omegaconf import OmegaConf\n"
        f"{top}\n{main}\n    {body}\nif __name__ == '__main__':\n    main()\n",
    )


def printed(said):
    return sorted(re.findall(r"^got (.*)", said, re.MULTILINE))


def hint_in(said):
    return shlex.split(re.findall("repeat the command with (.*)", said)[-1])


def test_an_edit_during_the_sweep_reaches_no_job(multirun):
    write(
        net_py="import layers\ndef make():\n    return layers.WIDTH",
        layers_py="WIDTH = 1",
        early_py="def rate():\n    return 2",
        seeds_py="import random\nrandom.seed(1)",
        edit_sh="sed -i 's/ [12]$/ 30/' layers.py early.py",
    )
    program(
        "print('got', hydra.utils.instantiate(cfg.net), early.rate(), random.random())\n"
        "    os.system('sh edit.sh')",
        "import early, random, seeds",
        "x: 0\nname: net\nnet: {_target_: '${name}.make'}",
    )
    line = "x=1,2,3", "hydra.sweep.dir=s", "hydra.launcher.max_jobs=1", "hydra.launcher.seed=0"
    line += "hydra.sweeper.max_batch_size=2", "hydra.launcher.changed=error"
    lines = printed(multirun(*line))
    assert [each.split()[:2] for each in lines] == [["1", "2"]] * 3
    assert len(set(lines)) == 3  # though a module seeds as it is imported
    assert "differs" in multirun(*line, status=1)


TOP_LEVEL = """
import settings, subprocess, time, torch
from settings import NETS
torch.manual_seed(7)
settings.SIZE = 2
NETS['mine'] = 1
settings.choose('b')
OmegaConf.register_new_resolver('twice', lambda x: 2 * x)
def child(rank, cfg):
    import covey
    print('got spawned', cfg.y, covey.job().config)
def start_a_process(cfg):
    if cfg.x == 2:
        torch.multiprocessing.spawn(child, (cfg,))
    elif 'LOCAL_RANK' in os.environ:
        os.write(int(os.environ['JOINED']), b'1')
        time.sleep(1.5)  # longer than a stray process may stay
        print('got the last word')
    else:  # as Lightning's DDP does, which does not wait for the end
        joined, joins = os.pipe()
        line = [sys.executable, '-m', sys.modules['__main__'].__spec__.name, *sys.argv[1:]]
        variables = os.environ | {'LOCAL_RANK': '1', 'JOINED': str(joins)}
        subprocess.Popen(line, env=variables, pass_fds=[joins])
        os.close(joins)
        os.read(joined, 1)
"""


def test_what_the_scripts_top_level_does_reaches_the_jobs():
    """In a process of its own, since such a program imports covey after all its modules."""
    write(
        settings_py="SIZE, NETS, MODE = 1, {}, ['a']\ndef choose(mode):\n    MODE[0] = mode",
        net_py="import settings as s\ndef make():\n    return s.SIZE, list(s.NETS), s.MODE",
    )
    program(
        "print('got', *hydra.utils.instantiate(cfg.net), torch.rand(1).item())\n"
        "    start_a_process(cfg)",
        TOP_LEVEL,
        "x: 0\ny: ${twice:${x}}\nnet: {_target_: net.make}",
    )
    line = [sys.executable, "train.py", "-m", "hydra/launcher=covey", "x=1,2"]
    said = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    draws = [
        torch.rand(1, generator=torch.Generator().manual_seed(seed)).item() for seed in (7, 7, 8)
    ]
    expected = [f"2 ['mine'] ['b'] {draw}" for draw in draws]
    assert printed(said) == sorted([*expected, "spawned 4 {'x': 2}", "the last word"])


SCHEMA = """
import dataclasses, enum
from hydra.core.config_store import ConfigStore
class Size(enum.Enum):
    SMALL = 1
@dataclasses.dataclass
class Net:
    size: Size = Size.SMALL
    def width(self):
        return self.size.value * 8
ConfigStore.instance().store(name='schema', node=Net, package='net')
"""


def test_a_schemas_methods_are_an_input(multirun):
    body = "print('got', OmegaConf.to_object(cfg.net).width())"
    program(body, SCHEMA, "defaults: [schema, _self_]")
    line = "hydra.sweep.dir=s", "hydra.launcher.changed=error"
    assert printed(multirun(*line)) == ["8"]
    assert "was done before" in multirun(*line)
    edit("train.py", "* 8", "* 9")
    assert "the config for the job has changed" in multirun(*line, status=1)


GATHER = """
from hydra.experimental.callback import Callback
class Gather(Callback):
    def __init__(self):
        self.values = []
    def on_job_end(self, config, job_return, **_):
        folder = os.path.basename(config.hydra.runtime.output_dir)
        self.values.append([folder, job_return.cfg.number, job_return.return_value])
    def on_multirun_end(self, config, **_):
        print('got', json.dumps(self.values))
"""


def test_a_callback_gathers_the_results_of_jobs_that_still_stand(multirun):
    config = "x: 0\nnumber: ${hydra:job.num}\nhydra: {callbacks: {a: {_target_: __main__.Gather}}}"
    program("print(sys.argv); return cfg.x * 10", GATHER, config)
    multirun("x=2", "hydra.sweep.dir=old", "hydra.job.chdir=true")
    os.rename("old", "s")
    line = "x=1,2", "hydra.sweep.dir=s", "hydra.job.chdir=true", "hydra.launcher.changed=error"
    said = multirun(*line)
    assert "#0 : x=2 was done before" in said
    assert json.loads(*printed(said)) == [["1", 1, 10], ["0", 0, 20]]
    shutil.rmtree("s/1")
    assert "the output folder ../1 has gone" in multirun(*line, status=1)


def test_the_hint_keeps_folders_apart_that_depend_on_the_job(multirun):
    config = "x: 0\nname: x${x}/${now:%H-%M-%S.%f}\nhydra: {sweep: {dir: '${name}', subdir: out}}"
    program("assert cfg.x == 1 or os.path.exists('mended'); print('got', cfg.x)", "", config)
    said = multirun("x=1,2", status=1)
    Path("mended").touch()
    said = multirun("x=1,2", *hint_in(said))
    assert printed(said) == ["2"]
    assert "AssertionError" not in said
    assert sorted(path.parts[0] for path in Path().glob("x*/*/out")) == ["x1", "x2"]


LOOK_UPS = """
import math, threading
UNUSED = threading.Lock()
def make_a():
    return 'made'
OmegaConf.register_new_resolver('eval', lambda text: eval(text))
"""


def test_odd_jobs_end_as_they_would_alone(multirun):
    program(
        "print('1%\\r100%\\ngot', globals()['make_' + cfg.x](), cfg.a); return [threading.Lock()]",
        LOOK_UPS,
        "x: a\na: ${eval:'math.isqrt(9)'}\nhydra: {sweep: {subdir: '${${x}}'}}",
    )
    said = multirun("x=b,a", "hydra.launcher.max_jobs=1", status=1)
    assert "#0 : x=b failed: omegaconf.errors.InterpolationKeyError" in said
    assert "1%\r100%\ngot made 3" in said
    assert "the return value[0], a lock, cannot be pickled" in said
    assert "#1 : x=a is done" in said
