"""The times of a race on a GPU, kept on disk so that later runs need no race and choose alike."""

import contextlib
import ctypes
import functools
import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from covey._base import libprivate
from covey._base.files import replacing
from covey._base.libcovey import built_file
from covey._engines.route import ENGINES

_KEPT_FILES = 2048
_LONGEST_PATH = 4096


@functools.cache
def _versions() -> tuple[Any, ...]:
    library = built_file("libcovey.so").read_bytes()  # which differs with each build
    cudnn = torch.backends.cudnn.version() if torch.version.cuda else None
    return hashlib.sha256(library).hexdigest(), torch.__version__, torch.version.cuda, cudnn


def _path(key: tuple[Any, ...]) -> Path | None:
    name = hashlib.sha256(repr((key, _versions())).encode()).hexdigest()[:32]
    folder = ctypes.create_string_buffer(_LONGEST_PATH)
    if not libprivate.lib.covey_cache_folder(folder, len(folder)):
        return None
    return Path(os.fsdecode(folder.value), "races", f"{name}.json")


class Times:
    """A file that is damaged, or cannot be written, costs only another race."""

    def __init__(self, key: tuple[Any, ...]) -> None:
        """The key's `repr` must be the same in every process."""
        self._path = _path(key)
        self.seconds = self._read()  # of one step of all members, by engine
        self.is_earlier = bool(self.seconds)  # whether they are all from an earlier run

    def _read(self) -> dict[str, float]:
        try:
            found = json.loads(self._path.read_bytes()) if self._path else {}
        except (OSError, RecursionError, ValueError):
            return {}
        pairs = found.items() if isinstance(found, dict) else ()
        times = ((name, own) for name, own in pairs if name in ENGINES and type(own) is float)
        return {name: own for name, own in times if 0 <= own < math.inf}

    def add(self, engine: str, seconds: float) -> None:
        self.seconds[engine], self.is_earlier = float(seconds), False
        if self._path is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                # An engine may have failed only for want of memory at this moment.
                lasting = {name: own for name, own in self.seconds.items() if own < math.inf}
                file.write(json.dumps(lasting).encode())
            if len(files := list(self._path.parent.iterdir())) > _KEPT_FILES:
                for old in sorted(files, key=os.path.getmtime)[: _KEPT_FILES // 2]:
                    old.unlink()
