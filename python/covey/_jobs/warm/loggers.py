"""The loggers that an import makes, sets up and consults.

A module keeps the logger that it was given, so a job must get that very object for the name.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from covey._jobs.warm.guards import Condition

_AS_NEW: dict[str, Any] = {
    "level": logging.NOTSET,
    "propagate": True,
    "disabled": False,
    "handlers": [],
    "filters": [],
}
_manager = logging.Logger.manager
_get_logger = logging.Manager.getLogger
_hidden: dict[str, logging.Logger] = {}


def _make(name: str) -> logging.Logger:
    kind = logging.getLoggerClass()
    return _hidden[name] if type(_hidden.get(name)) is kind else kind(name)


def _register(logger: logging.Logger) -> None:
    maker: Any = _manager.loggerClass
    vars(_manager)["loggerClass"] = lambda _: logger
    _get_logger(_manager, logger.name)
    _manager.loggerClass = maker


def registered() -> list[logging.Logger]:
    return [each for each in _manager.loggerDict.values() if isinstance(each, logging.Logger)]


def hide_all_but(kept: list[logging.Logger]) -> None:
    _forget_levels()
    _hidden.update((logger.name, logger) for logger in registered())
    _manager.loggerDict.clear()
    for logger in kept:
        _register(logger)
    vars(_manager)["loggerClass"] = _make


def _forget_levels() -> None:
    vars(type(_manager))["_clear_cache"](_manager)


def _read(name: str, attribute: str, asked: int | None) -> Any:
    """To a question such as `isEnabledFor(asked)`, most levels give the same answer."""
    logger = logging.root if name == "root" else _manager.loggerDict.get(name)
    value = getattr(logger, attribute, _AS_NEW[attribute])
    if asked is not None:
        return not value, value <= asked
    return value[:] if type(value) is list else value


class Loggers:
    """One import's. The `on_` methods stand in for those of `logging` while it runs."""

    def __init__(self) -> None:
        self.conditions: dict[Any, Condition] = {}
        self._taken: dict[str, logging.Logger] = {}
        self._old: dict[tuple[logging.Logger, str], Any] = {}
        self._new: dict[tuple[logging.Logger, str], Any] = {}
        self._asked: int | None = None
        self._is_paused = False

    @property
    def changes_any(self) -> bool:
        return bool(self._new)

    def _get(self, name: str) -> logging.Logger:
        self._is_paused = True
        try:
            return _get_logger(_manager, name)
        finally:
            self._is_paused = False

    def on_get_logger(self, real: Callable[..., Any], manager: Any, name: str) -> Any:
        if manager is not _manager:
            return real(manager, name)
        self._taken[name] = self._get(name)
        return self._taken[name]

    def on_question(self, real: Callable[..., Any], logger: logging.Logger, level: int) -> Any:
        self._require("logging.disable", lambda: _manager.disable >= level, level)
        vars(logger)["_cache"].clear()
        self._asked = level
        try:
            return real(logger, level)
        finally:
            self._asked = None

    def on_read(self, real: Callable[..., Any], logger: logging.Logger, attribute: str) -> Any:
        if (attribute in _AS_NEW or attribute == "parent") and self._is_watched(logger):
            name = vars(logger)["name"]
            if attribute == "parent":
                if "." in name:  # a job may have set up the logger in between
                    self._get(name.rpartition(".")[0])
            elif (logger, attribute) not in self._old:
                asked = self._asked if attribute == "level" else None
                read = functools.partial(_read, name, attribute, asked)
                self._require(f"logging.getLogger({name!r}).{attribute}", read, asked)
                if type(value := vars(logger)[attribute]) is list:  # which may now be changed
                    self._old[logger, attribute] = value
                    vars(logger)[attribute] = value[:]
        return real(logger, attribute)

    def on_write(self, real: Callable[..., Any], logger: Any, attribute: str, value: Any) -> None:
        if attribute in _AS_NEW and self._is_watched(logger):
            self._old.setdefault((logger, attribute), vars(logger)[attribute])
            self._new[logger, attribute] = value
        real(logger, attribute, value)

    def _is_watched(self, logger: logging.Logger) -> bool:
        name = vars(logger).get("name", "")
        return not self._is_paused and logger in (logging.root, _manager.loggerDict.get(name))

    def _require(self, name: str, read: Callable[[], Any], asked: int | None) -> None:
        if (name, asked) not in self.conditions:
            self._is_paused = True
            self.conditions[name, asked] = Condition.as_now(name, read)
            self._is_paused = False

    def finish(self) -> None:
        for (logger, attribute), old in self._old.items():
            new = vars(logger)[attribute]
            if (logger, attribute) in self._new or new != old:
                self._new[logger, attribute] = new

    def changed(self) -> str | None:
        for name, logger in self._taken.items():
            present = _manager.loggerDict.get(name)
            if present is not logger and isinstance(present, logging.Logger):
                return f"logging.getLogger({name!r})"
        return None

    def redo(self) -> None:
        for name, logger in self._taken.items():
            if _manager.loggerDict.get(name) is not logger:
                _register(logger)
        self._put(self._new)

    def undo(self) -> None:
        self._put(self._old)

    def _put(self, values: dict[tuple[logging.Logger, str], Any]) -> None:
        for (logger, attribute), value in values.items():
            vars(logger)[attribute] = value[:] if type(value) is list else value
        if values:
            _forget_levels()
