"""Changes to objects that are not covey's own."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object for a while."""
    before = {name: vars(holder)[name]} if name in vars(holder) else {}
    vars(holder)[name] = value
    try:
        yield
    finally:
        del vars(holder)[name]
        vars(holder).update(before)
