"""Five folds by eight learning rates: forty models, and one copy of the data."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold
from torch import nn
from torch.utils.data import Subset, TensorDataset

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
splits = KFold(5, shuffle=True, random_state=0).split(digits.data)
folds = [(Subset(data, kept), Subset(data, held_out)) for kept, held_out in splits]
rates = torch.logspace(-4, -0.5, 8).tolist()

cases = [(lr, *fold) for lr in rates for fold in folds]
models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in cases]
optimizers = [torch.optim.Adam(m.parameters(), c[0]) for m, c in zip(models, cases, strict=True)]

fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
fleet.fit(covey.each(kept for _, kept, _ in cases), epochs=args.epochs)
scores = fleet.evaluate(covey.each(held_out for _, _, held_out in cases))["accuracy"].view(8, 5)

for lr, own in zip(rates, scores, strict=True):
    print(f"lr {lr:.1e}: {own.mean():.1%} ± {own.std():.1%}")
print(f"best: {scores.mean(1).max():.1%}, at lr {rates[scores.mean(1).argmax()]:.1e}")
