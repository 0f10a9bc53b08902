"""The forms that the body of a training loop takes, each on the native engine and on vmap."""

import copy
import math
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import covey
from marks import skip_on_oldest_pytorch
from own_steps import gan, gan_data, gan_optimizers, gan_step, members_of, plain_step
from parity import labelled, perceptron, sgd
from simulated_card import SimulatedCard, deal
from step_parity import assert_step_parity, everything


def adam(model):
    return optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


STEPS = {}


def form(build=perceptron, optimize=adam):
    return lambda step: STEPS.setdefault(step.__name__, (step, build, optimize))[0]


def having(**attributes):
    def build():
        model = perceptron()
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor):
                model.register_buffer(name, value.clone())
            else:
                setattr(model, name, value)
        return model

    return build


def with_average():
    model = nn.ModuleDict({"net": perceptron(6, 3, nn.BatchNorm1d(10))})
    model["average"] = copy.deepcopy(model["net"]).requires_grad_(False).eval()
    return model


form()(plain_step)


@form()
def drops_gradients_last(model, optimizer, batch):
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    model.zero_grad()
    return loss.item()


@form(optimize=sgd)
def zeroes_in_place(model, optimizer, batch):
    optimizer.zero_grad(set_to_none=False)
    loss_of(model, batch).backward()
    optimizer.step()


@form(optimize=sgd)
def calls_autograd(model, optimizer, batch):
    optimizer.zero_grad()
    torch.autograd.backward(loss_of(model, batch))
    optimizer.step()


@form(optimize=sgd)
def never_drops_gradients(model, optimizer, batch):
    (loss_of(model, batch) / 10).backward()
    optimizer.step()


@form()
def accumulates(model, optimizer, batch):
    optimizer.zero_grad()
    for half in zip(*(column.chunk(2) for column in batch), strict=True):
        (loss := loss_of(model, half) / 2).backward()
    optimizer.step()
    return {"loss": loss, "twice": 2 * loss.item(), "constant": 3}


@form()
def two_passes_over_one_graph(model, optimizer, batch):
    optimizer.zero_grad()
    output = model(batch[0])
    F.cross_entropy(output, batch[1]).backward(retain_graph=True)
    output.backward(output.detach() / 10, inputs=list(model[2].parameters()))
    optimizer.step()


@form(optimize=sgd)
def clips(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.05)
    optimizer.step()
    return {"norm": norm}


@form()
def filters_gradients(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    for p in model.parameters():
        p.slow = torch.lerp(getattr(p, "slow", p.grad), p.grad, 0.05)
        p.grad += 2 * p.slow
    optimizer.step()


@form(optimize=sgd)
def sets_gradients(model, optimizer, batch):
    parameters = list(model.parameters())
    for p, g in zip(
        parameters, torch.autograd.grad(loss_of(model, batch), parameters), strict=True
    ):
        p.grad = g.tanh()
    optimizer.step()


@form(optimize=lambda _: ())
def updates_by_hand(model, _, batch):
    loss_of(model, batch).backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
            p.grad.zero_()


@form()
def constrains_weights(model, optimizer, batch):
    plain_step(model, optimizer, batch)
    model[0].weight.data.clamp_(-0.3, 0.3)
    model[2].weight.data = F.normalize(model[2].weight.data, dim=1)
    with torch.no_grad():
        model[0].bias[:2] = 0


@form(with_average)
def keeps_an_average(model, optimizer, batch):
    plain_step(model["net"], optimizer, batch)
    with torch.no_grad():
        for slow, p in zip(model["average"].parameters(), model["net"].parameters(), strict=True):
            slow.data.copy_(0.9 * slow.data + 0.1 * p.data)
        for slow, b in zip(model["average"].buffers(), model["net"].buffers(), strict=True):
            slow.copy_(b)
        return loss_of(model["average"], batch)


@form(optimize=sgd)
def sharpness_aware(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    moves = [p.grad * 0.5 for p in model.parameters()]
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), moves)
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    with torch.no_grad():
        torch._foreach_sub_(list(model.parameters()), moves)
    optimizer.step()


@form()
def two_updates(model, optimizer, batch):
    plain_step(model, optimizer, batch)
    return plain_step(model, optimizer, batch)


