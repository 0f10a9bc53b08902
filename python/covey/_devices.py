"""Puts members on the devices that `devices=` names."""

import collections
import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey import _cards as cards
from covey._each import Each, spread
from covey._jobs import native
from covey._library import array
from covey._member import Member

_TRAINING_COPIES = 8  # weights, gradients and two moments; and all of it again in a stack
_FIXED_COST = 1e5  # a step's launches take as long as so many parameters do


def _device(name: Any) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= cards.gpu_count():
        raise ValueError(f"devices names {device}, but {cards.gpu_count()} GPUs are visible")
    return cards.numbered(device)


def _load(member: Member) -> tuple[float, float]:
    """Its cost and its bytes. No batch has been seen, so both go by its parameters."""
    parameters = list(member.model.parameters())
    size = sum(p.nbytes for p in parameters) * (_TRAINING_COPIES if member.optimizer else 2)
    return _FIXED_COST + sum(map(Tensor.numel, parameters)), size


def _spread(members: Sequence[Member], devices: Sequence[torch.device]) -> list[torch.device]:
    offered = [cards.card_of(device) for device in dict.fromkeys(devices)]
    if len(offered) == 1 or len({device.type for device in devices}) > 1:  # nothing to compare
        return [devices[index % len(devices)] for index in range(len(members))]
    shares = collections.Counter(devices)
    costs, rooms = dict.fromkeys(offered, 0.0), {card: card.free_bytes() for card in offered}
    free = [member for member in members if not member.parallel_devices()]
    for member in set(members) - set(free):
        for card in costs.keys() & map(cards.card_of, member.parallel_devices()):
            costs[card] += _load(member)[0]
    chosen = (ctypes.c_int * len(free))()
    loads = array(native.Load, [_load(member) for member in free])
    table = [(card.speed() * shares[card.device], rooms[card], costs[card]) for card in offered]
    if free:
        native.check(
            native.lib.covey_spread(chosen, loads, len(free), array(native.Card, table), len(table))
        )
    places = {member: offered[index].device for member, index in zip(free, chosen, strict=True)}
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
        devices = [f"cuda:{index}" for index in range(max(1, cards.gpu_count()))]
    if isinstance(devices, list | tuple):
        if not devices:
            raise ValueError("devices is empty")
        devices = Each(tuple(_spread(members, list(map(_device, devices)))))
    chosen = list(map(_device, spread(devices, len(members), "devices")))
    users = collections.Counter(id(h) for member in members for h in (member.loss, member.forward))
    for member, device in zip(members, chosen, strict=True):
        own = [
            h
            for h in (member.loss, member.forward)
            if isinstance(h, nn.Module) and users[id(h)] == 1
        ]
        _move(member, next(iter(member.parallel_devices()), device), own)
