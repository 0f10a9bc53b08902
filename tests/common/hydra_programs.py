"""Runs Hydra programs in the tests' own process, which spares each two imports of PyTorch."""

import logging
import os
import runpy
import sys
from pathlib import Path

import pytest

from packages import package


def run_here(script, *arguments):
    """Gives the exit status."""
    singleton = package("hydra.core.singleton").Singleton
    state, level, script = singleton.get_state(), logging.root.level, os.path.abspath(script)
    folder = os.path.dirname(script)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "argv", [script, *arguments])
        patch.setattr(logging.root, "handlers", [])
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as leaving:
            return leaving.code
        finally:
            singleton.set_state(state)
            logging.root.setLevel(level)
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{folder}/"):
                    del sys.modules[name]
    return 0


def write(**files):
    """`a_py` is the file a.py."""
    for name, text in files.items():
        Path(".".join(name.rsplit("_", 1))).write_text(text)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))
