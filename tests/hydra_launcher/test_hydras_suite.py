"""The tests that Hydra ships for every launcher."""

import subprocess
import sys

import pytest
from hydra.extra.pytest_plugin import hydra_restore_singletons, hydra_sweep_runner  # noqa: F401
from hydra.test_utils import launcher_common_tests as suites

from covey._jobs.process import server
from hydra_programs import run_here

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:hydra")]


@pytest.fixture(scope="module", autouse=True)
def _server_has_hydra():
    """Each test has a folder of its own, and so would start cold and warm a server for nothing."""
    imports = "import covey._hydra.task, hydra.core.plugins as p; p.Plugins.instance()"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "_BOOT", f"{imports}; {server._BOOT}")
        patch.setattr(server, "_current", None)
        yield


@pytest.mark.parametrize(("launcher_name", "overrides"), [("covey", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("covey", ["hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=covey"])]
)
class TestPrograms(suites.IntegrationTestSuite):
    @pytest.fixture(autouse=True)
    def _in_this_process(self, monkeypatch):
        def check_call(line, **_):
            assert (line[0], run_here(*line[1:])) == (sys.executable, 0)

        monkeypatch.setattr(subprocess, "check_call", check_call)
