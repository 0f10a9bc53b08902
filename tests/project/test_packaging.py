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

USE = """
import covey, torch
assert "site" in covey.__file__
fleet = covey.Fleet([torch.nn.Linear(2, 3)], engine="native")
print(list(fleet.predict(torch.ones(5, 2)).shape), covey.map(abs, [-1]))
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


def install_and_use(package, project):
    folder, site = project.parent, project.parent / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    shutil.rmtree(project)
    # With -S, the editable install's hook does not run, and only its dependencies are found.
    environment = {**os.environ, "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    assert run(sys.executable, "-S", "-c", USE, cwd=folder, env=environment) == "[1, 5, 3] [1]\n"
    line = [site / "bin/covey", "run", r"--metric=n=\d+", "--json", "--", "/bin/echo", "x42"]
    assert '"n": 42' in run(*line, cwd=folder, env={})
    return site


@pytest.mark.slow
def test_the_sdist_makes_a_manylinux_wheel_that_needs_only_libc(project, tmp_path):
    run(
        ROOT / "scripts/dist",
        tmp_path / "dist",
        cwd=project,
        env={**os.environ, "PYTHON": sys.executable},
    )
    wheel, source = sorted((tmp_path / "dist").iterdir(), key=lambda path: path.suffix != ".whl")
    assert "-py3-none-manylinux" in wheel.name
    with tarfile.open(source) as archive:
        assert any(name.endswith("/include/covey.h") for name in archive.getnames())
    site = install_and_use(wheel, project)
    binaries = [site / "bin/covey", site / "covey/covey", *site.rglob("*.so*")]
    assert len(binaries) == 5
    needed = re.findall(r"NEEDED.*\[(lib.*?)\.so", run("readelf", "--dynamic", *binaries))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread"}
    assert "University of Cambridge" in next(site.glob("*/licenses/PCRE2.txt")).read_text()
    assert "Metaparadigm" in next(site.glob("*/licenses/json-c.txt")).read_text()
    assert [path.name for path in site.glob("hydra_plugins/*.py")] == ["covey_launcher.py"]
    shared = sorted(path.name for path in (site / "share").rglob("*") if path.is_file())
    assert shared == ["_covey", "covey", "covey.1", "covey.fish"]


@pytest.mark.slow
def test_pip_installs_it_from_git(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=project)
    install_and_use(f"git+{project.as_uri()}", project)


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
