"""The native engine: runs a round of blocks in the C library."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey import _optimizers as optimizers
from covey._binding import Binding, feed_of
from covey._data import Block
from covey._integers import EXACT_INTEGERS
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array
from covey._member import Member, Purpose
from covey._messages import blaming
from covey._router import Route, Router
from covey._sources import Round

# Schedulers run in Python, ahead of the members. This many of their steps take under 0.1 s.
_SCHEDULED_STEPS = 2048

# Told each member's steps and the sum of their losses so far, as a run goes and when it ends.
Watcher = Callable[[Sequence[tuple[Member, Block, int, float]], bool], None]


class Native:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._bindings: dict[tuple[Route, Any], Binding] = router.bindings

    def _bind(self, member: Member, route: Route, settings: list[Optimizer]) -> Binding:
        assert route.plan is not None
        optimizer = member.optimizer if self._router.purpose is Purpose.TRAIN else None
        groups = len(optimizer.param_groups) if optimizer else 0
        names = tuple(optimizers.state_names(settings[g::groups]) for g in range(groups))
        binding = self._bindings.get((route, names))
        if binding is None:
            with blaming(member):
                binding = Binding(route.trace, route.plan, route.tensors, optimizer, names)
            if binding.is_in_place:  # a copy would go stale when another route trains the member
                self._bindings[route, names] = binding
        return binding

    def _run(
        self,
        work: Round,
        tasks: Any,
        settings: list[list[Optimizer]],
        interrupts: Interrupts,
        tick: Callable[[], None],
    ) -> None:
        purpose, feeds, bindings = self._router.purpose, {}, []
        for (member, block), task, table in zip(work, tasks, settings, strict=True):
            route = self._router.route(member, block)
            assert route.plan is not None
            if block not in feeds:
                feeds[block] = ctypes.pointer(feed_of(block))
            bindings.append(self._bind(member, route, table))
            task.plan, task.feed, task.steps = route.plan.handle, feeds[block], block.steps
            task.states, task.state_count = bindings[-1].states, len(bindings[-1].states)
            task.optimizers = array(Optimizer, table)
            task.seed, task.stream = member.seed, member.stream
            task.first_step = member.next_step(purpose)
        try:
            self._router.engine.threads.run(tasks, [member for member, _ in work], interrupts, tick)
        finally:
            for (member, _), task, binding in zip(work, tasks, bindings, strict=True):
                binding.settle(task.steps_done)
                member.count_steps(purpose, task.steps_done)

    def train(self, work: Round, watch: Watcher) -> None:
        scheduled = sum(member.is_scheduled_each("step") for member, _ in work)
        if not scheduled:
            self._train(work, watch)
            return
        steps = max(8, _SCHEDULED_STEPS // scheduled)
        for part in in_parts(work, steps):
            self._train(part, watch)

    def _train(self, work: Round, watch: Watcher) -> None:
        tasks = (Task * len(work))()
        lookaheads, settings = [], []

        def report(is_final: bool = False) -> None:
            pairs = zip(work, tasks, strict=True)
            watch([(*pair, task.steps_done, task.loss_sum) for pair, task in pairs], is_final)

        with Interrupts() as interrupts:
            try:
                for (member, block), task in zip(work, tasks, strict=True):
                    assert member.optimizer is not None
                    task.group_count = len(member.optimizer.param_groups)
                    task.clip_norm = member.clip_norm or 0
                    task.scheduled = member.is_scheduled_each("step")
                    if task.scheduled:
                        lookaheads.append((optimizers.Lookahead(member), task))
                        with blaming(member):
                            settings.append(lookaheads[-1][0].settings(block.steps))
                    else:
                        settings.append(optimizers.settings_of(member.optimizer))
                self._run(work, tasks, settings, interrupts, report)
            finally:
                for lookahead, task in lookaheads:
                    lookahead.settle_at(task.steps_done)
        report(is_final=True)

    def infer(self, work: Round) -> list[Any]:
        """Each member's results, with a leading axis of steps on every tensor."""
        tasks, outputs = (Task * len(work))(), []
        for (member, block), task in zip(work, tasks, strict=True):
            plan = self._router.route(member, block).plan
            assert plan is not None
            tensors = [
                torch.empty(block.steps, *shape, dtype=torch.float32, device="cpu")
                for shape in plan.output_shapes
            ]
            task.outputs = array(ctypes.c_void_p, [tensor.data_ptr() for tensor in tensors])
            outputs.append(tensors)
        with Interrupts() as interrupts:
            self._run(work, tasks, [[]] * len(work), interrupts, lambda: None)
        return [self._results(*pair, tensors) for pair, tensors in zip(work, outputs, strict=True)]

    def _results(self, member: Member, block: Block, tensors: list[Tensor]) -> Any:
        trace = self._router.route(member, block).trace
        computed = iter(tensors)
        leaves: list[Tensor | None] = []
        for output in trace.outputs:
            if output.value is not None:
                values = next(computed)
                if output.dtype != torch.float32 and values.abs().max() >= EXACT_INTEGERS:
                    raise ValueError(
                        f"member {member.index}: it returns integers too large for the native "
                        'engine\'s float32; use engine="loop"'
                    )
                leaves.append(values.to(output.dtype))
            elif output.column is not None:
                leaves.append(block.leaves(output.column, 0, block.steps))
            else:
                leaves.append(None)
        return pytree.tree_unflatten(leaves, trace.structure)


def in_parts(work: Round, steps: int) -> list[Round]:
    """Rounds of at most `steps` steps, in which members that shared a block still do."""
    parts = []
    for start in range(0, max(block.steps for _, block in work), steps):
        cut = {block: block.part(start, steps) for block in {block for _, block in work}}
        parts.append([(member, cut[block]) for member, block in work if start < block.steps])
    return parts
