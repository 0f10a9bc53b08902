"""What pip installs, the man page and the shells' completions. ctest has `cmake --install`."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGING = ROOT / "packaging"
RHEL8 = ROOT / "build/rhel8"

USE = """
import covey, os, torch
from covey._base.libcovey import lib
for path in (covey.__file__, lib._name):
    assert os.path.samefile(os.path.dirname(path), "site/covey"), path
fleet = covey.Fleet([torch.nn.Linear(2, 3)], engine="native")
print(list(fleet.predict(torch.ones(5, 2)).shape), covey.map(abs, [-1]))
"""
# Prints the version of glibc, and whether pidfd_open is missing.
SYSTEM = """
import ctypes, errno, os
ctypes.CDLL(None, use_errno=True).syscall(434, os.getpid(), 0)
print(os.confstr("CS_GNU_LIBC_VERSION"), ctypes.get_errno() == errno.ENOSYS)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # which compiles fastest
    copy = tmp_path / "project"
    for name in ("include", "src", "python", "packaging"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CMakeLists.txt", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(package, project):
    site = project.parent / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    shutil.rmtree(project)
    return site


def use(site, python=sys.executable, dependencies=None, launcher=()):
    # With -S, the editable install's hook does not run, and only its dependencies are found.
    dependencies = dependencies or sysconfig.get_path("purelib")
    environment = {**os.environ, "PYTHONPATH": f"{site}:{dependencies}"}
    line = [*launcher, python, "-S", "-c", USE]
    assert run(*line, cwd=site.parent, env=environment) == "[1, 5, 3] [1]\n"
    (site.parent / "table").write_text(f'{{"seed": {"9" * 30}, "word": "x42"}}')
    line = [*launcher, site / "bin/covey", "run", r"--metric=n=\d+", "--table=table", "--json"]
    line += ["--", "/bin/echo", "{word}", "{seed}"]
    assert '"n": 42' in run(*line, cwd=site.parent, env={})


def use_on_rhel8(site):
    python, launcher = RHEL8 / "bin/python", RHEL8 / "bin/old-kernel"
    assert run(launcher, python, "-c", SYSTEM) == "glibc 2.28 True\n"
    patchelf = Path(sys.executable).with_name("patchelf")
    loader = Path(run(patchelf, "--print-interpreter", python).strip())
    for command in (site / "bin/covey", site / "covey/covey"):
        assert run(patchelf, "--print-interpreter", command) == "/lib64/ld-linux-x86-64.so.2\n"
        run(patchelf, "--set-interpreter", loader, command)
        run(patchelf, "--force-rpath", "--set-rpath", loader.parent, command)
    use(site, python, next(ROOT.glob(".venv/lib/*/site-packages")), [launcher])


@pytest.mark.slow
@pytest.mark.skipif(
    not RHEL8.exists() and "CI" not in os.environ,
    reason="`make test-slow` makes the stand-in for RHEL 8, with micromamba",
)
def test_the_sdist_makes_a_wheel_that_needs_only_the_libc_of_rhel8(project, tmp_path):
    run(
        ROOT / "scripts/dist",
        tmp_path / "dist",
        cwd=project,
        env={**os.environ, "PYTHON": sys.executable},
    )
    wheel, source = sorted((tmp_path / "dist").iterdir(), key=lambda path: path.suffix != ".whl")
    assert "manylinux_2_28_x86_64" in wheel.name
    assert "-py3-none-" in wheel.name
    with tarfile.open(source) as archive:
        assert any(name.endswith("/include/covey.h") for name in archive.getnames())
    site = install(wheel, project)
    binaries = [site / "bin/covey", site / "covey/covey", *site.rglob("*.so*")]
    assert len(binaries) == 5
    dynamic = run("readelf", "--dynamic", *binaries)
    assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic)
    needed = re.findall(r"NEEDED.*\[(lib.*?)\.so", dynamic)
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread"}
    assert "University of Cambridge" in next(site.glob("*/licenses/PCRE2.txt")).read_text()
    assert "Metaparadigm" in next(site.glob("*/licenses/json-c.txt")).read_text()
    assert [path.name for path in site.glob("hydra_plugins/*.py")] == ["covey_launcher.py"]
    shared = sorted(path.name for path in (site / "share").rglob("*") if path.is_file())
    assert shared == ["_covey", "covey", "covey.1", "covey.fish"]
    use_on_rhel8(site)


@pytest.mark.slow
def test_pip_installs_it_from_git(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=project)
    use(install(f"git+{project.as_uri()}", project))


def test_the_man_page_and_the_completions_are_current():
    made = runpy.run_path(str(ROOT / "scripts/describe_command.py"))["files"]()
    assert {name: (PACKAGING / name).read_text() for name in made} == made, "run `make format`"


def test_the_man_page_has_every_flag():
    line = ["man", "--warnings", "--local-file", PACKAGING / "covey.1"]
    page = subprocess.run(line, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"})
    assert page.stderr == ""
    sources = "".join(path.read_text() for path in (ROOT / "src/cli").glob("*.c"))
    flags = set(re.findall(r'\{"(--[a-z-]+)", [A-Z]', sources))
    assert len(flags) > 30
    assert flags - set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", page.stdout, re.MULTILINE)) == set()


# Each is given the completion's file and the line so far, and prints what Tab offers.
COMPLETERS = {
    "bash": """source "$0"; read -ra COMP_WORDS <<<"$1"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _covey covey "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"; true""",
    "fish": "source $argv[1]; complete --do-complete $argv[2] | cut -f 1",
    "zsh": r"""mkdir ~/functions; cp $0 ~/functions/_covey
        zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell 'fpath=(~/functions $fpath); autoload compinit; compinit -D -u'
        zpty -w shell 'covey() { print -r -- "<""<${@[-1]}>>" }'
        zpty -w shell $1$'\t'; zpty -r shell said '*<<*>>*'; print -r -- ${${said##*<<}%>>*}""",
}


@pytest.mark.parametrize("shell", COMPLETERS)
@pytest.mark.parametrize(
    ("line", "offer"),
    [
        ("covey rep", "report"),
        ("covey run --gpu-m", "--gpu-memory"),
        ("covey run --policy e", "early-stopping"),
        ("covey run --table r.", "r.csv"),
        ("covey report --best r", "runs"),
    ],
)
def test_tab_completes(shell, line, offer, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "r.csv").touch()
    options = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": tmp_path}}
    output = run(shell, "-c", COMPLETERS[shell], PACKAGING / f"covey.{shell}", line, **options)
    assert output.strip().rstrip("/") == offer
