"""What a job takes over from its caller, so that it behaves as the caller's own call would."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from covey._jobs.fingerprint import is_users_file


def _flag(holder: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: getattr(holder, name), lambda value: setattr(holder, name, value)


# Scripts set these at the top, which a job never runs. Each is a getter and a setter.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    **{
        f"cudnn.{name}": _flag(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    },
}


def _settings() -> dict[str, Any]:
    values = {}
    for name, (get, _) in _SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # PyTorch refuses to mix two ways to set TF32
            values[name] = get()
    return values


def _umask() -> int | None:
    # os.umask cannot read it without changing it for every thread.
    with open("/proc/self/status", "rb") as status:
        return next((int(line[6:], 8) for line in status if line.startswith(b"Umask:")), None)


def _users_modules() -> dict[str, str]:
    modules = [(name, m) for name, m in sys.modules.copy().items() if type(m) is types.ModuleType]
    paths = {name: vars(module).get("__file__") for name, module in modules}
    return {name: path for name, path in paths.items() if path and is_users_file(path)}


@dataclass
class Context:
    folder: str
    environment: dict[str, str]
    path: list[str]
    arguments: list[str]
    umask: int | None
    cores: set[int]
    settings: dict[str, Any]
    main: dict[str, Any]
    modules: dict[str, str]

    @classmethod
    def capture(cls) -> "Context":
        main = vars(sys.modules["__main__"])
        return cls(
            os.getcwd(),
            dict(os.environ),
            [entry for entry in sys.path if isinstance(entry, str)],
            sys.argv,
            _umask(),
            os.sched_getaffinity(0),
            _settings(),
            {name: main[name] for name in ("__file__", "__package__") if name in main},
            _users_modules(),
        )

    def apply(self, variables: dict[str, str]) -> None:
        wanted = self.environment | variables
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)
        time.tzset()
        tempfile.tempdir = None
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.arguments
        sys.path_importer_cache.clear()
        sys.meta_path.append(_FileFinder(self.modules))
        if self.umask is not None:
            os.umask(self.umask)
        os.sched_setaffinity(0, self.cores)
        present = _settings()
        for name, value in self.settings.items():
            if present.get(name) != value:
                _SETTINGS[name][1](value)
        self._replace_main()

    def _replace_main(self) -> None:
        main = types.ModuleType("__main__")
        vars(main).update(self.main, __builtins__=sys.modules["builtins"])
        # Under this name, multiprocessing's children do not run the caller's script.
        name = f"{main.__package__ or ''}.__main__".lstrip(".")
        main.__spec__ = importlib.machinery.ModuleSpec(name, None)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main


@dataclass
class _FileFinder:
    """Finds the modules that the caller loaded by their paths, outside sys.path."""

    paths: dict[str, str]

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self.paths:
            return importlib.util.spec_from_file_location(name, self.paths[name])
        if any(known.startswith(f"{name}.") for known in self.paths):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
