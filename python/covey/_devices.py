"""Puts members on the devices that `devices=` names."""

import collections
import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey import _cards as cards
from covey import _gpus as gpus
from covey._each import Each, spread
from covey._jobs import native
from covey._library import array
from covey._member import Member, name_members

_TRAINING_COPIES = 8  # weights, gradients and two moments; and all of it again in a stack
_FIXED_COST = 1e5  # a step's launches take as long as so many parameters do


def _gpu_count() -> tuple[int, str]:
    """PyTorch's; or where it has none, those that the native engine can reach by itself."""
    return (cards.gpu_count(), "") if cards.gpu_count() else gpus.count()


def _is_beyond_pytorch(device: torch.device) -> bool:
    return device.type == "cuda" and not cards.gpu_count()


def _device(name: Any) -> torch.device:
    device = torch.device(name)
    count, reason = _gpu_count() if device.type == "cuda" else (1, "")
    if device.type == "cuda" and (device.index or 0) >= count:
        raise ValueError(
            f"devices names {device}, but {count} GPUs are visible{reason and '; '}{reason}"
        )
    return cards.numbered(device)


def _speed_and_room(device: torch.device) -> tuple[float, int]:
    if _is_beyond_pytorch(device):
        info = gpus.describe(device.index)
        return info.multiprocessors, info.memory
    return cards.card_of(device).speed(), cards.card_of(device).free_bytes()


def _load(member: Member) -> tuple[float, float]:
    """Its cost and its bytes. No batch has been seen, so both go by its parameters."""
    parameters = list(member.model.parameters())
    size = sum(p.nbytes for p in parameters) * (_TRAINING_COPIES if member.optimizer else 2)
    return _FIXED_COST + sum(map(Tensor.numel, parameters)), size


def _parties(members: Sequence[Member]) -> list[list[Member]]:
    """Members whose models share a tensor, such as a frozen backbone's, can only move together."""
    parties, holders = {member: [member] for member in members}, dict[int, Member]()
    for member in members:
        for tensor in (*member.model.parameters(), *member.model.buffers()):
            joined, own = parties[holders.setdefault(id(tensor), member)], parties[member]
            if joined is not own:
                joined += own
                parties.update(dict.fromkeys(own, joined))
    return list({id(party): party for party in parties.values()}.values())


def _spread(members: Sequence[Member], devices: Sequence[torch.device]) -> list[torch.device]:
    parties = _parties([member for member in members if not member.parallel_devices()])
    offered = list(dict.fromkeys(devices))
    if len(offered) == 1 or len({device.type for device in devices}) > 1:  # nothing to compare
        chosen = [devices[index % len(devices)] for index in range(len(parties))]
    else:
        loads = [tuple(map(sum, zip(*map(_load, party), strict=True))) for party in parties]
        table = [
            (
                speed * devices.count(device),
                room,
                sum(_load(m)[0] for m in members if device in m.parallel_devices()),
            )
            for device, (speed, room) in zip(offered, map(_speed_and_room, offered), strict=True)
        ]
        numbers = (ctypes.c_int * len(loads))()
        arguments = array(native.Load, loads), len(loads), array(native.Card, table), len(table)
        native.check(native.lib.covey_spread(numbers, *arguments))
        chosen = [offered[number] for number in numbers]
    places = {m: device for party, device in zip(parties, chosen, strict=True) for m in party}
    return [places.get(member, devices[0]) for member in members]


def _move(member: Member, device: torch.device, helpers: Sequence[nn.Module]) -> None:
    modules = [member.model, *helpers]
    tensors = [t for module in modules for t in module.state_dict().values()]
    if any(t.device != device for t in tensors if isinstance(t, Tensor)):
        for module in modules:
            module.to(device)
        if member.optimizer is not None:  # loading moves state to where its parameters are
            member.optimizer.load_state_dict(member.optimizer.state_dict())


def place(members: Sequence[Member], devices: Any) -> None:
    if isinstance(devices, str) and devices == "cuda":
        devices = [f"cuda:{index}" for index in range(max(1, _gpu_count()[0]))]
    if isinstance(devices, list | tuple):
        if not devices:
            raise ValueError("devices is empty")
        devices = Each(tuple(_spread(members, list(map(_device, devices)))))
    chosen = list(map(_device, spread(devices, len(members), "devices")))
    places = {
        member: next(iter(member.parallel_devices()), device)
        for member, device in zip(members, chosen, strict=True)
    }
    for party in _parties(members):
        if len({places[member] for member in party}) > 1:
            raise ValueError(f"{name_members(party)} share a tensor, so they need one device")
    users = collections.Counter(id(h) for member in members for h in (member.loss, member.forward))
    for member, device in places.items():
        if _is_beyond_pytorch(device):
            member.assigned_gpu = device.index
            continue
        helpers = [h for h in (member.loss, member.forward) if isinstance(h, nn.Module)]
        _move(member, device, [helper for helper in helpers if users[id(helper)] == 1])
