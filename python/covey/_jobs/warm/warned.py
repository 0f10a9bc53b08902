"""The warnings of an import, which a job's own filters may show, hide or raise."""

import contextlib
import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any

from covey._jobs.warm.guards import Condition


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or bool(pattern == text if type(pattern) is str else pattern.match(text))


def _action(filters: Any, text: str, module: str, category: type) -> str:
    for action, texts, kind, modules, _ in filters:
        if _matches(texts, text) and issubclass(category, kind) and _matches(modules, module):
            return str(action) if action in ("ignore", "error") else "show"
    return "show"


def _action_now(text: str, module: str, category: type) -> str:
    return _action(warnings.filters, text, module, category)


@contextlib.contextmanager
def watching(conditions: list[Any]) -> Iterator[None]:
    """Puts a filter that only takes notes where a job's would be: behind the import's own."""
    texts: list[str] = []
    modules: list[str] = []
    categories: list[type] = []

    def noting(notes: list[Any]) -> Any:
        def note(*asked: Any) -> bool:
            notes.append(asked[-1])
            return True

        return note

    kind = type("Noting", (type,), {"__subclasscheck__": noting(categories)})("Any", (), {})
    text, module = (types.SimpleNamespace(match=noting(each)) for each in (texts, modules))
    filters, spy = vars(warnings)["filters"], ("ignore", text, kind, module, -1)  # no line is -1
    usual = filters[:]
    filters.insert(0, spy)
    vars(warnings)["_filters_mutated"]()
    yield
    filters[:] = (each for each in filters if each is not spy)
    for warning in set(zip(texts, modules, categories, strict=False)):
        read = functools.partial(_action_now, *warning)
        conditions.append(Condition("warnings.filters", read, _action(usual, *warning)))
