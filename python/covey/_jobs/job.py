"""What a running job knows of itself."""

import functools
import json
import operator
import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from covey._base import labels, wire
from covey._jobs.inputs import inputs
from covey._jobs.process.connection import Connection
from covey._jobs.process.population import PopulationJob
from covey._jobs.process.state_files import BoardRow, Published
from covey._search.policies import Policy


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


def _check_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not all(
        hasattr(part, "load_state_dict") for part in state.values()
    ):
        raise TypeError(
            "state must be a dict of objects that have load_state_dict, such as "
            "{'model': model, 'optimizer': optimizer}"
        )


class Job:
    """The job that this process belongs to, or a stand-in outside any."""

    def __init__(self) -> None:
        self._address = os.environ.get("COVEY_JOB")
        self._variables = dict(os.environ) if self._address else {}
        self._connection: Connection | None = None
        self._policy: Policy | None = None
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
        """Records metrics, and gives whether this job's state and config were replaced.

        `state`, such as `{"model": model, "optimizer": optimizer}`, is published for other jobs
        and for resuming, and PBT may load a better job's into it. A job that the policy stops
        gets a SystemExit at its next optimizer step or score, so one that has finished returns.
        Under synchronous PBT it waits for the other jobs, or the job is paused in that way.
        """
        packed = _packed(metrics)
        if step is not None and not (hasattr(step, "__index__") and abs(step) < 2**63):
            raise TypeError(f"step must be a whole number, not {step!r}")
        if step is not None and metrics.get("step", step) != step:
            raise ValueError(f"step is {step}, but a metric named step is {metrics['step']}")
        if state is not None:
            _check_state(state)
        if not self._address:
            return False
        step = None if step is None else operator.index(step)
        with self._own_connection().lock, self._member.with_config(self.config):
            if state is not None:  # a later call may resume from it
                inputs.tell(self._ask)
            return self._member.report(step, metrics, packed, state)

    def resume(self, state: Mapping[str, Any]) -> int:
        """Loads what an earlier attempt last published, and counts its reports with `state`.

        The random generators come back too, so call it just before the loop. Without an earlier
        attempt it gives 0, so write `for epoch in range(job.resume(state), epochs)`.
        """
        _check_state(state)
        if not self._address:
            return 0
        with self._own_connection().lock, self._member.with_config(self.config):
            return self._member.resume(state, sys._getframe(1))

    @property
    def board(self) -> list[BoardRow]:
        """The `index`, `status`, `step`, `metrics` and `config` of every job, as they are now."""
        if not self._address:
            return [BoardRow(0, "running", 0, {}, json.loads(labels.describe(self.config)[1]))]
        return self._member.board()

    def fetch(self, index: int) -> Published | None:
        """That job's `state`, `step`, `metrics` and `config` at the last report that published
        its state; None before the first."""
        return self._member.fetch(operator.index(index)) if self._address else None

    @functools.cached_property
    def _member(self) -> PopulationJob:
        return PopulationJob(self._ask, self.dir, self.seed, self._policy)

    def _is_stopped_by(self, error: BaseException) -> bool:
        return "_member" in vars(self) and self._member.is_stopped_by(error)

    def _finish(self, result: Any) -> Any:
        return self._member.finish(result) if "_member" in vars(self) else result

    def _own_connection(self) -> Connection:
        if self._connection is None or self._connection.pid != os.getpid():
            self._connection = Connection(self._address or "")
        return self._connection

    def _ask(self, verb: str, *values: wire.Value) -> list[bytes]:
        return self._own_connection().ask(verb, *values)

    def __repr__(self) -> str:
        return f"Job(index={self.index}, seed={self.seed}, device={self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that captured the stand-in gets its real job.
        return job, ()


@functools.cache
def job() -> Job:
    """The running job: its `device`, `index`, `seed`, `dir`, `port`, `config` and `board`, with
    `report`, `resume` and `fetch`.

    It works outside a job too, so that a function can be tried alone.
    """
    return Job()
