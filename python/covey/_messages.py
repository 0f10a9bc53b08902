"""Warnings and errors that point at the user's line and member."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey._data import Block
from covey._member import Member


def warn(message: str) -> None:
    """From the user's line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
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


@contextlib.contextmanager
def blaming(member: Member, block: Block | None = None) -> Iterator[None]:
    """Names the member in whatever its code or its data raises."""
    try:
        yield
    except Exception as error:
        who = f"member {member.index}:"
        if str(error).startswith(who):
            raise
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(f"{who} out of memory: {error}") from error
        batch = "" if block is None else _on_batch(block)
        raise ValueError(f"{who} {batch}{type(error).__name__}: {error}") from error
