"""Gives rounds to the members' graphs: binds and captures them, and counts their steps."""

import collections
import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from covey._base import torch_cuda
from covey._base.interrupts import Interrupts
from covey._base.torch_cuda import Device
from covey._data.transfers import Transfers
from covey._engines.graphs.binding import Binding
from covey._engines.graphs.captures import Captures
from covey._engines.graphs.chunks import Chunk, Run, batches, option_tables
from covey._engines.graphs.program import NotCaptured, Program
from covey._engines.route import NOT_CAPTURED
from covey._engines.tapes.engine import Receiver, TapeEngine, take_turns
from covey._engines.tapes.task import TapeTask
from covey._members.errors import blaming, first_line, is_out_of_memory
from covey._members.member import Member, Purpose

# Ctrl-C waits for a few chunks. One multiprocessor takes about 0.1 s for steps that compute this.
_CHUNK_WORK_BYTES = 64 << 20


class _MadeRoom(Exception):
    """Memory has run out, and all graphs on the device have been freed."""


class Graphs(TapeEngine):
    """Steps change the members' own tensors. What has to be mirrored is stale until `release`."""

    def __init__(self, purpose: Purpose, captures: Captures, on_copies: bool = False) -> None:
        """If it works `on_copies`, no member changes."""
        super().__init__("graphs", purpose)
        self._captures, self._on_copies = captures, on_copies
        self._bound: dict[Member, tuple[Any, Binding]] = {}
        self._idle: dict[Member, tuple[Any, Binding]] = {}  # released, and worth using again
        self.failures: dict[Member, str] = {}  # why each has no graph, and has taken no step

    def release(self, members: Iterable[Member] | None = None) -> None:
        """Writes back what is mirrored of these members, or else of all."""
        if not self._bound:
            return
        with Interrupts():
            chosen = [m for m in (self._bound if members is None else members) if m in self._bound]
            bindings = {member: self._bound[member][1] for member in chosen}
            fetched = {member: own.fetch() for member, own in bindings.items() if own.has_steps}
            for device in {bindings[m].device for m, numbers in fetched.items() if any(numbers)}:
                device.mark()()
            for member, binding in bindings.items():
                if member in fetched:
                    with blaming(member):
                        binding.store(fetched[member])
                released = self._bound.pop(member)
                if binding.can_be_kept:
                    self._idle[member] = released

    def forget(self, members: Iterable[Member]) -> None:
        """Lets go of their tensors. They must have been released."""
        for member in members:
            self._idle.pop(member, None)

    def run(
        self,
        tasks: Sequence[TapeTask],
        transfers: Transfers,
        receive: Receiver,
        interrupts: Interrupts,
    ) -> None:
        """Devices get their chunks in turn. A task ends early where its trace does not serve, and
        takes no step if it cannot be captured."""
        by_device: dict[Device, list[TapeTask]] = {}
        for task in tasks:
            if task.trace.assumes_rightly(task.tensors):
                by_device.setdefault(task.device, []).append(task)
        ready = [self._runs(own, transfers, interrupts) for own in by_device.values()]
        take_turns([self._steps(runs, transfers, receive) for runs in ready if runs], interrupts)

    def _runs(
        self, tasks: list[TapeTask], transfers: Transfers, interrupts: Interrupts
    ) -> list[Run]:
        programs = None
        while programs is None:
            try:
                programs = self._programs(tasks, transfers, interrupts)
            except _MadeRoom:
                programs = None
            if programs is None:  # only now has the error let go of its tensors
                torch_cuda.free_cached_memory()
        if not programs:
            return []
        lanes = len({program.lane for program in programs.values()})
        where = f"one of {lanes} streams of " * (lanes > 1) + str(tasks[0].device.torch_device)
        for task in programs:
            self._note(task, f"as a CUDA graph of its own on {where}")
        tables = option_tables({t: own.options for t, own in programs.items()}, tasks[0].device)
        return [Run(*pair, table) for pair, table in zip(programs.items(), tables, strict=True)]

    @contextlib.contextmanager
    def _attempting(self, task: TapeTask) -> Iterator[None]:
        with blaming(task.member, task.block, sparing=_MadeRoom):
            try:
                yield
            except NotCaptured as failure:
                self.failures[task.member] = str(failure)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._captures.make_room(task.device):
                    raise _MadeRoom from None
                self.failures[task.member] = f"{NOT_CAPTURED} ({first_line(error).split('. ')[0]})"

    def _binding(self, task: TapeTask) -> Binding:
        member, own = task.member, self._captures.of(task)
        fixed = own.fixed(task)
        key = task.needs, fixed, own.mirrors, member.clip_norm
        if member not in self._bound or self._bound[member][0] != key:
            self.release([member])
            earlier, binding = self._idle.pop(member, (None, None))
            if binding is None or earlier != key or binding.has_moved():
                binding = Binding(task, own.mirrors, fixed, self._on_copies)
            binding.load()
            self._bound[member] = key, binding
        return self._bound[member][1]

    def bind_anew(self, task: TapeTask) -> None:
        """What each call costs for a member, for a race to time."""
        own = self._captures.of(task)
        Binding(task, own.mirrors, own.fixed(task)).load()

    def _programs(
        self, tasks: list[TapeTask], transfers: Transfers, interrupts: Interrupts
    ) -> dict[TapeTask, Program]:
        """Those of the tasks that have one, or can be captured."""
        captures, switches = self._captures, torch_cuda.kernel_switches()
        programs, missing = dict[TapeTask, Program](), dict[TapeTask, Binding]()
        for task in (task for task in tasks if task.member not in self.failures):
            with self._attempting(task):
                binding = self._binding(task)
                if program := captures.kept(task, binding, switches):
                    programs[task] = program
                else:
                    missing[task] = binding
        lanes = captures.lanes_for(tasks) if missing else []
        loads = collections.Counter(program.lane for program in programs.values())
        for task, binding in missing.items():
            interrupts.allow()
            lane = min(lanes, key=loads.__getitem__)
            with self._attempting(task):
                first = _first_step(task, binding, transfers)
                programs[task] = captures.capture(task, binding, switches, lane, first)
                loads[lane] += 1
            if task not in programs:
                lanes = captures.lanes_for(tasks)
        return programs

    def _steps(
        self, runs: list[Run], transfers: Transfers, receive: Receiver
    ) -> Generator[None, None, None]:
        """Yields after each chunk. The device's own stream joins a chunk only once it has fed the
        next, so that no lane waits for another."""
        work, device = sum(run.task.tape.bytes for run in runs), runs[0].task.device
        longest = int(_CHUNK_WORK_BYTES * device.speed()) // max(1, work)
        longest = max(1, min(longest, *(run.program.length for run in runs)))
        has_checks = any(run.task.tape.has_checks for run in runs)
        start, queued = 0, collections.deque[Chunk]()
        try:
            while going := [run for run in runs if run.task.steps > start and not run.has_stopped]:
                steps = min(longest, *(run.task.steps - start for run in going))
                # The steps after a failed check are wasted, so trust grows with those that hold.
                steps = min(steps, 1 + start // 2) if has_checks else steps
                with blaming([run.task.member for run in going], going[0].task.block):
                    chunk = Chunk(going, start, steps, transfers)
                    self._queue(chunk)
                queued.append(chunk)
                for run in (run for run in going if not run.task.tape.has_checks):
                    self._count(run.task, steps)
                start += steps
                if len(queued) > 1:
                    self._deliver(queued.popleft(), transfers, receive, has_checks)
                yield
        finally:
            while queued:
                self._deliver(queued.popleft(), transfers, receive, has_checks)

    def _queue(self, chunk: Chunk) -> None:
        try:
            chunk.queue()
        except BaseException:  # the replays before the failure have changed their members
            for task, steps in chunk.taken():
                self._count(task, steps)
            raise

    def _count(self, task: TapeTask, steps: int) -> None:
        task.done += steps
        if steps and not self._on_copies:
            task.member.count_steps(self._purpose, steps)
            self._bound[task.member][1].has_steps = True

    def _deliver(self, chunk: Chunk, transfers: Transfers, receive: Receiver, waits: bool) -> None:
        chunk.join()
        take = functools.partial(self._take, chunk.groups, chunk.steps, receive)
        transfers.deliver(chunk.device, chunk.results, take)
        if waits:
            transfers.drain()

    def _take(
        self, groups: list[list[Run]], steps: int, receive: Receiver, arrived: list[list[Tensor]]
    ) -> None:
        """Only now is it known how many steps a task with checks has taken."""
        parts = []
        for runs, results in zip(groups, arrived, strict=True):
            taken = [steps] * len(runs)
            if runs[0].task.tape.has_checks:
                taken = results.pop().sum(0).tolist()
                for run, own in zip(runs, taken, strict=True):
                    self._count(run.task, own)
                    run.has_stopped |= own < steps
            tasks = [run.task for run in runs]
            parts += [(tasks, taken, count, results) for count in set(taken) - {0}]
        for tasks, taken, count, results in parts:
            receive(tasks, [own == count for own in taken], count, [r[:count] for r in results])


def _first_step(
    task: TapeTask, binding: Binding, transfers: Transfers
) -> tuple[list[Tensor], Tensor]:
    """Its batch and options, to feed a program with."""
    (options,) = option_tables({task: binding.options}, task.device)
    return batches([task], 0, 1, transfers)[task.block], options[:1]
