"""Jobs that start with their packages imported must do just what they would have done cold."""

import concurrent.futures
import ctypes
import gc
import importlib
import logging.config
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch

import covey
from covey._base import libwatch
from covey._jobs.warm.restart import Restart
from fake_gpus import Card

# As with an extension module, a second import of such a package in one process would fail.
ONLY_ONCE = "import torch; torch.library.define(__name__ + '::op', '() -> ()')\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes installed modules, each of which knows the process that imported it."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)

    def write(**sources):
        for name, source in sources.items():
            path = site / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"import os, sys\nPID = os.getpid()\n{textwrap.dedent(source)}\n")
        (site / "all-1.dist-info").mkdir(exist_ok=True)
        lines = [f"{path.relative_to(site)},," for path in site.rglob("*.py")]
        (site / "all-1.dist-info/RECORD").write_text("\n".join(lines))

    return write


def make_take():
    def take(name):
        """Whether the module was imported ahead of the job, and its VALUE."""
        module = importlib.import_module(name)
        return os.getpid() != module.PID, getattr(module, "VALUE", None)

    return take


take = make_take()


def in_turn(function, items=range(3), **options):
    return covey.map(function, items, max_jobs=1, **options)


def test_later_jobs_and_calls_start_with_what_the_first_imported(install):
    lazy = "import importlib\ndef __getattr__(n): return importlib.import_module('lazy.' + n)"
    below = "class Paths: here = os.getcwd\nVALUE = [] if Paths().here() else None"
    install(lazy____init__=lazy, lazy__part="import below", below=below, inner="")
    Path("site/mine.py").write_text("import inner, os\nPID = os.getpid()")

    def work(index):
        was_hidden = not {"lazy", "below", "inner"} & sys.modules.keys()
        import lazy

        was_hidden &= "part" not in vars(lazy)
        lazy.part.below.VALUE.append(index)
        return was_hidden, take("lazy.part")[0], take("below"), take("mine")[0], take("inner")[0]

    expected = [(True, bool(i), (bool(i), [i]), False, bool(i)) for i in range(3)]
    assert in_turn(work) == expected
    assert covey.map(work, [1, 2]) == expected[1:]
    with covey.Executor() as executor:
        assert executor.submit(work, 1).result() == expected[1]


def test_after_a_jobs_first_effect_only_packages_without_compiled_code_are_warm(install):
    install(early=ONLY_ONCE, plain="", late=ONLY_ONCE + "VALUE = os.environ.get('STYLE')")

    def work(index):
        is_warm = take("early")[0]
        with open("work", "a") as file:
            file.write(str(index))
        if index:
            os.environ["STYLE"] = "dark"
        return is_warm, take("plain")[0], take("late")

    found = in_turn(work, dir="d")
    assert found == [(False, False, (False, None)), *[(True, True, (False, "dark"))] * 2]
    assert Path("work").read_text() == "012"
    assert not list(Path("d/logs").iterdir())  # no job has started again


