"""Population based training of an image classifier, as a fleet or as jobs.

It reads CIFAR-10 (Alex Krizhevsky, 2009), in its Python or binary version, from the folder that
--cifar names. Otherwise it reads Zalando Research's Fashion-MNIST, which is under the MIT licence:
`apt install dataset-fashion-mnist`.
"""

import argparse
import gzip
import pickle
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import covey

Data = tuple[Tensor, Tensor]

SPACE = {
    "lr": covey.loguniform(1e-3, 0.1),
    "weight_decay": covey.loguniform(1e-6, 1e-2),
    "model.drop.p": covey.uniform(0, 0.6),
}
BATCH = 64


def fashion_mnist(folder: Path, split: str) -> Data:
    def read(kind: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def cifar(folder: Path, pattern: str) -> Data:
    def read(path: Path) -> np.ndarray:
        """A row for each image: its label, and then its pixels."""
        if path.suffix == ".bin":
            return np.fromfile(path, np.uint8).reshape(-1, 3073)
        batch = pickle.loads(path.read_bytes(), encoding="latin1")
        return np.column_stack([np.uint8(batch["labels"]), batch["data"]])

    paths = sorted(folder.rglob(pattern)) or sorted(folder.rglob(f"{pattern}.bin"))
    if not paths:
        raise SystemExit(f"{folder} has no CIFAR-10: found no {pattern}; is it unpacked?")
    rows = torch.tensor(np.concatenate([read(path) for path in paths]))
    return (rows[:, 1:].reshape(-1, 3, 32, 32) / 255 - 0.473) / 0.252, rows[:, 0].long()


class LeNet(nn.Module):
    def __init__(self, channels: int, side: int, dropout: float) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(channels, 6, 5, padding=(32 - side) // 2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU()),
        )
        self.drop = nn.Dropout(dropout)
        self.classify = nn.Linear(120, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.drop(self.features(x)))


def build(config: dict, x: Tensor, device: torch.device) -> tuple[LeNet, torch.optim.SGD]:
    model = LeNet(x.shape[1], x.shape[2], config["model.drop.p"]).to(device)
    options = {name: config[name] for name in ("lr", "weight_decay")}
    return model, torch.optim.SGD(model.parameters(), momentum=0.9, **options)


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    device = next(model.parameters()).device
    guesses = torch.cat([model.eval()(x.to(device)).argmax(1).cpu() for x in data[0].split(1000)])
    model.train()
    return (guesses == data[1]).float().mean().item()


def as_a_fleet(configs, policy, training: Data, held_out: Data, epochs: int):
    device = covey.job().device
    models, optimizers = zip(*(build(c, training[0], device) for c in configs), strict=True)
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
    history = fleet.fit(
        training, epochs=epochs, batch_size=BATCH, validation=held_out, policy=policy
    )
    winner = int(history.validation["accuracy"][-1].argmax())
    return models[winner], history.lineage, history.schedule(winner)


def as_jobs(configs, policy, training: Data, held_out: Data, epochs: int, folder: Path | None):
    (x, y), held_out = covey.share((training, held_out))

    def train(config: dict) -> tuple[float, LeNet]:
        job = covey.job()
        model, optimizer = build(config, x, job.device)
        state = {"model": model, "optimizer": optimizer}
        for _ in range(job.resume(state), epochs):
            for rows in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(x[rows].to(job.device)), y[rows].to(job.device)).backward()
                optimizer.step()
            job.report({"accuracy": accuracy(model, held_out)}, state=state)
        return accuracy(model, held_out), model

    results = covey.map(train, configs, policy=policy, gpu_memory="2GB", seed=0, dir=folder)
    winner = max(range(len(results)), key=lambda index: results[index][0])
    return results[winner][1], results.lineage, results.schedule(winner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, metavar="FOLDER")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--members", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--rows", type=int, help="to use of each set, for a quick try")
    parser.add_argument("--jobs", action="store_true", help="a process for each member")
    parser.add_argument("--dir", type=Path, help="in which --jobs can resume")
    args = parser.parse_args()

    if args.cifar:
        sets = cifar(args.cifar, "data_batch_?"), cifar(args.cifar, "test_batch")
    else:
        sets = fashion_mnist(args.fashion, "train"), fashion_mnist(args.fashion, "t10k")
    (x, y), test = ([column[: args.rows] for column in data] for data in sets)
    cut = len(x) * 9 // 10
    data = (x[:cut], y[:cut]), (x[cut:], y[cut:])

    torch.manual_seed(0)
    configs = covey.sample(args.members, SPACE)
    policy = covey.PBT(SPACE, metric="accuracy", mode="max")
    if args.jobs:
        model, lineage, schedule = as_jobs(configs, policy, *data, args.epochs, args.dir)
    else:
        model, lineage, schedule = as_a_fleet(configs, policy, *data, args.epochs)

    print(f"{len(lineage)} copies were made. The winner's weights trained with:")
    for epoch, values in schedule:
        print(f"  from epoch {epoch}:", *(f"{key}={value:.2g}" for key, value in values.items()))
    print(f"test accuracy: {accuracy(model, test):.1%}")


if __name__ == "__main__":
    main()
