"""The launches and the traffic of a step on sm_90, and the profile of those launches."""

import re

import pytest

from covey._base.libcovey import lib
from covey._fleet import profile
from parity import flat, labelled, make_fleet, perceptron
from plans import COUNTED, plan_for

# The most launches, and the most MB that all members move.
LIMITS = {
    "tiny": (1, 0.6),
    "mlp": (5, 113),
    "lenet": (16, 110),
    "resnet": (55, 900),
    "transformer": (35, 350),
    "lstm": (14, 500),
    "gpt": (80, 14_000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITS)
def test_a_workload_stays_within_its_launches_and_traffic(name):
    plan = plan_for(name)
    info = lib.covey_plan_describe(plan.handle)
    assert 0 < info.passes <= LIMITS[name][0]
    assert round(COUNTED[name].models * info.moved_bytes / 1e6, 1) <= LIMITS[name][1]
    assert info.kernels.startswith(b"resident") or name != "tiny"


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 3000])
def test_a_profile_times_the_launches_of_all_members_and_changes_none(rows, gpu, monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0)
    fleet, models, _ = make_fleet(perceptron, 2, devices=gpu)
    before = flat(p for model in models for p in model.parameters())
    report = fleet.explain(profile=labelled(rows))
    assert "A step of members 0-1 together, on GPU 0:" in report
    assert ("on the chip" if rows == 8 else "matmul") in report
    assert float(re.search(r"([\d,.]+) +100.0% +[\d.]* +all", report)[1].replace(",", "")) > 0
    assert flat(p for model in models for p in model.parameters()).equal(before)
