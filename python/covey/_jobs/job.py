"""What a running job knows of itself."""

import functools
import json
import operator
import os
import socket
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from covey._interrupt import Interrupts
from covey._jobs import wire


class _Line:
    """One process's connection to its run."""

    def __init__(self, address: str) -> None:
        self.pid = os.getpid()
        name, _, self._token = address.partition("/")
        self._lock = threading.RLock()
        self._channel = wire.Channel(socket.socket(socket.AF_UNIX))
        self._channel.ended = self._channel.socket.connect_ex(f"\0covey/{name}") != 0

    def ask(self, verb: str, *values: wire.Value) -> None:
        with self._lock, Interrupts():
            if not self._channel.ended:
                self._channel.send(wire.message(verb, self._token, *values))
            answer = self._channel.wait()
        if answer != [b"ok"]:
            cause = wire.text(answer[1]) if answer else "it has ended"
            raise RuntimeError(f"cannot reach this job's run: {cause}")


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it is a {type(value).__name__}")
    return value.tolist()


def _packed(metrics: Mapping[str, Any]) -> bytes:
    if not isinstance(metrics, Mapping) or not metrics:
        raise TypeError(f"report takes names with values, such as {{'loss': 0.3}}, not {metrics!r}")
    fields = []
    for name, value in metrics.items():
        if not isinstance(name, str) or "\0" in name:
            raise TypeError(f"a metric's name must be text, not {name!r}")
        try:
            fields += [name, json.dumps(value, default=_plain)]
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the metric {name} must be a number, text or a list: {error}"
            ) from None
    return wire.pack(*fields)


class Job:
    """The job that this process belongs to, or a stand-in outside any."""

    def __init__(self) -> None:
        self._address = os.environ.get("COVEY_JOB")
        self._variables = dict(os.environ) if self._address else {}
        self._line: _Line | None = None
        self.index = int(self._variables.get("COVEY_JOB_INDEX", 0))
        self.seed = int(self._variables.get("COVEY_JOB_SEED", torch.initial_seed() % 2**31))
        self.config: Any = {}

    @functools.cached_property
    def device(self) -> torch.device:
        if self._address:
            has_gpu = self._variables["COVEY_JOB_GPUS"] != "0"
        else:
            has_gpu = torch.cuda.is_available()
        return torch.device("cuda:0" if has_gpu else "cpu")

    @functools.cached_property
    def dir(self) -> Path:
        return Path(self._variables.get("COVEY_JOB_DIR") or tempfile.mkdtemp(prefix="covey-job-"))

    @functools.cached_property
    def port(self) -> int:
        if self._address:
            return int(self._variables["COVEY_JOB_PORT"])
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])

    def report(
        self,
        metrics: Mapping[str, Any],
        *,
        step: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> bool:
        """Records metrics. True would say that a policy has replaced `state`; none does yet."""
        packed = _packed(metrics)
        if step is not None and not (hasattr(step, "__index__") and abs(step) < 2**63):
            raise TypeError(f"step must be a whole number, not {step!r}")
        if step is not None and metrics.get("step", step) != step:
            raise ValueError(f"step is {step}, but a metric named step is {metrics['step']}")
        if state is not None and not (
            isinstance(state, Mapping)
            and all(hasattr(x, "load_state_dict") for x in state.values())
        ):
            raise TypeError("state must be a dict of objects that have load_state_dict")
        self._ask("report", "" if step is None else operator.index(step), packed)
        return False

    def _ask(self, verb: str, *values: wire.Value) -> None:
        if not self._address:
            return
        if self._line is None or self._line.pid != os.getpid():
            self._line = _Line(self._address)
        self._line.ask(verb, *values)

    def __repr__(self) -> str:
        return f"Job(index={self.index}, seed={self.seed}, device={self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that captured the stand-in gets its real job.
        return job, ()


@functools.cache
def job() -> Job:
    """The running job: its `device`, `index`, `seed`, `dir`, `port` and `config`, and `report`.

    It works outside a job too, so that a function can be tried alone.
    """
    return Job()