@form()
def with_a_closure(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        return loss

    return optimizer.step(closure)


@form()
def penalises_input_gradients(model, optimizer, batch):
    x = batch[0].requires_grad_()
    hidden = model[1](model[0](x))
    output = model[2](hidden)
    slopes = torch.autograd.grad(output.square().sum(), (x, hidden), create_graph=True)
    loss = F.cross_entropy(output, batch[1]) + sum(slope.square().mean() for slope in slopes)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@form(optimize=sgd)
def takes_third_derivatives(model, optimizer, batch):
    def slope(y, seed):
        return torch.autograd.grad(y, x, seed, create_graph=True)[0]

    x = batch[0].requires_grad_()
    u = model[2](model[0](x).tanh()).sin()
    ones = torch.ones_like(u)
    first, again, halved = slope(u, ones), slope(u, torch.ones_like(u)), slope(u, ones / 2)
    second = slope(first, torch.ones_like(first))
    loss = (again[:, 1] + u[:, 0] * halved[:, 0] - second[:, 0]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@form(optimize=sgd)
def tells_equal_values_apart(model, optimizer, batch):
    output = model(batch[0])
    one, other = output.clone(), output.view(8, 3)
    (slope,) = torch.autograd.grad((one.sin() * other.view(-1, 3)).sum(), one, create_graph=True)
    optimizer.zero_grad()
    slope.square().mean().backward()
    optimizer.step()


@form(optimize=sgd)
def freezes_a_part_for_a_while(model, optimizer, batch):
    optimizer.zero_grad()
    model[2].requires_grad_(False)
    first = loss_of(model, batch)
    for p in model[2].parameters():
        p.requires_grad = True
    (first + model(batch[0]).square().mean()).backward()
    optimizer.step()


@form(having(calls=torch.tensor(0)), sgd)
def updates_every_third_time(model, optimizer, batch):
    (loss := loss_of(model, batch)).backward()
    model.calls += 1
    if model.calls % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, "rare": loss * 2}
    return {"loss": loss}


@form(having(calls=0, total=0.0), sgd)
def counts_in_python(model, optimizer, batch):
    model.calls += 1
    loss = loss_of(model, batch) * min(1.0, model.calls / 5)
    loss.backward()
    model.total += loss.item()
    if model.calls % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
    return {"calls": model.calls}


@form(having(calls=0), sgd)
def sets_its_own_rate(model, optimizer, batch):
    model.calls += 1
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * 0.9**model.calls
    return plain_step(model, optimizer, batch)


@form(having(calls=0), sgd)
def uses_math(model, optimizer, batch):
    model.calls += 1
    optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * model.calls / 30))
    loss = plain_step(model, optimizer, batch)
    assert math.isfinite(loss.item())
    assert not math.isnan(loss.detach())
    return {"perplexity": math.exp(loss.item()), "root": sqrt(model.calls)}


@form(having(memory=None))
def carries_a_state(model, optimizer, batch):
    before = model.memory or (0, 0)
    output = model(batch[0]) + before[0] / 2 - before[1] / 4
    model.memory = output.detach(), output.detach().tanh()
    optimizer.zero_grad()
    F.cross_entropy(output, batch[1]).backward()
    optimizer.step()


@form(having(memory=None))
def detaches_its_state_first(model, optimizer, batch):
    before = (0, 0) if model.memory is None else (model.memory[0].detach(), model.memory[1].data)
    output = model(batch[0]) + before[0] / 2 - before[1] / 4
    model.memory = output, output.tanh()
    optimizer.zero_grad()
    F.cross_entropy(output, batch[1]).backward()
    optimizer.step()


