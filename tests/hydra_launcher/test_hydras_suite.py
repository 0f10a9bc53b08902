"""The tests that Hydra ships for every launcher."""

import os

import pytest
from hydra.extra.pytest_plugin import hydra_restore_singletons, hydra_sweep_runner  # noqa: F401
from hydra.test_utils import launcher_common_tests as suites

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:hydra")]


@pytest.mark.parametrize(("launcher_name", "overrides"), [("covey", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("covey", ["hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.skipif(
    "COVEY_TEST_HYDRA_PROGRAMS" not in os.environ,
    reason="COVEY_TEST_HYDRA_PROGRAMS=1 runs these, which import PyTorch twice each",
)
@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=covey"])]
)
class TestPrograms(suites.IntegrationTestSuite):
    pass
