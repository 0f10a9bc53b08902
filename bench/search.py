"""What PBT and ASHA find on Fashion-MNIST, beside a random search from the same members."""

import argparse
import statistics

import torch
from torch import nn

import covey
from tables import table
from workloads import fashion

SPACE = {
    "lr": covey.loguniform(1e-4, 1),
    "weight_decay": covey.loguniform(1e-6, 1e-2),
    "model.3.p": covey.uniform(0, 0.6),
}
RANKING = {"metric": "accuracy", "mode": "max"}
POLICIES = {
    "random search": None,
    "PBT": covey.PBT(SPACE, **RANKING),
    **{f"ASHA, grace {grace}": covey.ASHA(**RANKING, grace=grace) for grace in (1, 2)},
}


def search(policy, seed: int, members: int, epochs: int, sets: list) -> tuple[float, float]:
    """The test accuracy of the member that ends best on held-out rows, and the share of compute."""
    torch.manual_seed(seed)
    models, optimizers = [], []
    for config in covey.sample(members, SPACE, seed=seed):
        drop = nn.Dropout(config.pop("model.3.p"))
        layers = nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), drop, nn.Linear(128, 10)
        models.append(nn.Sequential(*layers))
        optimizers.append(torch.optim.SGD(models[-1].parameters(), momentum=0.9, **config))
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), engine="native", seed=seed)
    training, held_out, test = sets
    history = fleet.fit(
        training, epochs=epochs, batch_size=64, validation=held_out, policy=policy, progress=False
    )
    winner = int(history.validation["accuracy"][-1].nan_to_num(-1).argmax())
    trained = sum(history.stopped.get(member, epochs) for member in range(members))
    return float(fleet[winner].evaluate(test)["accuracy"]) * 100, trained / (members * epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--members", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--rows", type=int, default=55_000, help="to train on")
    args = parser.parse_args()
    x, y = fashion()
    sets = [(x[: args.rows], y[: args.rows]), (x[55_000:], y[55_000:]), fashion("t10k")]
    seeds = range(args.seeds)
    table("Test accuracy, %", "compute", *(f"seed {s}" for s in seeds), "mean", "against random")
    baseline = None
    for name, policy in POLICIES.items():
        runs = [search(policy, seed, args.members, args.epochs, sets) for seed in seeds]
        scores, compute = zip(*runs, strict=True)
        mean = statistics.mean(scores)
        baseline = baseline or mean
        cells = " | ".join(f"{score:.2f}" for score in (*scores, mean))
        print(f"| {name} | {max(compute):.0%} | {cells} | {mean - baseline:+.2f} |", flush=True)


if __name__ == "__main__":
    main()
