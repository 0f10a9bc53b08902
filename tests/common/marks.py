import pytest
import torch


def slow(*values):
    """Parameters of a test that `make test` leaves to `make test-all`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def skip_on_oldest_pytorch(is_affected):
    """For the steps that docs/install.md lists as falling back there."""
    if is_affected and torch.__version__.startswith("2.6."):
        pytest.skip("PyTorch 2.6 hides it from a trace")