def make_effects():
    def append():
        with open("effects", "a") as file:
            file.write("x")

    def in_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(append).result()

    def in_c():
        libc = ctypes.CDLL(None)
        libc.write(libc.open(b"effects", os.O_WRONLY | os.O_APPEND), b"x", 1)

    def send():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as endpoint:
            endpoint.sendto(b"x", "socket")

    def serve():
        with socket.socket(socket.AF_UNIX) as endpoint:
            endpoint.bind("new")
            endpoint.listen()

    # The last four raise if they are done twice.
    return {
        "thread": in_thread,
        "c": in_c,
        "program": lambda: subprocess.run(["sh", "-c", "printf x >> effects"], check=True),
        "fork": lambda: os.wait() if os.fork() else os._exit(append() or 0),
        "socket": send,
        "report": lambda: covey.job().report({"x": 1}),
        "bind": serve,
        "mknod": lambda: os.mknod("new"),
        "mkdir": lambda: os.mkdir("new"),
        "rename": lambda: os.rename("old", "new"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("what", make_effects())
def test_a_job_that_needs_a_cold_start_has_no_effect_twice(install, what):
    install(reads=ONLY_ONCE + "VALUE = os.environ.get('STYLE')")
    effect = make_effects()[what]
    Path("effects").touch(), Path("old").touch()

    def work(index):
        if index == 2:
            effect()
            print("after")
            os.environ["STYLE"] = "dark"
        return take("reads")

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("socket")
        assert in_turn(work, dir="d") == [(False, None), (True, None), (False, "dark")]
    assert Path("d/logs/2.log").read_text().count("after\n") == 1
    assert Path("effects").read_text() == "x" * (what in ("thread", "c", "program", "fork"))


def test_a_job_that_does_without_a_compiled_package_starts_again_only_once(install, caplog):
    install(common=ONLY_ONCE, one=ONLY_ONCE, other=ONLY_ONCE)

    def work(name):
        found = take("common")[0], take(name)[0]
        covey.job().report({"x": 1})
        return found

    found = in_turn(work, ["one", "other", "one", "other"], dir="d")
    assert found == [(False, False)] * 2 + [(True, False)] * 2
    assert os.listdir("d/logs") == ["1.log"]
    assert "will run again" not in caplog.text


@pytest.mark.slow
def test_a_job_that_is_being_stopped_saves_its_work_and_does_not_start_again(install, frozen):
    install(compiled=ONLY_ONCE)

    def save(*_):
        Path("saved").write_text(str(signal.getitimer(signal.ITIMER_VIRTUAL)[0] > 0))
        sys.exit(1)

    def work(index):
        if index:
            signal.signal(signal.SIGTERM, save)
            with libwatch.searching():
                frozen.unlink(missing_ok=True)
            while True:
                time.sleep(0.01)
        return take("compiled")

    with pytest.raises(covey.JobsFailed, match="timed out"):
        in_turn(work, range(2), timeout=0.1, dir="d")
    assert Path("saved").read_text() == "True"  # in the attempt that was held
    assert "attempt 2" not in Path("d/logs/1.log").read_text()


def test_no_thread_has_an_effect_while_another_asks_to_start_again(install):
    install(compiled=ONLY_ONCE)

    def work(index):
        if not index:
            return take("compiled")
        # A run that does not answer stands in for a slow one.
        os.environ["COVEY_JOB"] = f"slow-{os.getpid()}-{os.urandom(8).hex()}/1"
        with libwatch.searching():
            run = socket.socket(socket.AF_UNIX)
            run.bind(f"\0covey/{os.environ['COVEY_JOB'][:-2]}")
            run.listen()
        (restart := Restart()).hold(b"", "")
        asks = threading.Thread(target=Path("first").touch)
        goes_on = threading.Thread(target=lambda: (take("compiled"), Path("second").touch()))
        asks.start()
        with run.accept()[0]:
            goes_on.start()
            goes_on.join(0.3)
            found = os.path.exists("first"), os.path.exists("second")
        asks.join(), goes_on.join(), restart.release()
        return found

    assert in_turn(work, range(2))[1] == (False, False)
    assert os.path.exists("first")
    assert os.path.exists("second")


def test_what_changes_nothing_outside_a_job_leaves_it_warm(install):
    install(compiled=ONLY_ONCE)

    def work(_):
        print(tempfile.gettempdir(), Path("site/compiled.py").read_text())
        os.makedirs("site", exist_ok=True)
        Path("absent").unlink(missing_ok=True)
        Path(os.devnull).write_text("x")
        return take("compiled")[0]

    assert in_turn(work) == [False, True, True]


def test_a_job_that_may_have_to_start_again_does_so_before_long_work(install):
    install(compiled=ONLY_ONCE)

    def work(index):
        is_held = bool(signal.getitimer(signal.ITIMER_VIRTUAL)[0])
        if is_held and index == 2:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while True:
                pass
        return is_held, take("compiled")[0], signal.getitimer(signal.ITIMER_VIRTUAL)[0]

    assert in_turn(work) == [(False, False, 0), (True, True, 0), (False, False, 0)]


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


DEEP = """
    import collections, contextvars, copyreg, functools, logging, threading, torch._dynamo, warnings
    class Part: pass
    class Slots: __slots__ = ("x",)
    TOP = Part(); TOP.middle = Part(); TOP.middle.low = Part(); TOP.middle.low.x = 0
    SLOTS = Slots(); SLOTS.x = 0
    TABLES = {"models": {"known": 0}}
    ORDERED = type("Registry", (collections.OrderedDict,), {})()
    LOCAL = threading.local(); LOCAL.x = 0
    VARIABLE = contextvars.ContextVar("x", default=0)
    def make():
        x = 0
        def put(value):
            nonlocal x
            x = value
        return put, lambda: x
    put, get = make()
    show = functools.singledispatch(lambda _: 0)
    LOG = logging.getLogger("deep")
"""
# How to set each to N, and how to read it. 0 is what it starts as.
DEEP_SETTINGS = {
    "object": ("deep.TOP.middle.low.x = N", "deep.TOP.middle.low.x"),
    "slot": ("deep.SLOTS.x = N", "deep.SLOTS.x"),
    "table": ("deep.TABLES['models']['new'] = N", "deep.TABLES['models'].get('new', 0)"),
    "registry": ("deep.ORDERED['new'] = N", "deep.ORDERED.get('new', 0)"),
    "local": ("deep.LOCAL.x = N", "deep.LOCAL.x"),
    "variable": ("deep.VARIABLE.set(N)", "deep.VARIABLE.get()"),
    "closure": ("deep.put(N)", "deep.get()"),
    "dispatch": ("deep.show.register(int, lambda _: N)", "deep.show(1)"),
    "dynamo": (
        "torch._dynamo.config.cache_size_limit = 8 + N",
        "torch._dynamo.config.cache_size_limit - 8",
    ),
    "level": ("logging.getLogger('other').setLevel(N)", "logging.getLogger('other').level"),
    "root": ("logging.root.setLevel(30 + N)", "deep.LOG.getEffectiveLevel() - 30"),
    "handlers": (
        "deep.LOG.addHandler(logging.NullHandler(N))",
        "sum(10**i * each.level for i, each in enumerate(deep.LOG.handlers))",
    ),
    "level_name": ("logging.addLevelName(5, N)", "logging.getLevelName(5) in (1, 2)"),
    "filters": (
        "warnings.simplefilter(['ignore', 'error', 'always'][N], BytesWarning)",
        "next(f[0] for f in warnings.filters + [(0, 0, BytesWarning)] if f[2] is BytesWarning)",
    ),
    "pickling": (
        "copyreg.pickle(deep.Part, lambda _: N)",
        "copyreg.dispatch_table.get(deep.Part, int)(0)",
    ),
}


@pytest.mark.slow
def test_a_setting_deep_in_a_library_is_as_in_a_cold_job_in_any_order(install):
    imports = "import copyreg, deep, logging, torch, warnings\n"
    write_all = "\n".join(write for write, _ in DEEP_SETTINGS.values())
    read_all = "{" + ", ".join(f"{name!r}: {each[1]}" for name, each in DEEP_SETTINGS.items()) + "}"
    install(
        deep=DEEP,
        sets=f"{imports}N = 1\n{write_all}",
        resets=f"{imports}N = 0\n{write_all}",
        reads=f"{imports}VALUE = {read_all}",
    )

    def work(deeds):
        """A deed is a module to import, or a setting for the job to change."""
        exec(imports, names := {"N": 2})
        are_warm, values = [], []
        for deed in deeds.split():
            if deed in DEEP_SETTINGS:
                exec(DEEP_SETTINGS[deed][0], names)
            else:
                is_warm, value = take(deed)
                are_warm.append(is_warm), values.append(value)
        return are_warm, values, eval(read_all, names)

    def work_cold(deeds):
        loading = sys.modules["covey._jobs.warm.loading"]
        loading.intercept(loading.load)
        return work(deeds)

    first = ["reads", "sets", "resets"]
    orders = [*first, "", f"sets {' '.join(DEEP_SETTINGS)}", "sets reads"]
    orders += [f"{name} {then}" for name in DEEP_SETTINGS for then in ("sets", "reads resets")]
    in_turn(work, first)
    warm, cold = covey.map(work, orders), covey.map(work_cold, orders)
    assert [each[0] for each in warm[:5]] == [[True], [True], [True], [], [True]]
    assert [order for order, a, b in zip(orders, warm, cold, strict=True) if a[1:] != b[1:]] == []


def test_an_imports_warnings_and_log_records_meet_the_jobs_own_settings(install):
    install(
        warns="import warnings; warnings.warn('old', DeprecationWarning)",
        logs="import logging; LOG = logging.getLogger('logs.part'); LOG.info('hello')",
        quiet="import logging; LOG = logging.getLogger('quiet'); LOG.debug('hello')",
    )

    def work(index):
        was_hidden = "quiet" not in logging.root.manager.loggerDict
        if index == 2:
            warnings.simplefilter("error")
            logging.basicConfig(level=logging.INFO)
            logging.config.dictConfig({"version": 1})  # which disables the loggers that exist
            with pytest.raises(DeprecationWarning):
                take("warns")
        found = [take(name)[0] for name in ("warns", "logs", "quiet")[index == 2 :]]
        log = logging.getLogger("quiet")
        return found, was_hidden and log is sys.modules["quiet"].LOG and not log.disabled

    found = in_turn(work, dir="d")
    assert found == [([False] * 3, True), ([True] * 3, True), ([False, True], True)]
    assert Path("d/logs/2.log").read_text() == "INFO:logs.part:hello\n"


def test_once_a_job_has_built_an_optimizer_any_job_has_what_that_imports():
    covey.map(lambda _: bool(torch.optim.SGD([torch.ones(1)])), [0])
    assert covey.map(lambda _: "torch._dynamo" in sys.modules, [0]) == [True]


def test_an_executors_jobs_of_two_kinds_each_start_warm(install):
    install(one="", other="")
    with covey.Executor(max_jobs=1) as executor:
        kinds = (lambda: take("one")[0]), (lambda: bool(take("other")[0]))
        assert [executor.submit(f).result() for f in kinds * 2] == [False, False, True, True]


MISBEHAVING = {
    "thread": "import _thread, time; _thread.start_new_thread(time.sleep, (600,))",
    "file": "FILE = open(__file__)",
    "socket": "import socket; KEPT = socket.socket()",
    "fork": "os.wait() if os.fork() else os._exit(0)",
    "program": "import subprocess; subprocess.run(['sh', '-c', 'echo >> imports'])",
    "append": "with open('imports', 'a') as f: f.write('\\n')",
    "folder": "import tempfile; VALUE = tempfile.mkdtemp()",
    "lock": "import mmap; SHARED = mmap.mmap(-1, 1)",
    "signal": "import signal; signal.signal(signal.SIGUSR1, print)",
    "seeds": "import torch; torch.manual_seed(0)",
    "draws": "import numpy; VALUE = numpy.random.rand()",
    "generator": "import numpy; KEPT = numpy.random.default_rng()",
    "own_random": "import random; VALUE = random.Random().random()",
    "clock_seed": "import random, time; KEPT = random.Random(time.time())",
    "gpus": "VALUE = os.environ.get('CUDA_VISIBLE_DEVICES')",
    "gpus_in_c": "import ctypes; ctypes.CDLL(None).getenv(b'CUDA_VISIBLE_DEVICES')",
    "threads": "VALUE = dict(os.environ).get('OMP_NUM_THREADS')",
    "copy": "KEPT = dict(os.environ)",
    "job": "import covey; VALUE = covey.job().index",
    "dtype": "import torch; torch.set_default_dtype(torch.float64)",
    "attention": "import torch; torch.backends.cuda.enable_flash_sdp(False)",
    "new_path": "sys.path = [*sys.path, 'vendored']",
    "directory": "os.chdir('/')",
    "logging": "import logging; logging.disable()",
    "users": "import mine",
    "crash": "import ctypes; hasattr(sys, 'in_job') or ctypes.string_at(0)",
    "exit": "hasattr(sys, 'in_job') or sys.exit(1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("deed", [*MISBEHAVING, "hang"])
def test_a_package_that_misbehaves_is_left_to_each_job(install, deed):
    hang = "import signal; hasattr(sys, 'in_job') or (signal.alarm(1), signal.pause())"
    install(bad="import good\n" + MISBEHAVING.get(deed, hang), good="", fine="")
    Path("site/mine.py").touch()

    def work(_):
        sys.in_job = True
        return take("fine")[0], take("bad")[0], take("good")[0]

    assert in_turn(work) == [(False, False, False), (True, False, False), (True, False, True)]
    assert deed not in ("program", "append") or Path("imports").read_text() == "\n" * 3


def test_what_an_import_does_happens_in_each_job_that_makes_it_and_in_no_other(install):
    install(
        base="VALUE = 1\nNAMES = {}",
        loud="""
            import atexit, base, json, torch, warnings
            print("hello")
            atexit.register(print, "bye")
            warnings.simplefilter("error", FutureWarning)
            os.environ["LOUD"] = base.NAMES["loud"] = "1"
            base.VALUE, json.dumps, torch.nn.Linear.loud = 2, repr, True
        """,
    )

    def work(is_loud):
        import json

        import base

        print("before")
        is_warm = take("loud" if is_loud else "base")[0]
        patched = base.VALUE == 2, json.dumps is repr, hasattr(torch.nn.Linear, "loud")
        added = "LOUD" in os.environ, "loud" in base.NAMES, warnings.filters[0][2] is FutureWarning
        return is_warm, {*patched, *added}

    found = in_turn(work, [1, 0, 2], dir="d")
    assert found == [(False, {True}), (True, {False}), (True, {True})]
    logs = [Path(f"d/logs/{index}.log").read_text() for index in range(3)]
    assert logs == ["before\nhello\nbye\n", "before\n", "before\nhello\nbye\n"]


def test_a_generator_that_a_package_keeps_is_fresh_in_each_job_unless_it_is_seeded(install):
    install(keeps="import random; VALUE = random.Random(), random.Random(1)")

    def draw(_):
        is_warm, generators = take("keeps")
        return is_warm, *(each.random() for each in generators)

    is_warm, fresh, seeded = zip(*in_turn(draw), strict=True)
    assert (is_warm, len(set(fresh)), len(set(seeded))) == ((False, True, True), 3, 1)


def test_a_package_does_not_bring_the_one_that_patched_it(install):
    install(base="VALUE = 1", patcher="import base; base.VALUE = 2")
    found = in_turn(lambda name: take(name) and take("base")[1], ["patcher", "base", "patcher"])
    assert found == [2, 1, 2]


def test_an_import_changes_another_packages_object_only_in_the_jobs_that_make_it(install):
    install(
        base="class Config: pass\nCONFIG = Config(); CONFIG.bits, CONFIG.names = 32, {}",
        wide="import base; base.CONFIG.bits = base.CONFIG.names['wide'] = 64",
    )

    def work(name):
        config = importlib.import_module("base").CONFIG
        return take(name)[0], config.bits, config.names

    wide = 64, {"wide": 64}
    found = in_turn(work, ["wide", "base", "wide"])
    assert found == [(False, *wide), (True, 32, {}), (True, *wide)]


def test_an_import_adds_to_the_path_and_the_filters_that_the_job_has_then(install):
    install(adds="import warnings; warnings.simplefilter('error', BytesWarning); sys.path += ['x']")

    def work(_):
        sys.path, before = sys.path[:], warnings.filters[:]
        with warnings.catch_warnings():
            is_warm, first = take("adds")[0], warnings.filters[0][2]
        return is_warm, sys.path[-1], first, warnings.filters == before

    assert in_turn(work, range(2)) == [(warm, "x", BytesWarning, True) for warm in (False, True)]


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


@pytest.mark.slow
def test_a_package_may_count_the_gpus_but_not_start_cuda(gpus, install):
    gpus.install(Card(), Card())
    start = "import ctypes; VALUE = ctypes.CDLL('libcuda.so.1').cuInit(0)"
    install(counts="import torch; VALUE = torch.cuda.device_count()", starts=start)

    def work(_):
        return take("counts"), torch.cuda.device_count(), take("starts")

    for count in (1, 2):
        found = in_turn(work, range(2), gpus=count)
        assert found == [((is_warm, count), count, (False, 0)) for is_warm in (False, True)]


@pytest.mark.slow
def test_scikit_learn_starts_warm_with_the_same_draws_and_threads():
    def work(_):
        from sklearn.linear_model import LogisticRegression

        draws = random.random(), np.random.rand(), torch.rand(()).item()
        fitted = LogisticRegression().fit(np.random.rand(20, 2), [0, 1] * 10)
        pools = sorted((p["filepath"], p["num_threads"]) for p in threadpoolctl.threadpool_info())
        # A warm server's objects are frozen, and so not listed.
        is_warm = not any(each is LogisticRegression for each in gc.get_objects())
        return is_warm, (draws, fitted.coef_.tolist(), pools)

    (cold,), (warm,) = (covey.map(work, [0], seed=1) for _ in range(2))
    assert (cold[0], warm[0]) == (False, True)
    assert cold[1] == warm[1]
