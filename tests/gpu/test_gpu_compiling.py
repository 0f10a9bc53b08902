"""The kernels under NVIDIA's own compiler."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from covey._base.libcovey import lib
from marks import slow
from parity import labelled, make_fleet
from plans import plan_for, plan_of
from real_nvrtc import LIBRARY, ROOT, compile_for, version_of
from workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("nvrtc")


class Rest(nn.Module):
    """The kinds of kernel and the functions that no workload has."""

    def __init__(self, width):
        super().__init__()
        self.spread = nn.ConvTranspose2d(2, width, 2, 2, groups=2)

    def forward(self, x):
        x = nn.functional.dropout(nn.functional.avg_pool2d(self.spread(x), 3, 2, 1).flatten(1))
        x = torch.cat([x[:, ::2].erf().atan().expm1().abs(), x.sigmoid().log1p().round() ** x], 1)
        x = x.bfloat16().float()
        x = nn.functional.gelu(nn.functional.silu(x.sin()), approximate="tanh")
        values, places = x.topk(5)
        x = x.scatter(1, places, values.sort(0)[0]).scatter_reduce(1, places, values, "amax")
        return nn.functional.softplus(x) * x.prod(1, keepdim=True)


# Each kind of kernel for several architectures. bench/compiling.py takes any combination.
OFTEN = ["tiny:80", "mlp:80", "rest:80"]
SELDOM = [f"{name}:90" for name in (*WORKLOADS, "rest")]
SELDOM += ["tiny:75", "lenet:75", "transformer:75", "lstm:86", "lenet:86", "mlp:120", "lenet:120"]
SELDOM += ["lstm:80"]


@pytest.mark.parametrize("case", [*OFTEN, *slow(*SELDOM)])
def test_kernels_compile_without_spills(case):
    name, architecture = case.partition(":")[0], int(case.partition(":")[2])
    plan = (
        plan_of(Rest(64), labelled(8, (2, 5, 5)), architecture)
        if name == "rest"
        else plan_for(name, architecture)
    )
    source = lib.covey_plan_describe(plan.handle).source
    uses = compile_for(architecture, source)
    assert len(uses) == source.count(b"KERNEL(kernel_") > 0
    for kernel, (registers, spilled, stack, static_shared) in uses.items():
        # All shared memory is asked for at the launch, where the driver's double limits it.
        assert static_shared == 0, kernel
        # Older compilers spill up to three values of some convolutions.
        assert spilled <= (0 if version_of(LIBRARY) >= (13, 2) else 64), kernel
        blocks = int(re.search(rf"{kernel}, (\d)".encode(), source)[1])
        assert 0 < blocks * 256 * registers <= 2**16, kernel
        assert stack == 0 or spilled or name == "rest", kernel  # sin has a table for huge arguments


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "mlp"])
def test_older_compilers_finish(name, older_nvrtc):
    plan = plan_for(name, 90)
    source = lib.covey_plan_describe(plan.handle).source
    command = [sys.executable, ROOT / "tests/gpu/real_nvrtc.py", older_nvrtc]
    log = subprocess.run(command, input=source, stdout=subprocess.PIPE, check=True).stdout
    assert log.count(b"Compiling entry function") == source.count(b"KERNEL(kernel_") > 0


@pytest.mark.slow
def test_pytorchs_nvrtc_is_found_and_its_cubin_loads(double, monkeypatch):
    """The double checks a real cubin's architecture and names, and cannot run it."""
    monkeypatch.delenv("COVEY_NVRTC")
    monkeypatch.setenv("FAKE_SM", "80")
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with CUDA error 801"):
        make_fleet(devices="cuda:0")[0].step(*labelled(8))
