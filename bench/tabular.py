"""A grid search on a table: `FleetClassifier` beside skorch under `GridSearchCV` on all cores.

Both train the same modules on the same folds, with the same scaling, optimizer, batch size and
early stopping. The time runs from the call of `fit` to the end of a prediction on the test rows.
"""

import argparse
import importlib
import sys
import time

import joblib
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from covey.sklearn import FleetClassifier
from tables import table
from workloads import fashion

RATES = [0.001, 0.002, 0.004, 0.008, 0.016]
DROPOUTS = [0.0, 0.05, 0.1, 0.2, 0.3]
PATIENCE, VALIDATION_FRACTION = 5, 0.1


def perceptron(n_inputs: int, n_outputs: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(n_inputs, width), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(width, n_outputs),
    )


def columns(split: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """49 numeric columns: Fashion-MNIST pooled to 7x7."""
    x, y = fashion(split)
    return F.avg_pool2d(x[:rows], 4).flatten(1).numpy(), y[:rows].numpy()


class Slices:
    """Takes each batch in one indexing. skorch's default, a DataLoader, goes row by row."""

    def __init__(self, dataset, batch_size: int, shuffle: bool = False) -> None:
        whole, rows = getattr(dataset, "dataset", dataset), getattr(dataset, "indices", slice(None))
        self.x = torch.as_tensor(whole.X[rows])
        self.y = torch.zeros(len(self.x)) if whole.y is None else torch.as_tensor(whole.y[rows])
        self.batch_size, self.shuffle = batch_size, shuffle

    def __iter__(self):
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.x))
        x, y = (own[order].split(self.batch_size) for own in (self.x, self.y))
        return zip(x, y, strict=True)


def import_skorch() -> None:
    """Without torch_geometric, which takes seconds to import, and fails on the newest PyTorch."""
    is_hidden = sys.modules.setdefault("torch_geometric", None) is None
    importlib.import_module("skorch")
    if is_hidden:
        del sys.modules["torch_geometric"]


def with_skorch(grid: dict, args: argparse.Namespace, inputs: int, tuned: bool) -> GridSearchCV:
    import_skorch()
    import skorch

    fastest = {
        "iterator_train": Slices,
        "iterator_valid": Slices,
        "iterator_valid__batch_size": -1,
        "optimizer__fused": True,
        "callbacks__valid_acc": None,
        "callbacks__print_log": None,
    }
    net = skorch.NeuralNetClassifier(
        perceptron,
        module__n_inputs=inputs,
        module__n_outputs=10,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.AdamW,
        batch_size=args.batch_size,
        max_epochs=args.epochs,
        iterator_train__shuffle=True,
        train_split=skorch.dataset.ValidSplit(VALIDATION_FRACTION, stratified=True),
        callbacks=[skorch.callbacks.EarlyStopping(patience=PATIENCE, threshold=0, load_best=True)],
        verbose=0,
        **(fastest if tuned else {}),
    )
    return GridSearchCV(
        Pipeline([("scale", StandardScaler()), ("net", net)]),
        {f"net__{name}": values for name, values in grid.items()},
        cv=StratifiedKFold(args.folds),
        n_jobs=-1,
        error_score="raise",
    )


def with_covey(grid: dict, args: argparse.Namespace) -> FleetClassifier:
    return FleetClassifier(
        perceptron,
        grid,
        cv=StratifiedKFold(args.folds),
        batch_size=args.batch_size,
        max_epochs=args.epochs,
        patience=PATIENCE,
        validation_fraction=VALIDATION_FRACTION,
        random_state=0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--folds", type=int, default=8)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=100, help="the most that a model trains for")
    parser.add_argument("--values", type=int, default=5, help="how many rates, and dropouts")
    parser.add_argument("--untuned", action="store_true", help="leaves skorch's defaults on")
    parser.add_argument("--rehearse", action="store_true", help="2 folds by 2 configurations")
    if parser.parse_args().rehearse:
        parser.set_defaults(folds=2, values=1, rows=500)
    args = parser.parse_args()
    grid = {
        "lr": RATES[-args.values :],
        "module__dropout": DROPOUTS[: args.values],
        "module__width": args.widths,
    }
    (x, y), (x_test, y_test) = columns("train", args.rows), columns("t10k", 10_000)
    count = args.values**2 * len(args.widths)
    print(f"{args.folds} folds by {count} configurations, on {joblib.cpu_count()} cores.")
    searches = {
        "covey": with_covey(grid, args),
        "skorch": with_skorch(grid, args, x.shape[1], not args.untuned),
    }
    table("Accuracy, %", "mean of the grid", "best in the folds", "test rows", "seconds")
    seconds = {}
    for name, search in searches.items():
        with joblib.parallel_config("loky", inner_max_num_threads=1, initializer=import_skorch):
            start = time.perf_counter()
            accuracy = np.mean(search.fit(x, y).predict(x_test) == y_test)
            seconds[name] = time.perf_counter() - start
        scores = search.cv_results_["mean_test_score"].mean(), search.best_score_, accuracy
        cells = " | ".join(f"{100 * score:.2f}" for score in scores)
        print(f"| {name} | {cells} | {seconds[name]:.1f} |", flush=True)
    engines = " and ".join(np.unique(searches["covey"].engines_))
    print(f"\ncovey ({engines}) is {seconds['skorch'] / seconds['covey']:.1f} times as fast.")


if __name__ == "__main__":
    main()
