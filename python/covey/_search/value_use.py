"""Checks that a job uses the values that PBT has given it.

The item must stay the plain object that libraries accept. So from a copy until the next score, the
keys of its dicts, or of those that hold its attributes, are replaced by keys that notice reads.
"""

import codecs
import contextlib
import functools
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from covey._base import nested
from covey._search.hyperparameters import Hyperparameters
from covey._search.optimizer_options import Option
from covey._search.step_hook import before_steps


class _WatchedKey(str):
    """A key that notices reads, since a dict compares it with the key that is looked up."""

    def __init__(self, _: str) -> None:
        self.was_read = mmap.mmap(-1, 1)  # shared, since a DataLoader's workers may be the readers

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        if is_equal:
            self.was_read[0] = 1
        return is_equal

    def __hash__(self) -> int:
        self.was_read[0] = 1  # as setattr does in a loop over the items
        return str.__hash__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.was_read[0] = 1
        # The one way to make text that torch.load allows by default.
        return codecs.encode, (codecs.encode(str(self), "rot13"), "rot13")


def _register_with_yaml() -> None:
    """PyYAML picks a representer by exact type, so it would refuse a watched key."""
    dumpers = ("Dumper", "SafeDumper", "CDumper", "CSafeDumper")
    for dumper in filter(None, (getattr(sys.modules.get("yaml"), name, None) for name in dumpers)):
        for each in (dumper, *dumper.__subclasses__()):  # as OmegaConf has one of its own
            each.add_representer(_WatchedKey, lambda writer, key: writer.represent_str(str(key)))


def _replace_key(table: dict[Any, Any], new: str) -> None:
    name = str(new)
    for old in list(table):  # all keys, to keep their order
        table[new if isinstance(old, str) and str(old) == name else old] = table.pop(old)


@contextlib.contextmanager
def _watching_slot(holder: Any, name: str) -> Iterator[mmap.mmap]:
    was_read = _WatchedKey(name).was_read
    owner = next(kind for kind in type(holder).__mro__ if name in vars(kind))
    slot = vars(owner)[name]

    def read(instance: Any) -> Any:
        was_read[0] |= instance is holder
        return slot.__get__(instance)

    setattr(owner, name, property(read, slot.__set__, slot.__delete__))
    yield was_read
    setattr(owner, name, slot)


@contextlib.contextmanager
def _watching(holder: Any, name: str) -> Iterator[mmap.mmap]:
    """Gives a byte that a read of this entry or attribute sets."""
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    table = table["_content"] if nested.is_omegaconf(holder) else table
    if name in table:
        _replace_key(table, key := _WatchedKey(name))
        yield key.was_read
        _replace_key(table, name)
    else:
        with _watching_slot(holder, name) as was_read:
            yield was_read


class ValueUse:
    def __init__(self, fail: Callable[[str], None]) -> None:
        self._fail = fail
        self._config: Any = {}
        self._to_read: set[str] = set()  # keys that only the job can apply
        self._to_keep: set[str] = set()  # keys that the job could overwrite before its next step
        self._reads: dict[str, mmap.mmap] = {}
        self._watches = contextlib.ExitStack()
        self._hooks: list[Any] = []

    def expect_reads(
        self, config: Any, hyperparameters: Hyperparameters, changed: Iterable[str]
    ) -> None:
        self._config = config
        self._to_read.update(key for key in changed if not hyperparameters.holders(key))

    def expect_steps(self, hyperparameters: Hyperparameters, keys: Iterable[str]) -> None:
        for key in keys:
            for option in hyperparameters.holders(key):
                if isinstance(option, Option) and not option.has_scheduler():
                    self._to_keep.add(key)
                    check = functools.partial(self._check_kept, key, option, option.read())
                    self._hooks += before_steps(option.optimizers, check)

    def _check_kept(self, key: str, option: Option, value: Any) -> None:
        if key not in self._to_keep:
            return
        with self.paused():
            is_lost = key in self._to_keep and option.read() != value
            self._to_keep.discard(key)
            if is_lost:
                self._fail(
                    f"PBT set {key!r} to {value!r}, but the job overwrote it with "
                    f"{option.read()!r} before its next step; compute it from config[{key!r}] each "
                    "time, or use a scheduler and put that in state="
                )

    def unread(self) -> list[str]:
        """Ends the watch, and gives the keys that were not read. Call it only while `paused`."""
        keys = sorted(self._to_read)
        self._to_read, self._to_keep = set(), set()
        while self._hooks:
            self._hooks.pop().remove()
        return keys

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, reads of the config do not count, since they are covey's own."""
        read = {key for key, was_read in self._reads.items() if was_read[0]}
        self._to_read -= read
        self._to_keep -= read
        self._reads = {}
        self._watches.close()
        try:
            yield
        finally:
            if self._to_read or self._to_keep:
                _register_with_yaml()
                self._watch(self._to_read | self._to_keep)

    def _watch(self, keys: set[str]) -> None:
        paths = {key: nested.path_to(self._config, key) for key in keys}
        flags: dict[tuple[int, str], mmap.mmap] = {}
        for key, path in paths.items():
            # Of an entry of a list, only reads of the whole list can be seen.
            for holder, name in [step for step in path if isinstance(step[1], str)][-1:]:
                if (id(holder), name) not in flags:
                    flags[id(holder), name] = self._watches.enter_context(_watching(holder, name))
                self._reads[key] = flags[id(holder), name]
        for was_read in flags.values():
            was_read[0] = 0
