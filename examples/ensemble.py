"""A deep ensemble on scikit-learn's digits, with augmentation and a cosine schedule."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import TensorDataset

import covey


class Jittered(TensorDataset):
    """Read anew each epoch, once for all members."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = super().__getitem__(index)
        return image.roll(int(torch.randint(-1, 2, ())), -1) + 0.1 * torch.randn_like(image), label


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", type=int, default=10)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)

models = [network() for _ in range(args.models)]
optimizers = [torch.optim.AdamW(model.parameters(), lr=5e-3) for model in models]
fleet = covey.Fleet(
    models,
    optimizers,
    nn.CrossEntropyLoss(),
    schedulers=[CosineAnnealingLR(optimizer, args.epochs) for optimizer in optimizers],
    schedule="epoch",
    seed=covey.each(range(args.models)),  # each member has its own batch order
)
fleet.fit(Jittered(x[:1400], y[:1400]), epochs=args.epochs)

votes = fleet.predict(x[1400:]).softmax(-1)  # [members, rows, classes]
print(f"mean member: {(votes.argmax(-1) == y[1400:]).float().mean():.1%}")
print(f"ensemble: {(votes.mean(0).argmax(-1) == y[1400:]).float().mean():.1%}")
