"""The toy problem of Jaderberg et al. 2017, "Population Based Training of Neural Networks", fig. 2.

Two members maximise Q = 1.2 - (a² + b²), but can climb only 1.2 - (h0 a² + h1 b²). One has
h = (1, 0) and the other (0, 1), so alone each leaves a coordinate at 0.9, and stalls at Q = 0.39.
"""

import argparse

import torch
from torch import Tensor, nn

import covey

SPACE = {"model.h0": covey.uniform(0, 1), "model.h1": covey.uniform(0, 1)}
STEPS, EVERY = 100, 4


class Point(nn.Module):
    def __init__(self, h0: float, h1: float) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.tensor([0.9, 0.9]))
        self.h0, self.h1 = h0, h1

    def forward(self, ones: Tensor) -> Tensor:
        """[rows, 2]: what it climbs, and Q."""
        a, b = (ones * self.theta**2).unbind(1)
        return 1.2 - torch.stack([self.h0 * a + self.h1 * b, a + b], 1)


def climb(policy: covey.PBT | None, seed: int) -> list[float]:
    points = [Point(1.0, 0.0), Point(0.0, 1.0)]
    optimizers = [torch.optim.SGD(point.parameters(), lr=0.05) for point in points]
    fleet = covey.Fleet(points, optimizers, lambda output, _: -output[:, 0].mean(), seed=seed)
    one_step = torch.ones(1, 2), torch.zeros(1)
    metrics = {"Q": lambda output, _: output[0, 1]}
    history = fleet.fit(
        one_step, epochs=STEPS, validation=one_step, metrics=metrics, policy=policy, progress=False
    )
    return history.validation["Q"][-1].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    print("without PBT: Q = {:.3f} and {:.3f}".format(*climb(None, 0)))
    policy = covey.PBT(SPACE, metric="Q", mode="max", every=EVERY, fraction=0.5)
    best = torch.tensor([max(climb(policy, seed)) for seed in seeds])
    print(
        f"with PBT: the best Q is {best.median():.3f} in the median, and at least {best.min():.3f}"
    )


if __name__ == "__main__":
    main()
