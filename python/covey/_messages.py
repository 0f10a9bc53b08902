"""Warnings and errors that point at the user's line and member."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from covey._data import Block
from covey._member import Member, name_members


def warn(message: str) -> None:
    """From the user's line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _on_batch(block: Block) -> str:
    shapes = ", ".join(
        f"{str(column.dtype).removeprefix('torch.')}{list(shape)}"
        for column, shape in zip(block.columns, block.shapes, strict=True)
        if shape is not None
    )
    lengths = {shape[0] for shape in block.shapes if shape}
    return f"on a batch of {shapes}{', which differ in length' if len(lengths) > 1 else ''}, "


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def is_out_of_memory(error: Exception) -> bool:
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def blaming(
    members: Member | Sequence[Member], block: Block | None = None, *, sparing: Any = ()
) -> Iterator[None]:
    """Names the members in whatever their code or their data raises."""
    try:
        yield
    except Exception as error:
        who = f"{name_members([members] if isinstance(members, Member) else members)}:"
        if isinstance(error, sparing) or str(error).startswith(who):
            raise
        if is_out_of_memory(error):
            raise MemoryError(f"{who} out of memory: {error}") from error
        batch = "" if block is None else _on_batch(block)
        raise ValueError(f"{who} {batch}{type(error).__name__}: {error}") from error
