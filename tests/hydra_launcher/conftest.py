import pytest

from hydra_programs import run_here


@pytest.fixture
def multirun(capfd):
    """Runs train.py, and gives its output."""

    def call(*overrides, status=0):
        code = run_here("train.py", "-m", "hydra/launcher=covey", *overrides)
        said = "".join(capfd.readouterr())
        assert code == status, said
        return said

    return call
