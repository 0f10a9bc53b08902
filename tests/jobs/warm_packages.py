"""What the tests of warm starts share. The fixture `install` writes their packages."""

import importlib
import os

import covey

# As with an extension module, a second import of such a package in one process would fail.
ONLY_ONCE = "import torch; torch.library.define(__name__ + '::op', '() -> ()')\n"


def make_take():
    def take(name):
        """Whether the module was imported ahead of the job, and its VALUE."""
        module = importlib.import_module(name)
        return os.getpid() != module.PID, getattr(module, "VALUE", None)

    return take


take = make_take()


def in_turn(function, items=range(3), **options):
    return covey.map(function, items, max_jobs=1, **options)
