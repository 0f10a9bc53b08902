"""Trains 32 small networks on scikit-learn's digits, first in a plain loop and then as a fleet."""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import covey

BATCH = 32


def make_members(count: int) -> tuple[list[nn.Module], list[torch.optim.Optimizer]]:
    torch.manual_seed(0)
    models: list[nn.Module] = [
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
        for _ in range(count)
    ]
    rates = torch.logspace(-3.5, -1.5, count).tolist()
    return models, [
        torch.optim.Adam(model.parameters(), lr=lr, fused=True)
        for model, lr in zip(models, rates, strict=True)
    ]


def train_alone(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor, epochs: int
) -> None:
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    x, x_test, y, y_test = map(torch.from_numpy, parts)

    print(f"Training {args.models} models for {args.epochs} epochs in a plain loop...")
    # The loop's best: at this size, PyTorch's threads only wait for each other.
    torch.set_num_threads(1)
    alone, optimizers = make_members(args.models)
    start = time.perf_counter()
    for model, optimizer in zip(alone, optimizers, strict=True):
        train_alone(model, optimizer, x, y, args.epochs)
    loop_seconds = time.perf_counter() - start

    print("...and as a fleet.")
    models, optimizers = make_members(args.models)
    start = time.perf_counter()
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), seed=0)
    fleet.fit((x, y), epochs=args.epochs, batch_size=BATCH)
    fleet_seconds = time.perf_counter() - start

    print(f"\n{fleet.explain()}\n\nTest accuracy\nmember       lr    loop   fleet")
    for index, accuracy in enumerate(fleet.evaluate((x_test, y_test))["accuracy"]):
        own = (alone[index].eval()(x_test).argmax(1) == y_test).float().mean()
        lr = optimizers[index].param_groups[0]["lr"]
        print(f"{index:6} {lr:8.5f} {own:7.1%} {accuracy:7.1%}")
    print(
        f"\nloop {loop_seconds:.2f} s, fleet {fleet_seconds:.2f} s with its start-up: "
        f"{loop_seconds / fleet_seconds:.1f} times as fast"
    )


if __name__ == "__main__":
    main()
