"""What a job needs of the script, whose top-level code it does not run.

A config names code in text, so the task's own code does not show all that a job will use.
"""

import ast
import contextlib
import importlib
import sys
import types
from typing import Any

import torch

from covey._base.bytecode import names_in
from covey._jobs.identity import main_globals
from covey._jobs.modules.installed import is_users_file
from covey._jobs.modules.user_modules import imports_of, tree_of
from covey._jobs.pickling.pickler import pickle_for_job
from covey._jobs.pickling.tensor_buffers import Arena


def _import_all(names: list[str]) -> list[str]:
    for name in names:
        importlib.import_module(name)
    return names


class _Imports(list[str]):
    """Unpickling it imports these modules."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_all, (list(self),)


def _looks_up_by_name(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "") in ("eval", "exec", "globals")
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and node.value.startswith("__main__.")
    return isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.modules"


def _sendable_globals() -> dict[str, Any]:
    found, arena = {}, Arena(is_frozen=True)
    for name, value in sorted(main_globals().items()):
        with contextlib.suppress(TypeError):
            if not name.startswith("__"):
                pickle_for_job(value, name, arena, [], with_settings=False)
                found[name] = value
    return found


def _naming(words: list[str], path: str) -> types.FunctionType:
    """A function of the script's that only spells out these words."""
    code = compile("", path, "exec")
    return types.FunctionType(code.replace(co_consts=(*code.co_consts, *words)), main_globals())


class Script:
    def __init__(self) -> None:
        path = main_globals().get("__file__") or "<script>"
        tree = tree_of(path) if is_users_file(path) else ast.parse("")
        names = dict.fromkeys(imports_of(tree, main_globals().get("__package__") or ""))
        # A module may register on import what only the config names.
        self.imports = _Imports(n for n in names if getattr(sys.modules.get(n), "__spec__", None))
        # A job gets those of a module's globals that its code names. A `_target_` may read any
        # that the script has set, so the script counts as such code.
        words = [*self.imports, *sorted(names_in(compile(tree, path, "exec")))]
        self._reach = _naming(words, path)
        self.globals = _sendable_globals() if any(map(_looks_up_by_name, ast.walk(tree))) else {}
        # PyTorch's own first seed has 64 random bits.
        self.seed = torch.initial_seed() if torch.initial_seed() < 2**32 else None
