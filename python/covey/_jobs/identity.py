"""Objects that must be the same one on both sides, and so are never copied."""

import importlib
import linecache
import marshal
import os
import random
import sys
import types
import uuid
import weakref
from typing import Any

import numpy as np
import torch

# `from random import shuffle` holds the first of these, and a copy would miss the job's seed.
_AMBIENT: dict[str, Any] = {
    "random": vars(random)["_inst"],
    "numpy.random": vars(np.random.mtrand)["_rand"],
    "torch.default_generator": torch.default_generator,
    "os.environ": os.environ,
}
_AMBIENT_NAMES = {id(value): name for name, value in _AMBIENT.items()}


def ambient_name(value: Any) -> str | None:
    return _AMBIENT_NAMES.get(id(value))


def _ambient(name: str) -> Any:
    return _AMBIENT[name]


def reduce_common(value: Any) -> tuple[Any, ...] | None:
    """Where cloudpickle would copy or refuse what each process has for itself."""
    if name := ambient_name(value):
        return _ambient, (name,)
    # Such as torch.backends.cudnn.
    is_special = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
    if is_special and sys.modules.get(name := value.__name__) is value:
        return importlib.import_module, (name,)
    return None


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle would drop the file's name, and with it the source in tracebacks."""
    is_on_disk = os.path.exists(code.co_filename)
    return _code, (marshal.dumps(code), [] if is_on_disk else linecache.getlines(code.co_filename))


def _code(data: bytes, lines: list[str]) -> Any:
    code = marshal.loads(data)
    if lines:  # of a notebook's cell
        remember_source(code.co_filename, lines)
    return code


def remember_source(path: str, lines: list[str]) -> None:
    linecache.cache[path] = sum(map(len, lines)), None, lines, path


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_python_class(kind: type) -> bool:
    """As opposed to one that is built in."""
    immutable, on_heap = 1 << 8, 1 << 9
    return kind.__flags__ & (immutable | on_heap) == on_heap


def is_named_in_main(value: Any) -> bool:
    if not isinstance(value, (type, types.FunctionType)) or value.__module__ != "__main__":
        return False
    found: Any = sys.modules["__main__"]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


# A class that came back by value would overwrite the caller's own with the job's copy of it.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
sent_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
received_classes: dict[type, str] = {}


def token_for(kind: type) -> str:
    token = _tokens.setdefault(kind, uuid.uuid4().hex)
    sent_classes[token] = kind
    return token
