"""Library code that runs unobserved. It only looks at its arguments, and caches what it finds."""

import types
from typing import Any

from covey._base.torch_internals import CACHING_MODULES, HOOK_NUMBERER, MODULE_TAGGER
from covey._guards.objects import bases_of, class_namespace, is_a
from covey._guards.walk import defaults_key

_MODULES = CACHING_MODULES | {"typing", "typing_extensions", "warnings", "_py_warnings"}
_FUNCTIONS = frozenset(
    {("inspect", "signature"), ("re", "_compile"), MODULE_TAGGER, HOOK_NUMBERER}
    # These may ask NVML through ctypes, as they do once Lightning has been imported.
    | {("torch.cuda", "is_available"), ("torch.cuda", "device_count")}
)


def _is_anothers(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") not in _MODULES


def is_trusted(module: str, frame: types.FrameType) -> bool:
    """Code that calls other code, as a decorator's wrapper or `Box[int](...)` does, is not."""
    code = frame.f_code
    if module not in _MODULES:
        return (module, code.co_name) in _FUNCTIONS
    if code.co_name == "__call__" and module.startswith("typing"):
        return False
    return not any(_is_anothers(frame.f_locals.get(name)) for name in code.co_freevars)


def names_read(frame: types.FrameType) -> list[str]:
    """What it is about to read of its arguments, in the journal's terms."""
    code = frame.f_code
    if code.co_name not in ("signature", "__instancecheck__"):
        return []
    first: Any = frame.f_locals.get(code.co_varnames[0])
    if code.co_name == "signature":
        functions = [first.__func__ if type(first) is types.MethodType else first]
        while type(functions[-1]) is types.FunctionType and functions[-1] not in functions[:-1]:
            functions.append(vars(functions[-1]).get("__wrapped__"))
        return [defaults_key(function.__code__) for function in functions[:-1]]
    # A protocol asks which of its attributes an object has.
    namespaces = map(class_namespace, bases_of(first) if is_a(first, type) else ())
    lists = ("__annotations__", "__protocol_attrs__")
    names = [n for own in namespaces for part in (own, *map(own.get, lists)) for n in part or ()]
    return [name for name in names if not name.startswith("_")]
