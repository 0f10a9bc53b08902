"""A job makes an import for itself if that would read something else in it."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

import covey
from warm_packages import ONLY_ONCE, in_turn, take

FILE_TESTS = {
    "exists": "os.path.exists('folder/new')",
    "path": "__import__('pathlib').Path('folder/new').is_file()",
    "access": "os.access('folder/new', os.R_OK)",
    "in_c": "not __import__('ctypes').CDLL(None).access(b'folder/new', 0)",
    "size": "os.path.getsize('folder/old') > 0",
    "mode": "os.access('folder/program', os.X_OK)",
    "link": "os.readlink('folder/link') == 'new'",
    "listing": "'new' in os.listdir('folder')",
    "glob_on_path": "bool(__import__('glob').glob('site/*.cfg'))",
    "own_folder": "'new' in os.listdir(os.path.dirname(__file__))",
}


@pytest.mark.slow
def test_an_import_that_tests_a_file_sees_it_as_it_is_in_the_job(install):
    install(**{f"by_{name}____init__": f"VALUE = {test}" for name, test in FILE_TESTS.items()})
    os.mkdir("folder"), os.symlink("old", "folder/link")
    Path("folder/old").touch(), Path("folder/program").touch()

    def work(index):
        if index == 2:
            for name in ("folder/new", "folder/old", "site/a.cfg", "site/by_own_folder/new"):
                Path(name).write_text("x")
            os.chmod("folder/program", 0o700)
            os.remove("folder/link"), os.symlink("new", "folder/link")
        return {name: take(f"by_{name}") for name in FILE_TESTS}

    _, same, changed = in_turn(work)
    assert same == {name: (name not in ("listing", "glob_on_path"), False) for name in FILE_TESTS}
    assert changed == dict.fromkeys(FILE_TESTS, (False, True))


def make_changes():
    def replace_clock():
        importlib.import_module("time").time = lambda: "new"

    def shadow():
        (covey.job().dir / "optional.py").write_text("")
        sys.path.insert(0, str(covey.job().dir))

    return {
        "variable": ("VALUE = os.getenv('MODE')", lambda: os.environ.update(MODE="new"), "new"),
        "prefix": (
            "VALUE = [n for n in os.environ if n.startswith('MODE_')]",
            lambda: os.environ.update(MODE_A="1"),
            ["MODE_A"],
        ),
        "dtype": (
            "import torch; VALUE = torch.ones(1).dtype",
            lambda: torch.set_default_dtype(torch.float64),
            torch.float64,
        ),
        "directory": ("VALUE = os.getcwd()", lambda: os.chdir("/"), "/"),
        "setting": ("import base; VALUE = base.get()", lambda: sys.modules["base"].put(2), 2),
        "function": (
            "import base\ndef read(): return base.X\nVALUE = read()",
            lambda: sys.modules["base"].put(2),
            2,
        ),
        "object": (
            "import base; VALUE = base.CONFIG.bits",
            lambda: setattr(sys.modules["base"].CONFIG, "bits", 64),
            64,
        ),
        "class": (
            "from base import Config; VALUE = Config().bits",
            lambda: setattr(sys.modules["base"].Config, "bits", 64),
            64,
        ),
        "arguments": (
            "import argparse; VALUE = argparse.ArgumentParser().parse_known_args()[1]",
            lambda: setattr(sys, "argv", ["train", "--fast"]),
            ["--fast"],
        ),
        "patch": ("from time import time; VALUE = time()", replace_clock, "new"),
        "path": (
            "from importlib.util import find_spec; VALUE = bool(find_spec('optional'))",
            shadow,
            True,
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize("start", ["", ONLY_ONCE], ids=["plain", "only_once"])
@pytest.mark.parametrize("what", make_changes())
def test_a_job_that_changes_something_before_an_import_sees_the_effect(
    install, caplog, what, start
):
    source, change, expected = make_changes()[what]
    base = """
        X = 1
        def get(): return X
        def put(x): globals()["X"] = x
        class Config: bits = 32
        CONFIG = Config()
        CONFIG.bits = 32
    """
    install(base=base, reads=start + source)

    def work(index):
        take("base")
        if index == 2:
            change()
        return take("reads")

    found = in_turn(work, dir="d")
    assert [is_warm for is_warm, _ in found] == [False, True, False]
    assert found[1][1] != found[2][1] == expected
    assert Path("d/logs/2.log").exists() == bool(start)  # which says that it has run again
    assert "will run again" not in caplog.text


def test_a_setting_that_an_import_does_not_read_keeps_a_job_warm(install):
    install(base="VERBOSE = True\ndef get(): return 1", reads="import base; VALUE = base.get()")

    def work(_):
        importlib.import_module("base").VERBOSE = False
        return take("reads")

    assert in_turn(work, range(2)) == [(False, 1), (True, 1)]


def test_jobs_that_all_set_a_variable_run_once(install):
    install(reads=ONLY_ONCE + "VALUE = os.getenv('MODE')", other="")

    def work(mode):
        os.environ["MODE"] = mode
        return take("reads"), take("other")[0]

    found = in_turn(work, "abc", dir="d")
    assert found == [((False, "a"), False), ((False, "b"), True), ((False, "c"), True)]
    assert not list(Path("d/logs").iterdir())


def test_the_callers_settings_and_a_new_version_reach_the_import(install, monkeypatch, request):
    install(reads="import torch; VALUE = os.getenv('MODE'), torch.ones(1).dtype")

    def run():
        return in_turn(lambda _: take("reads"), range(2))

    assert run()[1] == (True, (None, torch.float32))
    monkeypatch.setenv("MODE", "a")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert run() == [(False, ("a", torch.float64)), (True, ("a", torch.float64))]
    install(reads="VALUE = 2")
    assert run() == [(False, 2), (True, 2)]


def test_a_plug_in_that_is_installed_between_calls_is_found(install):
    install(host="import importlib.metadata as m; VALUE = [*m.entry_points(group='hosted').names]")

    def run():
        return in_turn(lambda _: take("host"), range(2))

    assert run() == [(False, []), (True, [])]
    Path("site/guest-1.dist-info").mkdir()
    Path("site/guest-1.dist-info/METADATA").write_text("Name: guest\nVersion: 1")
    Path("site/guest-1.dist-info/entry_points.txt").write_text("[hosted]\nguest = guest")
    assert run() == [(False, ["guest"]), (True, ["guest"])]


def test_a_file_that_an_import_reads_is_an_input_of_a_warm_job(install):
    install(reads="with open('settings') as f: VALUE = f.read()")
    Path("settings").write_text("old")

    def run(**options):
        return in_turn(lambda _: take("reads"), [0], **options)

    assert run() + run(dir="d") == [(False, "old"), (True, "old")]
    Path("settings").write_text("newer")
    with pytest.raises(ValueError, match="settings"):
        run(dir="d")
    assert run(dir="d", changed="rerun") == [(False, "newer")]