@form(optimize=sgd)
def skips_a_bad_batch(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    if model[2].bias.grad[0] < 0.1:
        optimizer.step()


@form()
def reads_the_optimizers_state(model, optimizer, batch):
    plain_step(model, optimizer, batch)
    return {"moment": optimizer.state[model[0].bias]["exp_avg"].sum()}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x.round() * scale

    @staticmethod
    def backward(context, gradient):
        x, scale = context.saved_tensors
        return -gradient * scale * x.cos(), (gradient * x).sum(0)


@form(optimize=sgd)
def has_its_own_gradient(model, optimizer, batch):
    hidden = model[0](batch[0])
    twice = Reversed.apply(Reversed.apply(hidden * 3, model[0].bias), model[2].weight[0])
    optimizer.zero_grad()
    F.cross_entropy(model[2](twice + hidden), batch[1]).backward()
    optimizer.step()


@form(optimize=sgd)
def hooks_a_gradient(model, optimizer, batch):
    hidden = model[0](batch[0])
    early = hidden.square().mean()
    hidden.register_hook(lambda g: g.clamp(-0.01, 0.01))
    hidden.register_hook(lambda g: g * 3)
    optimizer.zero_grad()
    (F.cross_entropy(model[2](hidden.tanh()), batch[1]) + early).backward()
    optimizer.step()


def masked():
    model, mask = perceptron(), torch.rand(10, 6) < 0.5
    model[0].weight.register_hook(lambda g: g * mask)
    return model


def with_hook(model):
    optimizer = adam(model)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(0.99) is None or None)
    return optimizer


def with_module_hooks():
    model = perceptron()
    model[1].register_full_backward_hook(lambda _, given, taken: (2 * given[0] + taken[0] / 4,))
    model[2].register_full_backward_pre_hook(lambda _, taken: (taken[0].clamp(-0.05, 0.05),))
    return model


def clamping_each_gradient():
    model = perceptron()
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(-0.02, 0.02) is None or None)
    return model


STEPS["module_hooks"] = plain_step, with_module_hooks, sgd
STEPS["hooks_after_accumulating"] = accumulates, clamping_each_gradient, sgd
STEPS["parameter_hook"] = plain_step, masked, adam
STEPS["optimizer_hook"] = plain_step, perceptron, with_hook


@pytest.mark.parametrize("name", STEPS)
def test_a_form_of_step_meets_the_parity_rule(name):
    skip_on_oldest_pytorch(name == "calls_autograd")
    assert_step_parity(*STEPS[name])


BEYOND_VMAP = {
    "updates_every_third_time": "a branch on a tensor at",
    "counts_in_python": "`calls` at .* cannot be traced",
    "uses_math": "`calls` at .* cannot be traced",
    "skips_a_bad_batch": "a branch on a tensor at",
    "hooks_a_gradient": "Tensor.register_hook of a tensor that is no leaf",
}


@pytest.mark.parametrize("name", STEPS)
def test_vmap_captures_a_form_of_step_or_says_why_not(name, monkeypatch):
    skip_on_oldest_pytorch(name == "calls_autograd")
    deal(monkeypatch, SimulatedCard())
    options = {"engine": "vmap", "rule": [(7, 2e-3, 2e-3)]}
    if name in BEYOND_VMAP:
        with pytest.raises(ValueError, match=BEYOND_VMAP[name]):
            assert_step_parity(*STEPS[name], **options)
    else:
        explained = assert_step_parity(*STEPS[name], **options).explain()
        assert "in a stack of 2 on cpu:0, as a CUDA graph" in explained


def test_a_gan_meets_the_parity_rule():
    assert_step_parity(gan_step, gan, gan_optimizers, gan_data(160))


@pytest.mark.parametrize("step", [plain_step, two_updates, clips], ids=lambda step: step.__name__)
def test_a_scheduler_reaches_each_step(step):
    def cycle(optimizer):
        # A step that reaches its optimizer's groups is traced anew for each momentum.
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 21, cycle_momentum=step is not clips)

    assert_step_parity(step, perceptron, sgd, scheduler=cycle)


def test_what_the_user_holds_of_an_earlier_step_keeps_its_values():
    def step(model, optimizer, batch):
        carries_a_state(model, optimizer, batch)
        model[0].bias.data = model[0].bias.data / 2

    models, optimizers = members_of(having(memory=None), adam)
    fleet, batch = covey.Fleet(models, optimizers, step=step, engine="native"), labelled(8)
    for _ in range(4):
        fleet.step(*batch)
    first = models[0][0]
    held = [first.weight.grad, first.bias.grad[:3], first.bias.data, *models[0].memory]
    before = copy.deepcopy(held)
    fleet.step(*batch)
    torch.testing.assert_close(held, before, rtol=0, atol=0)
    assert not torch.equal(first.weight.grad, before[0])


