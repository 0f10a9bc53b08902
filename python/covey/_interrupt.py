"""Holds Ctrl-C back while a model is half-way through a change."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class Interrupts:
    """Within it, SIGINT's handler runs only at `allow` and on leaving."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending = self._is_open = False

    def __enter__(self) -> "Interrupts":
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handler = handler
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.allow()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._pending = True
        if self._is_open:
            self._is_open = False  # so that a second one cannot interrupt the cleaning up
            self.allow()
            self._is_open = True

    def allow_during(self, action: Callable[[], None]) -> None:
        try:
            self._is_open = True
            self.allow()
            action()
        finally:
            self._is_open = False

    def allow(self) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)
