"""A run whose jobs go to a cluster's nodes."""

import dataclasses
import math
import time

from covey._clusters.backend import Backend, Brief, Site
from covey._jobs.run import Run
from covey._jobs.supervisor import Opening

_TENDING_INTERVAL = 0.25


class Head(Run):
    def __init__(self, opening: Opening, backend: Backend, brief: Brief) -> None:
        # Demand flickers as each job ends, so only the least of an interval is worth a new node.
        self._demand = self._steady_demand = 0
        self._tend_at = math.inf
        self._hindrance = ""
        self._has_given_up = False
        scratch = None if opening.folder else backend._scratch()
        super().__init__(dataclasses.replace(opening, role="head", scratch=scratch))
        try:
            self._nodes = backend._open(Site(self.folder, self.control_name), brief)
        except BaseException:
            self.close()
            raise

    def take(self) -> tuple[str, int, list[bytes]] | None:
        while (message := super().take()) and message[0] == "demand":
            self._demand = message[1]
            self._steady_demand = min(self._steady_demand, self._demand)
            if self._tend_at == math.inf:
                self._steady_demand, self._tend_at = self._demand, 0
        return message

    def wait(self, longest: float = math.inf) -> None:
        if time.monotonic() >= self._tend_at and not self._has_given_up:
            self._tend()
        super().wait(min(longest, _TENDING_INTERVAL))

    def _tend(self) -> None:
        try:
            hindrance = self._nodes.tend(self._steady_demand)
        except BaseException:
            self._has_given_up = True
            raise
        if hindrance != self._hindrance:
            self._hindrance = hindrance
            self.send("hindered", hindrance)
        self._steady_demand, self._tend_at = self._demand, time.monotonic() + _TENDING_INTERVAL

    def close(self) -> None:
        try:
            if hasattr(self, "_nodes"):
                self.send("stop", 0)
                self._nodes.close()
        finally:
            super().close()
