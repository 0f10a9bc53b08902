"""Stands between Python's finding of a module and its running."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

from covey._jobs.modules.installed import is_users_file
from covey._jobs.warm.contents import is_standard

F = TypeVar("F", bound=Callable[..., Any])

# A finder would also be asked by code that only checks whether a package is there.
_bootstrap = vars(vars(importlib)["_bootstrap"])
load: Callable[[ModuleSpec], Any] = _bootstrap["_load_unlocked"]


def intercept(instead: Callable[[ModuleSpec], Any]) -> None:
    _bootstrap["_load_unlocked"] = instead


def as_importlib(function: F) -> F:
    """Warnings and tracebacks then pass over the function's frames, as they do over importlib's."""
    function.__code__ = function.__code__.replace(co_filename=load.__code__.co_filename)
    return function


def is_users(spec: ModuleSpec) -> bool:
    places = [spec.origin or ""] if spec.has_location else spec.submodule_search_locations or ()
    return any(map(is_users_file, places))


def is_installed(spec: ModuleSpec) -> bool:
    return not (is_standard(spec.name) or spec.name in sys.builtin_module_names or is_users(spec))
