"""What a job takes over from its caller, so that it behaves as the caller's own call would."""

import contextlib
import copy
import hashlib
import importlib.machinery
import logging
import os
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from covey._base import labels
from covey._jobs.identity import main_globals
from covey._jobs.modules.installed import is_users_file
from covey._jobs.modules.user_modules import ModuleSources, late_imports
from covey._jobs.process.cores import given_cores
from covey._jobs.process.reruns import mark_caller
from covey._jobs.warm.step import distributions


def _flag(holder: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: getattr(holder, name), lambda value: setattr(holder, name, value)


def _log_from(level: int) -> None:
    # covey adds no handler, since one would make the job's own basicConfig do nothing.
    logging.root.setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)


# Scripts set these at top level, which a job never runs. Each has a getter and a setter.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    **{
        f"cudnn.{name}": _flag(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    },
    **{
        f"{name}.fp32_precision": _flag(holder, "fp32_precision")
        for name, holder in {
            "all": torch.backends,
            "matmul": torch.backends.cuda.matmul,
            "cudnn": torch.backends.cudnn,
            "conv": getattr(torch.backends.cudnn, "conv", None),
            "rnn": getattr(torch.backends.cudnn, "rnn", None),
        }.items()
    },
    "logging": (lambda: logging.root.level, _log_from),
}


def _setting(name: str) -> Any:
    # PyTorch has two ways to set TF32: the older refuses to mix, and the newer may be missing.
    with contextlib.suppress(RuntimeError, AttributeError):
        return _SETTINGS[name][0]()
    return None


def settings() -> dict[str, Any]:
    return {name: value for name in _SETTINGS if (value := _setting(name)) is not None}


def _umask() -> int | None:
    # os.umask cannot read it without changing it for every thread.
    with open("/proc/self/status", "rb") as status:
        return next((int(line[6:], 8) for line in status if line.startswith(b"Umask:")), None)


# These variables describe the caller's machine, even if the script has set them.
_OF_ONE_MACHINE = ("CUDA_VISIBLE_DEVICES", "COVEY_", "RAY_", "SLURM_", "TMPDIR", "TORCHINDUCTOR_")
# These describe the caller's login, unless the script has set them.
_OF_ONE_LOGIN = (
    *("CONDA_", "CUDA_", "DBUS_", "DISPLAY", "LANG", "LC_", "LD_", "NVIDIA_", "PYTHON", "SSH_"),
    *("VIRTUAL_ENV", "XDG_"),
)


def _variables_for_nodes() -> tuple[dict[str, str], dict[str, str]]:
    """The environment variables that the script has set, and those that it started with."""
    with open("/proc/self/environ", "rb") as file:
        at_start = set(map(os.fsdecode, file.read().split(b"\0")))
    own, inherited = {}, {}
    for name, value in os.environ.items():
        if name.startswith(_OF_ONE_MACHINE):
            continue
        if f"{name}={value}" not in at_start:
            own[name] = value
        elif not name.startswith(_OF_ONE_LOGIN):
            inherited[name] = value
    return own, inherited


class Context:
    def __init__(
        self,
        function: Any,
        imports: dict[str, str] | None = None,
        is_remote: bool = False,
        copies_shell_variables: bool = False,
    ) -> None:
        """`imports` are the files of modules that the function is known to import later."""
        if not imports and isinstance(function, types.FunctionType):
            imports = late_imports(function)
        self.sources = ModuleSources.capture(imports or {})
        # A node's own environment and libraries are only added to.
        self.is_remote = is_remote
        own, inherited = _variables_for_nodes() if is_remote else (dict(os.environ), {})
        self.environment = own | mark_caller(function)
        # The variables that a node gets only if it lacks them.
        self.fallbacks = inherited if copies_shell_variables else {}
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self.path = [entry for entry in path if is_users_file(entry)] if is_remote else path
        self.folder, self.arguments = os.getcwd(), sys.argv
        self.umask, self.cores = _umask(), given_cores()
        self.settings = settings()
        main = main_globals()
        self.main = {name: main[name] for name in main.keys() & {"__file__", "__package__"}}

    def without_sources(self) -> "Context":
        other = copy.copy(self)
        other.sources = ModuleSources({})
        return other

    def kind_of(self, function: Any) -> bytes:
        """Jobs of one kind share a warm server. A function that is edited keeps its kind."""
        function = getattr(function, "func", function)
        name = labels.name_of(function)
        code = function.__code__ if isinstance(function, types.FunctionType) else None
        place = code and (function.__module__, function.__qualname__)
        names = code.co_names if code and name == "<lambda>" else ()
        described = name, place, names, vars(self.without_sources()), distributions()
        return hashlib.sha256(ascii(described).encode()).digest()[:16]

    def apply(self, variables: dict[str, str]) -> None:
        of_node = self.fallbacks | dict(os.environ) if self.is_remote else {}
        wanted = of_node | self.environment | variables
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)
        time.tzset()
        tempfile.tempdir = None
        self._apply_paths()
        sys.argv[:] = self.arguments
        self.sources.install()
        if self.umask is not None:
            os.umask(self.umask)
        for name, value in self.settings.items():
            if _setting(name) != value:
                _SETTINGS[name][1](value)
        self._replace_main()

    def _apply_paths(self) -> None:
        if self.is_remote:
            os.chdir(self.folder if os.path.isdir(self.folder) else os.getcwd())
            sys.path[:0] = self.path
        else:
            os.chdir(self.folder)
            sys.path[:] = self.path
            os.sched_setaffinity(0, self.cores)

    def _replace_main(self) -> None:
        # A warm server has replaced it already, and its packages may hold that one.
        main = sys.modules["__main__"]
        main = main if main.__spec__ else types.ModuleType("__main__")
        vars(main).update(self.main, __builtins__=sys.modules["builtins"])
        # Under this name, multiprocessing's children do not run the caller's script.
        name = f"{main.__package__ or ''}.__main__".lstrip(".")
        main.__spec__ = importlib.machinery.ModuleSpec(name, None)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
