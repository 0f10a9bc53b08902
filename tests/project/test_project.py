"""The header against its binding, the public names and the list of ops."""

import ast
import ctypes
import enum
import re
import runpy
import subprocess
from pathlib import Path

import covey
from covey._base import libcovey

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_binding_matches_the_header(tmp_path):
    facts = [f"COVEY_MAX_RANK == {libcovey.MAX_RANK}"]
    for kind in vars(libcovey).values():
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
    public = [name for name in dir(covey) if name[0] != "_" and name not in covey._INTEGRATIONS]
    assert public == sorted(covey.__all__) == sorted(f"{fleets} {jobs} {spaces}".split())
    declared = re.findall(r"COVEY_API [^(]*?(covey_\w+)\(", (ROOT / "include/covey.h").read_text())
    exported = run("nm", "--dynamic", "--defined-only", "-j", libcovey.lib._name).split()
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


def test_the_list_of_ops_is_current():
    page = runpy.run_path(str(ROOT / "scripts/list_ops.py"))["page"]()
    assert (ROOT / "docs/ops.md").read_text() == page, "run `make format`"
