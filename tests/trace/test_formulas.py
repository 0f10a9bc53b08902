"""Every optimizer trains natively: by its formula, by its own traced code, or by its own step."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import covey
from marks import skip_on_oldest_pytorch
from own_steps import members_of, plain_step
from parity import assert_parity, labelled, perceptron
from step_parity import assert_step_parity

DECAY = {"weight_decay": 0.1, "maximize": True}
STOCK = [
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, **DECAY}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1, **DECAY}),
    ("Adamax", {"betas": (0.0, 0.9), **DECAY}),
    ("ASGD", {"t0": 5, "lambd": 0.1, **DECAY}),
    ("NAdam", {"momentum_decay": 0.5, **DECAY}),
    ("NAdam", {"decoupled_weight_decay": True, **DECAY}),
    ("RAdam", {}),
    ("RAdam", {"betas": (0.5, 0.9), "decoupled_weight_decay": True, **DECAY}),
    ("Rprop", {"step_sizes": (1e-3, 0.02)}),
    ("Adafactor", {"d": 1.1, **DECAY}),
]
FUSED = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, **DECAY}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"amsgrad": True, **DECAY}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, **DECAY}),
]


def maker(name, options):
    if not hasattr(optim, name):
        pytest.skip(f"this PyTorch has no {name}")
    return lambda model: getattr(optim, name)(model.parameters(), **options)


def decaying(optimizer):
    return optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize(("name", "options"), STOCK)
def test_a_stock_optimizer_meets_the_parity_rule(name, options):
    clipping = {"clip_norm": 0.5} if options else {"scheduler": decaying}
    assert_parity(perceptron, labelled(160), optimizer=maker(name, options), members=2, **clipping)


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_state_that_starts_at_the_rate_gets_that_of_the_first_step(name):
    options = {"optimizer": maker(name, {}), "scheduler": decaying, "members": 1}
    assert_parity(perceptron, labelled(24), rule=[(3, 1e-3, 1e-3)], **options)


@pytest.mark.parametrize(("name", "options"), FUSED)
def test_an_update_that_the_step_reads_meets_the_parity_rule(name, options):
    def step(model, optimizer, batch):
        plain_step(model, optimizer, batch)
        return model(batch[0]).square().mean()

    assert_step_parity(step, perceptron, maker(name, options))


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch_as_closely_as_bfloat16_allows(options):
    def build():
        return nn.Sequential(nn.Linear(6, 10, False), nn.Tanh(), nn.Linear(10, 3, False))

    rule = ((1, 5e-2, 5e-2), (20, 5e-2, 5e-2))
    assert_parity(build, labelled(160), optimizer=maker("Muon", options), members=2, rule=rule)


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(p))
                state["step"] += 1
                first, second = group["betas"]
                update = (state["exp_avg"] * first + p.grad * (1 - first)).tanh()
                p.add_(update, alpha=-group["lr"] / self.correction(state["step"]))
                state["exp_avg"].mul_(second).add_(p.grad, alpha=1 - second)

    def correction(self, step):
        return 1 - 0.5**step


class Untraceable(Lion):
    def correction(self, step):
        return math.gamma(1 + 1 / step)


def countable(monkeypatch):
    """The parity rule takes tensors."""
    import parity

    flat = parity.flat
    monkeypatch.setattr(parity, "flat", lambda values: flat(map(torch.as_tensor, values)))


@pytest.mark.parametrize(("kind", "is_in_python"), [(Lion, False), (Untraceable, True)])
def test_any_other_optimizer_gets_native_gradients(kind, is_in_python, monkeypatch):
    countable(monkeypatch)
    fleet = assert_parity(
        perceptron,
        labelled(160),
        optimizer=lambda model: kind(model.parameters()),
        scheduler=decaying,
        clip_norm=0.5,
    )
    skip_on_oldest_pytorch(kind is Lion)
    assert ("takes its step in Python" in fleet.explain()) == is_in_python


@pytest.mark.parametrize("make", [optim.ASGD, optim.Rprop])
def test_a_step_size_starts_as_the_rate_of_the_first_step(make):
    def halving(optimizer):
        return optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def optimize(model):
        return make(model.parameters(), 0.01)

    assert_step_parity(plain_step, perceptron, optimize, scheduler=halving)


def drops_last(model, optimizer, batch):
    (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize("step", [plain_step, drops_last])
def test_a_step_of_the_users_own_leaves_its_update_to_python(step):
    fleet = assert_step_parity(
        step, perceptron, lambda model: Untraceable(model.parameters()), scheduler=decaying
    )
    assert "takes its step in Python" in fleet.explain()


@pytest.mark.parametrize(
    "afterwards",
    [
        lambda model, _: model[0].bias.sum(),
        lambda model, _: model[0].bias.grad.sum(),
        lambda _, optimizer: optimizer.param_groups[0]["lr"],
        lambda _, optimizer: optimizer.step(),
    ],
    ids=["weight", "gradient", "option", "update"],
)
def test_an_update_stays_in_its_place_if_the_step_could_tell(afterwards):
    def step(model, optimizer, batch):
        plain_step(model, optimizer, batch)
        return afterwards(model, optimizer)

    models, optimizers = members_of(perceptron, lambda model: Untraceable(model.parameters()))
    fleet = covey.Fleet(models, optimizers, step=step, engine="native")
    with pytest.raises(ValueError, match="cannot run members 0-1"):
        fleet.fit(labelled(32), batch_size=8)
