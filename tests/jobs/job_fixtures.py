"""Fixtures for the tests that start jobs."""

import json
import os
import subprocess
import tempfile
import textwrap

import pytest

import covey
from covey._jobs.process import server
from fake_gpus import Machine, build_doubles
from helpers import COVEY, hear_interrupts


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """A folder and a ledger of its own, and no real GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COVEY_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubles")
    build_doubles(folder)
    return folder


@pytest.fixture
def gpus(isolated, doubles, tmp_path, monkeypatch):
    machine = Machine(tmp_path / "gpus")
    monkeypatch.setenv("FAKE_GPUS", str(machine.folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(doubles))
    monkeypatch.setenv("PATH", str(doubles), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    yield machine
    machine.vacate()


@pytest.fixture
def host(doubles, tmp_path, monkeypatch):
    """The folder of tests/doubles/host.c."""
    folder = tmp_path / "host"
    folder.mkdir()
    monkeypatch.setenv("FAKE_HOST", str(folder))
    monkeypatch.setenv("LD_PRELOAD", str(doubles / "host.so"))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    return folder


@pytest.fixture
def frozen(host, monkeypatch):
    """While this file is there, no time limit of covey.map runs out."""
    monkeypatch.setattr(server, "_current", None)  # so that later tests get the usual one back
    covey.map(abs, [0])  # which starts a server while its clock still runs
    (host / "frozen").touch()
    return host / "frozen"


@pytest.fixture
def start():
    """Starts a process, or the command, and sees that it ends with the test."""
    started = []

    def start_process(*arguments, program=(COVEY,), **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        line = [*program, *map(str, arguments)]
        started.append(subprocess.Popen(line, text=True, preexec_fn=hear_interrupts, **streams))
        return started[-1]

    yield start_process
    for process in started:
        process.kill()
        process.__exit__(None, None, None)


@pytest.fixture(scope="session")
def loopback_only():
    if "COVEY_TEST_OFFLINE" not in os.environ:
        pytest.skip("`make test-offline` runs it, where there is no network")
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    assert [link["ifname"] for link in links if link] == ["lo"]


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
