"""The loop engine: plain PyTorch, member by member. It can run anything."""

import contextlib
import hashlib
import inspect
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from covey._data import Block, copy_batch
from covey._interrupt import Interrupts
from covey._member import Member, Purpose
from covey._messages import blaming
from covey._native import Watcher
from covey._router import Router
from covey._sources import Round
from covey._trace import torch_generators


@contextlib.contextmanager
def _borrowed_settings(work: Round, cpus: int | None) -> Iterator[None]:
    devices = {member.device() for member, _ in work}
    generators = [(g, g.get_state()) for device in devices for g in torch_generators(device)]
    threads = torch.get_num_threads()
    try:
        if cpus is not None and cpus < threads:
            torch.set_num_threads(cpus)
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for generator, state in generators:
            generator.set_state(state)


def _steps(work: Round, purpose: Purpose) -> Iterator[tuple[Member, Block, Any]]:
    """Every member's next batch, with PyTorch's generators seeded for that member and step."""
    devices = {member: member.device() for member, _ in work}
    for step in range(max((block.steps for _, block in work), default=0)):
        latest: tuple[Block | None, Any] = (None, None)
        for member, block in work:
            if step >= block.steps:
                continue
            if latest[0] is not block:
                latest = (block, block.batch(step))
            key = struct.pack("<3Q", member.seed, member.stream, member.next_step(purpose))
            seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
            for generator in torch_generators(devices[member]):
                generator.manual_seed(seed)
            yield member, block, copy_batch(latest[1], devices[member])


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _train_step(member: Member, batch: Any, needs_closure: bool) -> Tensor:
    optimizer: Any = member.optimizer
    losses = []

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = member.compute(Purpose.TRAIN, batch)
        loss.backward()
        if member.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(list(member.optimized()), member.clip_norm)
        losses.append(loss.detach())
        return loss

    buffers = [(buffer, buffer.clone()) for buffer in member.model.buffers()]
    try:
        if not needs_closure:
            closure()
        with Interrupts():
            if needs_closure:
                optimizer.step(closure)
            else:
                optimizer.step()
            buffers.clear()
            member.count_steps(Purpose.TRAIN, 1)
            if member.is_scheduled_each("step"):
                member.scheduler.step()
    finally:
        for buffer, before in buffers:  # the step was cut short, so it leaves no statistics
            buffer.data.copy_(before)
        optimizer.zero_grad()  # or memory would grow with the members by their gradients too
    return losses[0]


def train(work: Round, cpus: int | None, watch: Watcher) -> None:
    needs_closure = {member: _needs_closure(member.optimizer) for member, _ in work}
    with _borrowed_settings(work, cpus):
        for member, block, batch in _steps(work, Purpose.TRAIN):
            with blaming(member, block):
                loss = _train_step(member, batch, needs_closure[member])
            watch([(member, block, 1, float(loss))], True)


def infer(work: Round, router: Router) -> list[tuple[tuple[Member, Block], Any]]:
    """Each step's results, with a leading axis of one step on every tensor."""
    results = []
    with _borrowed_settings(work, router.engine.threads.limit):
        for member, block, batch in _steps(work, router.purpose):
            with blaming(member, block):
                result = member.compute(router.purpose, batch)
            member.count_steps(router.purpose, 1)
            result = pytree.tree_map_only(Tensor, lambda t: t.to("cpu", copy=True)[None], result)
            results.append(((member, block), result))
    return results
