"""A thousand models: each job trains a fleet of them, on its own GPU and cores.

With --slurm or --ray, the jobs go over a cluster.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", type=int, default=1000)
parser.add_argument("--per-job", type=int, default=125)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--dir", help="keeps the run, to resume it or for `covey report`")
cluster = parser.add_mutually_exclusive_group()
cluster.add_argument("--slurm", type=int, metavar="ALLOCATIONS")
cluster.add_argument("--ray", metavar="ADDRESS")
options = parser.parse_args()
epochs = options.epochs

pixels, digits = load_digits(return_X_y=True)
x, y = covey.share((torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)))


def train(configs):
    job = covey.job()
    models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in configs]
    optimizers = [
        torch.optim.AdamW(model.to(job.device).parameters(), **config)
        for model, config in zip(models, configs, strict=True)
    ]
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
    for _ in range(epochs):
        fleet.fit((x[:1400], y[:1400]), batch_size=64)
        scores = fleet.evaluate((x[1400:], y[1400:]))["accuracy"]
        job.report({"best accuracy": scores.max()})
    return list(zip(scores.tolist(), configs, fleet.engines, strict=True))


backend = None
if options.slurm:
    backend = covey.Slurm(options.slurm, cpus_per_task=2, time="30")  # add gpus=1, partition=...
elif options.ray:
    backend = covey.Ray(options.ray)

space = {"lr": covey.loguniform(1e-4, 0.1), "weight_decay": covey.loguniform(1e-4, 1)}
configs = covey.sample(options.models, space)
shares = [configs[i : i + options.per_job] for i in range(0, len(configs), options.per_job)]
results = covey.map(train, shares, backend=backend, dir=options.dir, seed=0)
members = [member for result in results for member in result]
accuracy, config, engine = max(members, key=lambda member: member[0])
print(f"{len(members)} models in {len(results)} jobs, on the {engine} engine")
print(f"best: {accuracy:.1%} with {config}")
