"""Hands a fleet's history to the covey command, which ranks and draws it as it does a run."""

import html
import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from covey._jobs import labels, wire
from covey._library import built_file

if TYPE_CHECKING:
    from covey._fitting import History

File = str | os.PathLike[str]


def _column(history: "History", metric: str) -> str:
    """As for a policy, a metric is the validation's, or without one the training loss."""
    if metric in history.validation:
        return f"validation.{metric}"
    return "train.loss" if metric == "loss" else metric


def _settings(history: "History", configs: Sequence[Mapping[str, Any]] | None) -> list[str]:
    count = len(history.configs)
    given = [{}] * count if configs is None else list(configs)
    if len(given) != count or not all(isinstance(own, Mapping) for own in given):
        raise ValueError(f"configs must hold a dict for each of the {count} members")
    varied = history._origins[0].keys() if history._origins else ()
    return [
        json.dumps(labels.plain({**known, **own, **{key: known[key] for key in varied}}))
        for known, own in zip(history.configs, given, strict=True)
    ]


def _describe(history: "History", configs: Sequence[Mapping[str, Any]] | None) -> Iterator[bytes]:
    """For src/cli/report/from_fleet.c."""
    tables = {"train.loss": history.loss}
    tables |= {f"validation.{name}": table for name, table in history.validation.items()}
    curves = {name: t.detach().to("cpu", torch.float64).T.numpy() for name, t in tables.items()}
    for member, settings in enumerate(_settings(history, configs)):
        before = history._epochs_before[member] if history._epochs_before else 0
        stop = history.stopped.get(member)
        epochs = None if stop is None else max(stop - before, 0)
        own = [part for name, t in curves.items() for part in (name, t[member, :epochs].tobytes())]
        yield wire.message("member", "done" if stop is None else "stopped", settings, before, *own)
    for copy in history.lineage:
        values = json.dumps(labels.plain(copy.config))
        yield wire.message("copy", copy.member, copy.donor or 0, copy.step, values)
    if history._ranking:
        policy, metric, mode = history._ranking
        yield wire.message("policy", policy, _column(history, metric), mode == "max")


def _run(history: "History", configs: Sequence[Mapping[str, Any]] | None, flags: list[str]) -> str:
    done = subprocess.run(
        [built_file("covey"), "--report", *flags],
        input=b"".join(_describe(history, configs)),
        capture_output=True,
    )
    if done.returncode or not done.stdout:
        problem = wire.text(done.stderr).strip().removeprefix("covey: ")
        kind = OSError if problem.startswith("cannot write") else ValueError
        raise kind(problem or f"the report ended with status {done.returncode}")
    return wire.text(done.stdout)


def report(
    history: "History",
    files: Mapping[str, File | None],
    configs: Sequence[Mapping[str, Any]] | None,
    metric: str | None,
    mode: str | None,
) -> str:
    if (metric is None) != (mode is None) or mode not in (None, "min", "max"):
        raise ValueError('metric and mode go together, and mode is "min" or "max"')
    flags = [
        f"--{kind}={os.path.abspath(path)}" for kind, path in files.items() if path is not None
    ]
    if metric is not None:
        flags.append(f"--{mode}imize={_column(history, metric)}")
    return _run(history, configs, flags).rstrip("\n")


def for_notebook(history: "History") -> str:
    """In a frame, so that the page's style and script cannot reach the notebook."""
    page = html.escape(_run(history, None, ["--html"]))
    style = "width: 100%; height: 720px; border: 0; resize: vertical"
    return (
        f'<iframe sandbox="allow-scripts" title="Fleet" style="{style}" srcdoc="{page}"></iframe>'
    )
