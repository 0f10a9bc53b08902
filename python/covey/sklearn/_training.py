"""Trains a member for each fold and configuration, in one fleet."""

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Subset, TensorDataset

from covey._base.each import each
from covey._fleet.fleet import Fleet
from covey._search.policies import EarlyStopping
from covey.sklearn._folds import Fold
from covey.sklearn._losses import Objective, loss_for, with_weights
from covey.sklearn._network import Network, Targets
from covey.sklearn._settings import Recipe, sizes_for

_BATCHES_IN_AN_EPOCH, _BATCH_SIZES = 8, (16, 256)  # by default
_PROBED_ROWS = 3


class Task(NamedTuple):
    """What all members of one fold learn."""

    fold: Fold
    scaling: Tensor
    objective: Objective
    seed: int


class Trained(NamedTuple):
    network: Network
    epochs: int
    engine: str


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The user's code draws from the global generators, so they are lent and then put back."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[]):
            _seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _module(recipe: Recipe, sizes: dict[str, int]) -> nn.Module:
    if isinstance(recipe.build, nn.Module):
        return copy.deepcopy(recipe.build).train()
    # A module may change a list that it is given, or hold an activation that has weights.
    module = recipe.build(**sizes, **copy.deepcopy(recipe.build_settings))
    if not isinstance(module, nn.Module):
        raise TypeError(f"build must return an nn.Module, not {type(module).__name__}")
    return module


def networks_for(
    recipe: Recipe,
    tasks: Sequence[Task],
    table: NDArray[Any],
    outputs: int,
    scales_targets: bool,
) -> list[Network]:
    """One configuration's, for each fold."""
    sizes, networks = sizes_for(recipe, table.shape[1], outputs), []
    kind, endings = tasks[0].objective.kind, None
    for task in tasks:
        _seed(task.seed)
        network = Network(_module(recipe, sizes), task.scaling, outputs)
        if (weight := next(network.parameters(), None)) is not None and not weight.is_cpu:
            network.to(weight.device)
        if endings is None or any(map(is_lazy, network.parameters())):
            rows = torch.from_numpy(table[task.fold.train[:_PROBED_ROWS]])
            endings = network.probe(rows.to(network.fill.device), kind)
        if endings[False] and scales_targets:
            raise ValueError(
                f"the module ends in {endings[False]}, so it cannot reach standardized targets; "
                "remove that, or pass standardize_y=False"
            )
        if kind is Targets.LABELS and "Softmax" in endings.values():
            raise ValueError("the module ends in Softmax, so it cannot give a row several labels")
        if kind is not Targets.NUMBERS:
            network.endings = dict(endings)
        networks.append(network)
    return networks


def _batch_size(recipe: Recipe, tasks: Sequence[Task]) -> int:
    """One for all folds, so that they share a plan."""
    rows = max(len(task.fold.train) for task in tasks)
    if recipe.batch_size is None:
        power = 1 << max(0, (rows // _BATCHES_IN_AN_EPOCH).bit_length() - 1)
        return min(max(power, _BATCH_SIZES[0]), _BATCH_SIZES[1])
    return rows if recipe.batch_size == -1 else recipe.batch_size


def train(
    recipes: Sequence[Recipe],
    networks: Sequence[Sequence[Network]],
    tasks: Sequence[Task],
    table: NDArray[Any],
    progress: bool,
    **options: Any,
) -> list[list[Trained]]:
    """`networks` and the result go by configuration, and then by fold."""
    sizes = [_batch_size(recipe, tasks) for recipe in recipes]
    # Neighbours that take the same batches are fed as one.
    order = sorted(range(len(recipes)), key=sizes.__getitem__)
    members = [(number, fold) for fold in range(len(tasks)) for number in order]
    models = [networks[number][fold] for number, fold in members]
    fleet = Fleet(
        models,
        [recipes[n].optimizer(networks[n][fold].parameters()) for n, fold in members],
        each(loss_for(recipes[number], tasks[fold].objective) for number, fold in members),
        forward=None if tasks[0].objective.row_weight is None else with_weights,
        seed=each(tasks[fold].seed for _, fold in members),
        **options,
    )
    sets = [TensorDataset(torch.from_numpy(table), *task.objective.columns()) for task in tasks]
    training = [Subset(own, task.fold.train) for own, task in zip(sets, tasks, strict=True)]  # type: ignore[arg-type]
    stopping = [Subset(own, task.fold.stop) for own, task in zip(sets, tasks, strict=True)]  # type: ignore[arg-type]
    lengths = [(recipes[number].max_epochs, recipes[number].patience) for number, _ in members]
    epochs: dict[tuple[int, int], int] = {}
    for most, patience in dict.fromkeys(lengths):
        positions = [position for position, own in enumerate(lengths) if own == (most, patience)]
        chosen = [members[position] for position in positions]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* diverged: |every member's")  # scoring names them
            history = fleet[positions].fit(
                each(training[fold] for _, fold in chosen),
                epochs=most,
                batch_size=each(sizes[number] for number, _ in chosen),
                drop_last=each(_leaves_one_row(len(training[f]), sizes[n]) for n, f in chosen),
                validation=each(stopping[fold] for _, fold in chosen) if patience else None,
                policy=EarlyStopping(patience=patience) if patience else None,
                progress=progress,
            )
        epochs |= {member: history.stopped.get(n, most) for n, member in enumerate(chosen)}
    engines = dict(zip(members, fleet.engines, strict=True))
    return [
        [Trained(own.eval(), epochs[n, fold], engines[n, fold]) for fold, own in enumerate(row)]
        for n, row in enumerate(networks)
    ]


def _leaves_one_row(rows: int, batch_size: int) -> bool:
    """Batch norm cannot train on a last batch of one row."""
    return rows > batch_size and rows % batch_size == 1
