"""Runs the native engine on copies of some members, to time it."""

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import torch

from covey import _cards as cards
from covey import _optimizers as optimizers
from covey._attempt import Subject
from covey._binding import Binding
from covey._feeds import Feeds
from covey._interrupt import Interrupts
from covey._library import Optimizer, Task, array
from covey._member import Purpose
from covey._plan import Threads
from covey._route import Route

_TIMED_STEPS = 16


def task_on_copies(subject: Subject, route: Route, steps: int, held: list[Any]) -> Task:
    """Without its feed. `held` must outlive it."""
    member, plan, trace = subject.member, route.plan, route.trace
    assert plan is not None
    slots = zip(trace.graph.slots, plan.trained, strict=True)
    trained = [slot for slot, trains in slots if trains and isinstance(slot, int)]
    tensors = list(route.tensors)
    for number in {*trained, *trace.written}:
        tensors[number] = tensors[number].detach().clone()
    optimizer = None
    if subject.purpose is Purpose.TRAIN:
        optimizer = optimizers.fresh_copy(
            member, {id(route.tensors[n]): tensors[n] for n in trained}
        )
    settings = optimizers.settings_of(optimizer) if optimizer else []
    names = optimizers.state_names(settings, len(settings))
    binding = Binding(trace, plan, tensors, optimizer, names, route.gpu)
    outputs = [
        torch.empty(steps, *shape, dtype=torch.float32, device="cpu")
        for shape in plan.output_shapes
    ]
    held += binding, outputs
    return Task(
        plan.handle,
        states=binding.states,
        state_count=len(binding.states),
        group_count=len(settings),
        optimizers=array(Optimizer, settings),
        clip_norm=member.clip_norm or 0,
        outputs=array(ctypes.c_void_p, [output.data_ptr() for output in outputs]),
        gpu=route.gpu or 0,
        cuda_stream=None if route.gpu is None else cards.stream_of(route.gpu),
    )


def step_seconds(
    entrants: Sequence[tuple[Subject, Route]], threads: Threads, feeds: Feeds
) -> float:
    """For all of them, with what a run costs to start spread over their blocks' steps."""
    cards.free_cached_memory()
    whole = min(subject.block.steps for subject, _ in entrants)
    most, held = min(whole, _TIMED_STEPS), list[Any]()
    tasks = array(Task, [task_on_copies(subject, route, most, held) for subject, route in entrants])
    lent = {}
    for task, (subject, route) in zip(tasks, entrants, strict=True):
        if subject.block not in lent:
            lent[subject.block] = ctypes.pointer(feeds.of(subject.block.part(0, most), route.gpu))
        task.feed = lent[subject.block]

    def seconds(steps: int) -> float:
        for task in tasks:
            task.steps = steps
        start = time.perf_counter()
        with Interrupts() as interrupts:
            threads.run(tasks, [subject.member for subject, _ in entrants], interrupts)
        return time.perf_counter() - start

    seconds(1)  # which compiles, and sends the data
    one, many = (min(seconds(steps), seconds(steps)) for steps in (1, most))
    each = max(0.0, many - one) / max(1, most - 1)
    return (one + each * (whole - 1)) / whole
