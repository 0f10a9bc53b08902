"""A fleet's file: safetensors, with the rest of the state as JSON in its metadata. No pickle."""

import collections
import contextlib
import copy
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from covey._interrupt import Interrupts
from covey._member import Member
from covey._messages import blaming
from covey._population.fleets import Record, Standing, plain_attributes
from covey._population.states import put

FORMAT = "covey.fleet"
VERSIONS = ("1", "2")

_COUNTERS = ("seed", "stream", "epochs", "steps", "inference_steps")


def _encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON keeps numbers, strings and lists. Anything else is an object with one key, its kind."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _encode(torch.tensor(value.copy(), device="cpu"), path, tensors)}
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        # A copy, because safetensors refuses tensors that share memory, such as tied weights.
        tensors[path] = value.detach().cpu().contiguous().clone()
        return {"tensor": path}
    if isinstance(value, dict):
        items = [
            [_encode(key, path, tensors), _encode(entry, f"{path}/{key}", tensors)]
            for key, entry in value.items()
        ]
        return {"counter" if isinstance(value, collections.Counter) else "dict": items}
    if isinstance(value, list | tuple):
        entries = [_encode(entry, f"{path}/{i}", tensors) for i, entry in enumerate(value)]
        return entries if isinstance(value, list) else {"tuple": entries}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"member {path} is a {type(value).__name__}, which cannot be saved")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(entry, tensors) for entry in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    entries = _decode(content, tensors)
    if kind == "array":
        return entries.numpy()
    if kind == "tuple":
        return tuple(entries)
    return collections.Counter(dict(entries)) if kind == "counter" else dict(entries)


def save(members: Sequence[Member], path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    records = []
    for number, member in enumerate(members):
        parts = member.parts()
        record = {name: part.state_dict() for name, part in parts.items()}
        record["classes"] = {name: type(part).__name__ for name, part in parts.items()}
        record["random"] = {name: getattr(member, name) for name in _COUNTERS}
        if member.varied:
            with blaming(member):
                attributes = plain_attributes(member, member.varied).items()
                record["attributes"] = member.varied | {key: a.read() for key, a in attributes}
        records.append(_encode(record, str(number), tensors))
    version = "2" if any(member.varied for member in members) else "1"
    metadata = {"format": FORMAT, "version": version, "members": json.dumps(records)}
    if population := Standing.of(members):
        metadata["version"] = "2"
        metadata["population"] = json.dumps(_encode(population, "population", tensors))
    contents = safetensors.torch.save(tensors, metadata)

    path = path.resolve()
    unfinished = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with unfinished.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)


def _read(path: Path) -> tuple[list[dict[str, Any]], Record | None]:
    path.open("rb").close()  # for the usual errors
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved fleet: {error}") from error
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a saved fleet")
    if metadata.get("version") not in VERSIONS:
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, and this covey reads "
            f"up to {VERSIONS[-1]}: upgrade covey"
        )
    try:
        records = [_decode(record, tensors) for record in json.loads(metadata["members"])]
        return records, _decode(json.loads(metadata.get("population", "null")), tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _mismatch(name: str, part: Any, record: dict[str, Any]) -> str | None:
    if name not in record:
        return f"it has no {name}"
    saved = record[name]
    if isinstance(part, nn.Module):
        own = part.state_dict()
        for key in {**own, **saved}:
            if key not in own or key not in saved:
                return f"only one of the two has the {name}'s {key}"
            if isinstance(own[key], Tensor) and own[key].shape != saved[key].shape:
                return f"its {key} is {list(saved[key].shape)}, not {list(own[key].shape)}"
        return None
    if record["classes"][name] != type(part).__name__:
        return f"its {name} is {record['classes'][name]}, not {type(part).__name__}"
    if name == "optimizer":
        sizes = [
            [len(g["params"]) for g in gs] for gs in (saved["param_groups"], part.param_groups)
        ]
        if sizes[0] != sizes[1]:
            return f"its optimizer's groups have {sizes[0]} parameters, not {sizes[1]}"
        parameters = [p for group in part.param_groups for p in group["params"]]
        for number, state in saved["state"].items():
            for moment in map(state.get, ("momentum_buffer", "exp_avg", "square_avg")):
                if moment is not None and moment.shape != parameters[number].shape:
                    return "its optimizer lists the parameters in another order"
    return None


def load(members: Sequence[Member], path: Path, fleet: Sequence[Member]) -> None:
    """`members` may be only some of the `fleet`."""
    records, population = _read(path)
    if len(records) != len(members):
        raise ValueError(f"{path} holds {len(records)} members, and this fleet has {len(members)}")
    pairs = list(zip(members, records, strict=True))
    for member, record in pairs:
        for name, part in member.parts().items():
            if mismatch := _mismatch(name, part, record):
                raise ValueError(f"member {member.index}: {path} does not fit: {mismatch}")
    with Interrupts(), contextlib.ExitStack() as rollback:
        for member, record in pairs:
            for name, part in member.parts().items():
                rollback.callback(put, part, copy.deepcopy(part.state_dict()))
                with blaming(member):
                    put(part, record[name])
            for key, attribute in plain_attributes(member, record.get("attributes", {})).items():
                with blaming(member):
                    rollback.callback(attribute.write, attribute.read())
                    attribute.write(record["attributes"][key])
        rollback.pop_all()
        # A member that is loaded from its neighbour's file must not repeat its dropout.
        taken = {(other.seed, other.stream) for other in set(fleet) - set(members)}
        for member, record in pairs:
            for name in _COUNTERS:
                setattr(member, name, record["random"][name])
            member.varied = record.get("attributes", {})
            member.unrestored = {
                k
                for k, v in member.varied.items()
                if isinstance(v, dict) and v["choice"] is not None
            }
            while (member.seed, member.stream) in taken:
                member.stream += 1
            taken.add((member.seed, member.stream))
        Standing.drop(members)
        if population:
            Standing(members, population)
