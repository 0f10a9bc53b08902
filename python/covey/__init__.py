"""Train many PyTorch models at once."""

from covey._each import each
from covey._fleet import Fleet

__all__ = ["Fleet", "each"]
