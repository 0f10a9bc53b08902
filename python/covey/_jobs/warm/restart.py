"""A warm job may start again, cold, but only while it has had no effect outside its process.

Compiled code cannot be set up twice in a process. So as long as a job may yet need its own import
of a compiled package that is hidden in it, the job is *held*: src/jobs/watch/effects.c starts it
again just before its first effect.
"""

import os
import tempfile

from covey._base import libwatch, wire

# A held job also starts again after this much CPU time, so that little work is done twice.
LONGEST_HOLD = 30
# Every reason starts so. It gets no warning, since nothing is lost and the job did nothing wrong.
COLD_START = "a cold start was needed"


class Restart:
    def __init__(self) -> None:
        self._run, _, self._token = os.environ["COVEY_JOB"].partition("/")
        self._pid = os.getpid()
        self._kept: list[libwatch.Restart] = []  # another thread may still be using an earlier one
        self.is_held = self._is_released = False
        # It makes a file, and removes it at once.
        probe = vars(tempfile)["_get_default_tempdir"]
        vars(tempfile)["_get_default_tempdir"] = libwatch.searching()(probe)

    def _prepare(self, news: bytes, reason: str) -> libwatch.Restart:
        reason = f"{COLD_START}, since {reason}"
        each = ("imports", self._token, news), ("outcome", self._token, "stale", 0, 0, reason)
        questions, answers = wire.messages(each), wire.messages([["ok"], ["ok"]])
        run = f"covey/{self._run}".encode()
        lengths = len(questions), len(answers)
        self._kept.append(libwatch.Restart(self._pid, run, questions, answers, *lengths))
        return self._kept[-1]

    def hold(self, news: bytes, reason: str) -> None:
        """`news` is for the server, should the job start again."""
        if not self._is_released:
            self.is_held = True
            libwatch.library().covey_watch_hold(self._prepare(news, reason), LONGEST_HOLD)

    def release(self) -> None:
        """For good."""
        self._is_released = True
        if self.is_held:
            self.is_held = False
            libwatch.library().covey_watch_hold(None, 0)

    def now(self, news: bytes, reason: str) -> None:
        """It returns only if that is too late. It raises nothing, which could be caught."""
        if self.is_held:
            libwatch.library().covey_watch_start_again(self._prepare(news, reason))
