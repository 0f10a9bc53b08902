"""The covey command ranks and draws a history, or a list of results, as it does a run."""

import os
import subprocess
from collections.abc import Iterable, Mapping

from covey._base import wire
from covey._base.libcovey import built_file

File = str | os.PathLike[str]
Names = str | Iterable[str]


def names_in(over: Names | None) -> list[str] | None:
    if over is None:
        return None
    names = list(over) if isinstance(over, Iterable) and not isinstance(over, str) else [over]
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(
            f"over must be a setting's name, a list of names, or [] for no groups, not {over!r}"
        )
    return names


def flags_for(
    files: Mapping[str, File | None], metric: str | None, mode: str | None, over: list[str] | None
) -> list[str]:
    if (metric is None) != (mode is None) or mode not in (None, "min", "max"):
        raise ValueError('metric and mode go together, and mode is "min" or "max"')
    flags = [
        f"--{kind}={os.path.abspath(path)}" for kind, path in files.items() if path is not None
    ]
    if metric is not None:
        flags.append(f"--{mode}imize={metric}")
    if over is not None:
        flags += ["--over=" + name.replace(",", "\\,") for name in over] or ["--ungrouped"]
    return flags


def run(messages: Iterable[bytes], flags: list[str]) -> str:
    """Gives what the command prints. src/report/from_python.c reads the messages."""
    done = subprocess.run(
        [built_file("covey"), "--report", *flags], input=b"".join(messages), capture_output=True
    )
    if done.returncode or not done.stdout:
        problem = wire.text(done.stderr).strip().removeprefix("covey: ")
        kind = OSError if problem.startswith("cannot write") else ValueError
        raise kind(problem or f"the report ended with status {done.returncode}")
    return wire.text(done.stdout)
