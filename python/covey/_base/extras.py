"""The error for an optional package that is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def importing(package: str, feature: str, extra: str) -> Iterator[None]:
    """Within it, a failure to find `package` names the extra that `covey.{feature}` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"covey.{feature} needs {package}: install it, or covey's extra [{extra}]"
        raise ModuleNotFoundError(message, name=package) from None
