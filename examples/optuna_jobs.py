"""An Optuna study whose trials are jobs, and are pruned as they train."""

import argparse
import tempfile
from concurrent.futures import FIRST_COMPLETED, wait

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from sklearn.datasets import load_digits
from torch import nn

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=30)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--at-once", type=int, default=4)
options = parser.parse_args()

pixels, digits = load_digits(return_X_y=True)
data = covey.share((torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)))


def objective(trial):
    device = covey.job().device
    x, y = (part.to(device) for part in data)
    width = trial.params["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.params["lr"])
    for epoch in range(options.epochs):
        for rows in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        accuracy = (model(x[1400:]).argmax(1) == y[1400:]).float().mean().item()
        trial.report(accuracy, epoch)
        if trial.should_prune():
            return None
    return accuracy


def tell(study, trial, future):
    if error := future.exception():  # even a segfault ends as one failed trial
        print(f"trial {trial.number} failed: {error}")
        study.tell(trial, state=TrialState.FAIL)
    elif future.result() is None:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        study.tell(trial, future.result())


space = {
    "lr": optuna.distributions.FloatDistribution(1e-5, 0.1, log=True),
    "width": optuna.distributions.IntDistribution(16, 128),
}
optuna.logging.set_verbosity(optuna.logging.WARNING)
# Jobs are other processes, so the study must be in a file. Name your own to keep it.
with tempfile.TemporaryDirectory() as folder, covey.Executor(gpu_memory="1GB", seed=0) as executor:
    study = optuna.create_study(
        storage=JournalStorage(JournalFileBackend(f"{folder}/study.log")),
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    running = {}
    while running or len(study.trials) < options.trials:
        # Asked for only as a place frees, so that the sampler knows all that it can.
        while len(running) < options.at_once and len(study.trials) < options.trials:
            trial = study.ask(space)
            running[executor.submit(objective, trial)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            tell(study, running.pop(future), future)

    states = [trial.state for trial in study.trials]
    print(f"{states.count(TrialState.COMPLETE)} complete, {states.count(TrialState.PRUNED)} pruned")
    print(f"best: {study.best_value:.1%} with {study.best_params}")
