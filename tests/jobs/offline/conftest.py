import json
import os
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    if "COVEY_TEST_OFFLINE" not in os.environ:
        pytest.skip("`make test-offline` runs it, where there is no network")
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    assert [link["ifname"] for link in links if link] == ["lo"]
