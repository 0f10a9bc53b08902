"""The native engine: runs a round of blocks in the C library."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _cards as cards
from covey import _optimizers as optimizers
from covey._binding import Binding
from covey._integers import EXACT_INTEGERS
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array
from covey._member import Member, Purpose
from covey._messages import blaming
from covey._rounds import Round, Taker, Watcher, in_scheduled_parts
from covey._route import Route
from covey._router import Router
from covey._trace import Trace


class Native:
    def __init__(self, router: Router, meanwhile: Callable[[], None] = lambda: None) -> None:
        self._router, self._meanwhile = router, meanwhile

    def bind(self, member: Member, route: Route, settings: list[Optimizer]) -> Binding:
        plan, bindings = route.plan, self._router.bindings
        assert plan is not None
        optimizer = member.optimizer if self._router.purpose is Purpose.TRAIN else None
        groups = len(optimizer.param_groups) if optimizer else 0
        names = optimizers.state_names(settings, groups)

        def make() -> Binding:
            with blaming(member):
                return Binding(route.trace, plan, route.tensors, optimizer, names, route.gpu)

        key = (member, route.trace.needs, plan.trained, names)
        if key in bindings.entries and not bindings.entries[key].lasts:
            del bindings.entries[key]
        binding: Binding = bindings.get(key, make)
        return binding

    def _run(
        self,
        work: Round,
        tasks: Any,
        settings: list[list[Optimizer]],
        interrupts: Interrupts,
        tick: Callable[[], None],
    ) -> None:
        purpose, feeds, streams, bindings = self._router.purpose, {}, {}, []
        for (member, block), task, table in zip(work, tasks, settings, strict=True):
            route = self._router.route(member, block)
            assert route.plan is not None
            if (lent := (block, route.gpu)) not in feeds:
                feeds[lent] = ctypes.pointer(self._router.engine.traffic.feeds.of(*lent))
            if route.gpu is not None:
                if route.gpu not in streams:
                    streams[route.gpu] = cards.stream_of(route.gpu)
                task.gpu, task.cuda_stream = route.gpu, streams[route.gpu]
            bindings.append(self.bind(member, route, table))
            task.plan, task.feed, task.steps = route.plan.handle, feeds[lent], block.steps
            task.states, task.state_count = bindings[-1].states, len(bindings[-1].states)
            task.optimizers = array(Optimizer, table)
            task.seed, task.stream = member.seed, member.stream
            task.first_step = member.next_step(purpose)
        try:
            members = [member for member, _ in work]
            self._router.engine.threads.run(tasks, members, interrupts, tick, self._meanwhile)
        finally:
            for (member, _), task, binding in zip(work, tasks, bindings, strict=True):
                binding.settle(task.steps_done)
                member.count_steps(purpose, task.steps_done)

    def in_fitting_parts(self, work: Round) -> list[Round]:
        places = [self._router.route(*pair).gpu for pair in work]
        return self._router.engine.traffic.feeds.in_fitting_parts(work, places)

    def train(self, work: Round, watch: Watcher) -> None:
        for fitting in self.in_fitting_parts(work):
            for part in in_scheduled_parts(fitting):
                self._train(part, watch)

    def _train(self, work: Round, watch: Watcher) -> None:
        tasks = (Task * len(work))()
        for (member, _), task in zip(work, tasks, strict=True):
            assert member.optimizer is not None
            task.group_count = len(member.optimizer.param_groups)
            task.clip_norm = member.clip_norm or 0
            task.scheduled = member.is_scheduled_each("step")

        def report(is_final: bool = False) -> None:
            pairs = zip(work, tasks, strict=True)
            watch([(*pair, task.steps_done, task.loss_sum) for pair, task in pairs], is_final)

        current = self._router.survey.settings()
        with (
            Interrupts() as interrupts,
            optimizers.settings_ahead(work, current, lambda i: tasks[i].steps_done) as settings,
        ):
            self._run(work, tasks, settings, interrupts, report)
        report(is_final=True)

    def write(self, work: Round, addresses: Sequence[Sequence[int]]) -> None:
        """Infers, with each member's outputs going to its addresses."""
        tasks = (Task * len(work))()
        for task, own in zip(tasks, addresses, strict=True):
            task.outputs = array(ctypes.c_void_p, own)
        with Interrupts() as interrupts:
            self._run(work, tasks, [[]] * len(work), interrupts, lambda: None)

    def infer(self, work: Round, take: Taker) -> None:
        for part in self.in_fitting_parts(work):
            self._infer(part, take)

    def _infer(self, work: Round, take: Taker) -> None:
        outputs = []
        for member, block in work:
            plan = self._router.route(member, block).plan
            assert plan is not None
            shapes = [(block.steps, *shape) for shape in plan.output_shapes]
            outputs.append([torch.empty(s, dtype=torch.float32, device="cpu") for s in shapes])
        self.write(work, [[tensor.data_ptr() for tensor in own] for own in outputs])
        for (member, block), tensors in zip(work, outputs, strict=True):
            trace = self._router.route(member, block).trace
            take(member, block, trace.results(block, _converted(member, trace, tensors)))


def _converted(member: Member, trace: Trace, tensors: list[Tensor]) -> Iterator[Tensor]:
    dtypes = (output.dtype for output in trace.outputs if output.value)
    for values, dtype in zip(tensors, dtypes, strict=True):
        if dtype != torch.float32 and values.abs().max() >= EXACT_INTEGERS:
            raise ValueError(
                f"member {member.index}: it returns integers too large for the native "
                'engine\'s float32; use engine="loop"'
            )
        yield values.to(dtype)
