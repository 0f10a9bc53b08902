"""What can be known of Python code without running it: whose it is, and what it names."""

import dis
import functools
import sys
import sysconfig
import types
from typing import Any, NamedTuple

from torch import nn

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.lru_cache(maxsize=4096)
def is_library(module_name: Any) -> bool:
    """Python's, PyTorch's and NumPy's own code is trusted to keep no settings in its globals."""
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in ("torch", "numpy")
    path = getattr(sys.modules.get(package), "__file__", None)  # a user's package may shadow one
    return path is None or path.startswith((_STANDARD_LIBRARY, sys.base_exec_prefix))


@functools.lru_cache(maxsize=1024)
def own_classes(kind: Any) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not is_library(base.__module__))


@functools.lru_cache(maxsize=1024)
def inherited_names(kind: Any) -> frozenset[str]:
    """What library code may use of an instance without any user code naming it."""
    bases = set(kind.__mro__) - {*own_classes(kind), nn.Module, object}
    return frozenset(name for base in bases for name in vars(base))


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]  # and all other names but those of variables
    imports: tuple[str, ...]
    rebinds: bool  # whether it assigns to a global, or to a variable of an outer function


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Those of a function and its inner ones."""
    instructions = list(dis.get_instructions(code))
    inner = [names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    own = (
        {i.argval for i in instructions if i.opname.endswith("_GLOBAL")},
        set(code.co_names),
        {i.argval for i in instructions if i.opname == "IMPORT_NAME"},
    )
    named_globals, attributes, imports = (
        tuple(sorted(names.union(*(n[:3][field] for n in inner))))
        for field, names in enumerate(own)
    )
    rebinds = any(n.rebinds for n in inner) or any(
        i.opname == "STORE_GLOBAL" or (i.opname == "STORE_DEREF" and i.argval in code.co_freevars)
        for i in instructions
    )
    return Names(named_globals, attributes, imports, rebinds)
