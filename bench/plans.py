"""What one step of each workload asks of a GPU, counted from its plan. It needs no GPU."""

import torch
from torch import nn

import covey
from covey._base.cuda_driver import Target
from covey._base.libcovey import lib
from covey._base.torch_cuda import tf32_switches
from covey._members.member import Purpose
from covey._routing.call_data import one_round
from covey._trace.graph_recorder import GraphRecorder
from covey._trace.plan import Plan
from covey._trace.tracer import Tracer
from larger import ON_GPUS
from tables import table
from workloads import WORKLOADS

COUNTED = WORKLOADS | ON_GPUS


def plan_of(model: nn.Module, batch: tuple, architecture: int = 90, rows: int = 0) -> Plan:
    fleet = covey.Fleet([model], [torch.optim.SGD(model.parameters())], nn.CrossEntropyLoss())
    ((_, block),) = one_round(fleet._members, batch, Purpose.TRAIN)
    trace = Tracer(fleet._members[0], Purpose.TRAIN, block, GraphRecorder, for_gpu=True).trace()
    target = Target(architecture, tf32_switches())
    return Plan(trace.graph, trace.loss, [trace.loss], target, padded_rows=rows or block.batch_size)


def plan_for(name: str, architecture: int = 90) -> Plan:
    workload = COUNTED[name]
    batch = tuple(column[: workload.batch] for column in workload.data())
    return plan_of(workload.build(), batch, architecture)


def main() -> None:
    table("Workload", "members", "launches", "MB moved", "MFLOP", "MB of working memory")
    for name, workload in COUNTED.items():
        plan = plan_for(name)
        info = lib.covey_plan_describe(plan.handle)
        launches = "one for many steps" if info.kernels.startswith(b"resident") else info.passes
        counts = (workload.models * n / 1e6 for n in (info.moved_bytes, info.flops, info.bytes))
        print(f"| {name} | {workload.models} | {launches} |", *(f"{n:,.1f} |" for n in counts))


if __name__ == "__main__":
    main()
