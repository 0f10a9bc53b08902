"""Twenty LeNets on Fashion-MNIST. After each round the worst copy the best, and try another rate.

The images are Zalando Research's, under the MIT licence: `apt install dataset-fashion-mnist`.
"""

import argparse
import gzip
import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import covey


def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    x, y = load(args.data, "train")
    training, held_out = (x[:55_000], y[:55_000]), (x[55_000:], y[55_000:])

    torch.manual_seed(0)
    random.seed(0)
    models = [lenet() for _ in range(args.models)]
    rates = torch.logspace(-2.5, -1.5, args.models).tolist()
    optimizers = [
        torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
        for model, lr in zip(models, rates, strict=True)
    ]
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())

    for number in range(1, args.rounds + 1):
        accuracy = fleet.fit(training, validation=held_out).validation["accuracy"][-1]
        print(f"round {number}: held-out best {accuracy.max():.1%}, median {accuracy.median():.1%}")
        ranking = accuracy.argsort(descending=True).tolist()
        if number == args.rounds:
            break
        # Between calls they are ordinary models and optimizers.
        for best, worst in zip(ranking[: args.models // 4], reversed(ranking), strict=False):
            models[worst].load_state_dict(models[best].state_dict())
            optimizers[worst].load_state_dict(optimizers[best].state_dict())
            optimizers[worst].param_groups[0]["lr"] *= random.choice([0.5, 0.8, 1.2])

    x_test, y_test = load(args.data, "t10k")
    accuracy = fleet.evaluate((x_test, y_test))["accuracy"]
    ensemble = (fleet.predict(x_test).softmax(-1).mean(0).argmax(-1) == y_test).float().mean()
    print(
        f"test accuracy: chosen member {accuracy[ranking[0]]:.1%}, median {accuracy.median():.1%}, "
        f"worst {accuracy.min():.1%}, ensemble {ensemble:.1%}"
    )
    print(fleet.explain())


if __name__ == "__main__":
    main()
