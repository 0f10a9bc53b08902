"""An Optuna study that asks for a batch of trials at a time, and trains each batch as a fleet."""

import argparse

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batches", type=int, default=4)
parser.add_argument("--trials", type=int, default=16, help="in each batch")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)


def build(trial):
    # Members of one shape share a plan, whatever their rates, so keep the shapes few.
    width = trial.suggest_categorical("width", [32, 64])
    dropout = nn.Dropout(trial.suggest_float("dropout", 0.01, 0.5))
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), dropout, nn.Linear(width, 10))
    rate = trial.suggest_float("lr", 1e-5, 0.1, log=True)
    return model, torch.optim.Adam(model.parameters(), lr=rate)


optuna.logging.set_verbosity(optuna.logging.WARNING)
# With constant_liar, the trials of one batch keep away from each other.
sampler = optuna.samplers.TPESampler(seed=0, constant_liar=True)
study = optuna.create_study(direction="maximize", sampler=sampler)
for batch in range(options.batches):
    trials = [study.ask() for _ in range(options.trials)]
    models, optimizers = zip(*map(build, trials), strict=True)
    devices = "cuda" if torch.cuda.is_available() else None
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss(), devices=devices)
    fleet.fit((x[:1400], y[:1400]), epochs=options.epochs, batch_size=64)
    scores = fleet.evaluate((x[1400:], y[1400:]))["accuracy"]
    for trial, score in zip(trials, scores.tolist(), strict=True):
        study.tell(trial, score)
    print(f"batch {batch}, on the {fleet.engines[0]} engine: {scores.median():.1%} in the median")
print(f"best of {len(study.trials)}: {study.best_value:.1%} with {study.best_params}")
