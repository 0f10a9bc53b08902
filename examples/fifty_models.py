"""Trains 50 networks on scikit-learn's digits as jobs, on all the GPUs or cores that there are."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--dir", help="keeps the results; a run that was stopped goes on from there")
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
data = covey.share([torch.from_numpy(part) for part in parts])


def train(config: dict) -> Tensor:
    job = covey.job()
    x, x_test, y, y_test = (part.to(job.device) for part in data)
    width = config["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(job.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for epoch in range(config["epochs"]):
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = model(x_test).softmax(1)
        job.report({"accuracy": (guesses.argmax(1) == y_test).float().mean()}, step=epoch)
    return guesses


space = {"lr": covey.loguniform(1e-3, 3e-2), "width": covey.integer(16, 128), "epochs": args.epochs}
results = covey.map(train, covey.sample(50, space), gpu_memory="auto", seed=0, dir=args.dir)

accuracies = [reports[-1]["accuracy"] for reports in results.reports]
best = max(range(len(results)), key=accuracies.__getitem__)
print(f"best {accuracies[best]:.1%}, with {results.configs[best]}; worst {min(accuracies):.1%}")
together = torch.stack(results).mean(0).argmax(1) == data[3]
print(f"ensemble of all {len(results)}: {together.float().mean():.1%}")