def test_tracing_leaves_the_member_as_it_was():
    def step(model, optimizer, batch):
        counts_in_python(model, optimizer, batch)
        two_updates(model, optimizer, batch)
        raise KeyError("late")

    models, optimizers = members_of(having(calls=0, total=0.0), adam)
    plain_step(models[0], optimizers[0], labelled(8))
    before = everything(models[0], optimizers[0])
    with pytest.raises(ValueError, match="late"):
        covey.Fleet(models, optimizers, step=step, engine="native").step(*labelled(8))
    torch.testing.assert_close(everything(models[0], optimizers[0]), before, rtol=0, atol=0)


def writes_between_the_passes(model, optimizer, batch):
    loss = loss_of(model, batch)
    model[2].weight.data.mul_(1.001)
    loss.backward()


def keeps_a_list(model, optimizer, batch):
    model.losses.append(plain_step(model, optimizer, batch).item())


def catches_an_error_of_arithmetic(model, optimizer, batch):
    model.calls += 1
    try:
        scale = math.log(model.calls - 1)
    except ValueError:
        scale = 5.0
    return plain_step(model, optimizer, batch) * scale


def indexes_by_its_count(model, optimizer, batch):
    model.calls += 1
    return plain_step(model, optimizer, batch) * [1, 2, 3][model.calls % 3]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (writes_between_the_passes, "needs a tensor that was written since"),
        (keeps_a_list, "changes `losses`"),
        (indexes_by_its_count, "changes `calls`"),
        (catches_an_error_of_arithmetic, "changes `calls`"),
    ],
)
def test_what_no_trace_stands_for_is_refused(step, reason):
    models, optimizers = members_of(lambda: having(calls=0, losses=[])(), adam)
    with pytest.raises(ValueError, match=reason):
        covey.Fleet(models, optimizers, step=step, engine="native").step(*labelled(8))


@pytest.mark.filterwarnings("ignore:.*loop engine")
def test_a_loss_that_waits_for_the_next_step_keeps_its_graph():
    def step(model, optimizer, batch):
        if batch[2]:
            model.waiting = loss_of(model, batch)
        else:
            optimizer.zero_grad()
            (model.waiting + loss_of(model, batch)).backward()
            optimizer.step()

    batches = [(*labelled(8), number % 2 == 0) for number in range(8)]
    (models, optimizers), twins = (members_of(having(waiting=None), sgd, 1) for _ in range(2))
    covey.Fleet(models, optimizers, step=step).fit(batches)
    for batch in batches:
        step(twins[0][0], twins[1][0], batch)
    torch.testing.assert_close(models[0].state_dict(), twins[0][0].state_dict())


def test_members_that_share_a_closures_counter_take_turns():
    calls = 0

    def step(model, optimizer, batch):
        nonlocal calls
        calls += 1
        return {"calls": calls, "loss": plain_step(model, optimizer, batch)}

    fleet = covey.Fleet(*members_of(perceptron, adam), step=step)
    with pytest.warns(UserWarning, match="one member reaches an object that another changes"):
        assert fleet.step(*labelled(8))["calls"].tolist() == [1, 2]
    assert fleet.step(*labelled(8))["calls"].tolist() == [3, 4]


def test_members_that_share_a_counter_take_turns():
    shared = {"calls": 0}

    def step(model, optimizer, batch):
        shared["calls"] += 1
        return {"calls": shared["calls"], "loss": plain_step(model, optimizer, batch)}

    fleet = covey.Fleet(*members_of(perceptron, adam), step=step)
    with pytest.warns(UserWarning, match="one member reaches an object that another changes"):
        assert fleet.step(*labelled(8))["calls"].tolist() == [1, 2]
    assert fleet.step(*labelled(8))["calls"].tolist() == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["updates_every_third_time", "uses_math", "skips_a_bad_batch"])
def test_graphs_follow_a_form_of_step_that_branches(name, monkeypatch):
    deal(monkeypatch, SimulatedCard())
    assert_step_parity(*STEPS[name], engine="graphs", rule=[(7, 2e-3, 2e-3)])
