"""Files and folders that a job opens, but that are none of its inputs."""

import itertools
import os
import sys

from covey._jobs.modules.installed import PYTHONS_FOLDERS, is_users_file

_OF_THE_SYSTEM = (
    *("/dev/fd/", "/dev/std", "/dev/shm/sem.", "/dev/shm/torch_", "/dev/char/", "/dev/nvidia"),
    *("/etc/", "/proc/", "/sys/", "/lib/", "/lib64/", "/run/secrets/", "/var/cache/", "/var/run/"),
    *("/usr/bin/", "/usr/include/", "/usr/lib/", "/usr/lib64/", "/usr/share/", "/usr/local/cuda"),
    *("/usr/local/lib/", "/usr/local/share/fonts", "/usr/X11"),
)
_IN_THE_ENVIRONMENT = ("bin/", "conda-meta/", "include/", "lib/", "lib64/", "share/", "ssl/")
# Tools' caches and logins, which change by themselves.
_AT_HOME = (".aws/", ".fonts", ".local/share/fonts", ".netrc", ".nv/", ".ssh/", ".triton/")
_IN_THE_CACHE = (
    *("covey/", "fontconfig/", "matplotlib/", "pip/", "torch/kernels/", "torch_extensions/"),
    *("huggingface/token", "huggingface/stored_tokens", "huggingface/xet/", "wandb/"),
)
_CACHE_VARIABLES = ("COVEY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_ANYWHERE = ("/.git/", "/torchinductor_", "/.config/wandb/")


def ignored_starts(run_folder: str) -> tuple[str, ...]:
    home = os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    starts = {
        *_OF_THE_SYSTEM,
        *PYTHONS_FOLDERS,
        *map("/".join, itertools.product({sys.prefix, sys.base_prefix}, _IN_THE_ENVIRONMENT)),
        *(f"{home}/{name}" for name in _AT_HOME),
        *(f"{cache}/{name}" for name in _IN_THE_CACHE),
        *(f"{os.environ[name]}/" for name in _CACHE_VARIABLES if os.environ.get(name)),
        *(f"{run_folder}/{name}/" for name in ("jobs", "results", "states", "lent")),
    }
    # Whatever else it is, the folder in which the user works is the user's.
    here = f"{os.getcwd()}/"
    return tuple(start for start in starts if not here.startswith(start))


def is_incidental_file(path: str) -> bool:
    return (
        path.endswith(".pyc") or any(part in path for part in _ANYWHERE) or not is_users_file(path)
    )


def is_incidental_listing(path: str, may_be_search: bool) -> bool:
    """Imports and the search for plug-ins list the search path, and packages their own data."""
    path = os.path.normpath(path)
    if os.path.basename(path) == "__pycache__":
        return True
    searched = (os.path.abspath(str(folder)) for folder in (*sys.path, *sys.path_importer_cache))
    for folder in searched:
        if path == folder and may_be_search:
            return True
        if path.startswith(f"{folder}/"):
            package = path[len(folder) + 1 :].partition("/")[0]
            if not is_users_file(f"{folder}/{package}/__init__.py"):
                return True
    return is_incidental_file(f"{path}/")
