"""The callbacks' packages are optional."""

import sys

import pytest

from helpers import output_of

USE = """
import sys, covey
names = ["lightning", "pytorch_lightning", "transformers"]
assert not sys.modules.keys() & names
sys.modules.update(dict.fromkeys(names))
for name in ("lightning", "transformers"):
    try:
        getattr(covey, name)
    except ModuleNotFoundError as error:
        print(error)
"""


@pytest.mark.slow
def test_covey_imports_neither_package_and_names_the_extra_that_is_missing():
    assert output_of([sys.executable, "-c", USE]).splitlines() == [
        f"covey.{name} needs {name}: install it, or covey's extra [{name}]"
        for name in ("lightning", "transformers")
    ]
