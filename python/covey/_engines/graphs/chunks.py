"""Queues a few steps of all members on one device."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from covey._base.torch_cuda import Device
from covey._data.blocks import Block
from covey._data.transfers import Transfers
from covey._engines.graphs.program import Program
from covey._engines.tapes.engine import empty_results
from covey._engines.tapes.task import TapeTask
from covey._trace.random import step_seed
from covey._trace.slots import Option


def batches(
    tasks: Sequence[TapeTask], start: int, steps: int, transfers: Transfers
) -> dict[Block, list[Tensor]]:
    """Each block's columns on the device, as [steps, ...]. Those of one tensor come together."""
    found: dict[Block, list[Tensor]] = {task.block: [] for task in tasks}
    for column in range(max(len(block.columns) for block in found)):
        alike: dict[tuple[int, tuple[int, ...]], list[Block]] = {}
        for block in (block for block in found if column < len(block.columns)):
            alike.setdefault((id(block.columns[column]), block.shapes[column]), []).append(block)
        for blocks in alike.values():
            leaves = transfers.leaves(tasks[0].device, blocks, column, start, steps)
            for block, own in zip(blocks, leaves.detach(), strict=True):
                found[block].append(own)
    return found


def option_tables(wanted: Mapping[TapeTask, tuple[Option, ...]], device: Device) -> list[Tensor]:
    """For each task, [steps or 1, options] on the device. They go there together."""
    tables = [
        torch.from_numpy(task.table(options)) if options else torch.empty(1, 0, device="cpu")
        for task, options in wanted.items()
    ]
    flat = device.upload(torch.cat([table.flatten().double() for table in tables]))
    parts = flat.split([table.numel() for table in tables])
    return [part.view(table.shape) for part, table in zip(parts, tables, strict=True)]


class Run:
    """One task, while its round lasts."""

    def __init__(self, task: TapeTask, program: Program, options: Tensor) -> None:
        self.task, self.program, self._options = task, program, options
        self._first = task.member.next_step(task.subject.purpose)
        self.has_stopped = False  # at a check
        program.begin()

    def options(self, start: int, steps: int) -> Tensor | None:
        """None if the program has them."""
        if len(self._options) > 1:
            return self._options[start : start + steps]
        return self._options.expand(len(self.program.table), -1) if start == 0 else None

    def seeds(self, start: int, steps: int) -> list[int]:
        member, first = self.task.member, self._first + start
        drawing = range(first, first + steps) if self.task.tape.draws else ()
        return [step_seed(member.seed, member.stream, step) for step in drawing]


class Chunk:
    """It holds what its lanes read and write, and so must last until `join` has been called."""

    join: Callable[[], None]  # makes the device's own stream wait for the chunk

    def __init__(self, runs: Sequence[Run], start: int, steps: int, transfers: Transfers) -> None:
        """Takes all the memory that the chunk needs, and queues no step."""
        self.device, self._start, self.steps = runs[0].task.device, start, steps
        self._batches = batches([run.task for run in runs], start, steps, transfers)
        groups: dict[object, list[Run]] = {}
        for run in runs:
            groups.setdefault(run.task.key, []).append(run)
        self.groups = list(groups.values())
        self._runs, self._replays = list(itertools.chain(*self.groups)), 0
        self.results = [
            empty_results(group[0].task.tape, steps, len(group), self.device)
            for group in self.groups
        ]

    def queue(self) -> None:
        runs, start, steps = self._runs, self._start, self.steps
        launches = [
            (run.program.lane.select, run.program.graph, run.seeds(start, steps)) for run in runs
        ]
        with self.device.fork({run.program.lane for run in runs}) as self.join:
            for step in range(steps):
                for run, (select, graph, seeds) in zip(runs, launches, strict=True):
                    select()
                    if step == 0:
                        run.program.feed(self._batches[run.task.block], run.options(start, steps))
                    if seeds:
                        graph.seed(seeds[step])
                    graph.replay()
                    self._replays += 1
            for group, results in zip(self.groups, self.results, strict=True):
                for row, run in enumerate(group):
                    run.program.lane.select()
                    for kept, result in zip(results, run.program.results, strict=True):
                        kept[:, row].copy_(result[:steps])

    def taken(self) -> Iterator[tuple[TapeTask, int]]:
        """Each task's steps, after `queue` has failed. It may wait for the device."""
        for position, run in enumerate(self._runs):
            steps = len(range(position, self._replays, len(self._runs)))
            if steps and run.task.tape.has_checks:
                steps = int(run.program.results[-1][:steps].sum())
            yield run.task, steps
