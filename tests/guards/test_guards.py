"""What a trace would get silently wrong must run on another engine, and be right there."""

import copy
import itertools
import math
import queue
import random
import re
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import covey
from covey._base.libcovey import Function
from covey._engines import verify
from covey._members import optimizers
from covey._routing import choice, finder
from covey._trace import aten
from covey._trace.function_mode import FunctionWatcher
from parity import (
    Around,
    Untouched,
    assert_parity,
    flat,
    labelled,
    make_fleet,
    perceptron,
    same_bits,
    sgd,
    step_alone,
)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x


def written_through_a_view(x):
    x = x.clone()
    x.permute(0, 2, 1)[:, 0].mul_(2)
    return x


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 20)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level.lerp_(x.detach().mean(), 0.5)
        return x - self.level


class Clipping(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


def with_hook(register, hook):
    def build():
        model = Around(nn.Tanh())
        getattr(model.function, register)(hook)
        return model

    return build


def around(function):
    return lambda: Around(function() if isinstance(function, type) else function)


class Peeking(nn.BatchNorm1d):
    def forward(self, x):
        return x * self.running_var.clone()[:, None] * 0.1 + super().forward(x)


# The vmap engine replays PyTorch's own ops, so it can run these.
NATIVE_TRAPS = {
    "aten.sinc at .*test_guards.py:": around(lambda x: x.sinc()),
    "in torch.float64": around(lambda x: x.double().exp().lgamma().tanh().float()),
}

TRAPS = {
    "Tensor.item.* at .*test_guards.py:": around(lambda x: x * math.atan(x.abs().max().item())),
    "Tensor.tolist": around(lambda x: x * x[0, 0].tolist()[0]),
    "Tensor.numpy": around(lambda x: x * float(x.detach().numpy().std())),
    "Tensor.__float__": around(lambda x: x * float(x.detach().std())),
    "aten._unique2": around(lambda x: x * (x > 0).unique().sum()),
    "tensor_split": around(lambda x: x.tensor_split(x[0, 0].argmax()[None], 2)[1].sum(2)),
    "`choice`": with_hook(
        "register_full_backward_hook", lambda m, g, _: (g[0] * random.choice([2]),)
    ),
}

# Each does more than compute a loss from the weights.
EFFECTS = {
    "reads its running statistics": lambda: Around(Peeking(4)),
    "writes through a view": around(written_through_a_view),
    "writes to a buffer": around(Averaging),
    "hooks a gradient": around(hooked),
    "has an autograd.Function": around(Reverse.apply),
    "computes with a Python number": around(lambda x: x / (1 + x.abs().max().item())),
    "counts its calls": around(Counting),
    "replaces its weight's data": lambda: Around(Clipping(6, 6)),
    "averages over all batches": lambda: Around(nn.BatchNorm1d(4, momentum=None)),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_forward_pass_with_effects_is_right_natively(name):
    assert_parity(EFFECTS[name], labelled(160))


@pytest.mark.parametrize("name", list(EFFECTS)[:3])
def test_a_forward_pass_that_writes_is_right_on_vmap(name):
    assert_parity(EFFECTS[name], labelled(160), engine="vmap")


@pytest.mark.parametrize("reason", TRAPS)
def test_a_trap_falls_back_with_one_warning(reason):
    with pytest.warns(UserWarning, match=f"members 0-2: .*{reason}") as caught:
        assert_parity(TRAPS[reason], labelled(160), engine="auto", runs_on="loop")
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f'engine="vmap" cannot run members 0-2: .*{reason}'):
        make_fleet(TRAPS[reason], engine="vmap")[0].fit(labelled())


@pytest.mark.parametrize("reason", NATIVE_TRAPS)
def test_what_only_the_native_engine_would_get_wrong_is_right_on_vmap(reason):
    with pytest.raises(ValueError, match=f"members 0-2: .*{reason}"):
        make_fleet(NATIVE_TRAPS[reason])[0].fit(labelled())
    assert_parity(NATIVE_TRAPS[reason], labelled(160), engine="vmap")


def test_naming_the_native_engine_makes_it_an_error():
    fleet, *members = make_fleet(around(lambda x: x.sinc()))
    with (
        Untouched(*members),
        pytest.raises(ValueError, match=r"cannot run members 0-2: aten\.sinc"),
    ):
        fleet.fit(labelled())


CALLS = 0
LOG = []
QUEUE = queue.Queue()
TICKS = itertools.count()
NUMPY = np.random.default_rng(0)
SETTINGS = types.SimpleNamespace(scale=1.0)
SCALE = 1.0


def count_globally(x):
    global CALLS
    CALLS += 1
    return x


class CountingOnTheClass(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * random.random(), "`random` at .*test_guards.py:"),
        (lambda x: x * np.random.rand(), "`rand` at .*test_guards.py:"),
        (lambda x: x * NUMPY.random(), "`NUMPY` at .* whose state is hidden"),
        (lambda x: x * next(TICKS), "`TICKS` at .* whose state is hidden"),
        (lambda x: x * (time.time() > 0), "time.time, which is not known to be pure"),
        (lambda x: x + torch.poisson(x.abs()), "aten.poisson"),
        (lambda x: QUEUE.put(0) or x, r"an object \(Condition\)"),
        (lambda x: torch.manual_seed(0) and x, "test_guards.py:"),
        (count_globally, "changes `CALLS`"),
        (lambda x: LOG.append(0) or x, "changes `LOG` at .*test_guards.py:"),
        (CountingOnTheClass(), "changes `CountingOnTheClass.calls`"),
    ],
)
def test_hidden_state_falls_back(function, reason):
    fleet, _, _ = make_fleet(lambda: Around(function), engine="auto")
    with pytest.warns(UserWarning, match=reason):
        fleet.step(*labelled(8))
    assert fleet.engines == ["loop"] * 3
    assert re.search(reason, fleet.explain())


def test_rehearsal_leaves_no_mark():
    def counted(x):
        LOG.append(random.random())
        return count_globally(x)

    fleet, _, _ = make_fleet(lambda: Around(counted), members=1, engine="loop")
    calls, logged = CALLS, len(LOG)
    random.seed(5)
    data, before = labelled(64), torch.get_rng_state()
    fleet.fit(data)
    assert calls + 2 == CALLS
    assert LOG[logged] == random.Random(5).random()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model, _, hook: model[0].weight.register_hook(hook),
        lambda model, _, hook: model[0].weight.register_post_accumulate_grad_hook(hook),
    ],
)
def test_a_hook_added_between_steps_moves_only_its_member(add_hook):
    (fleet, models, optimizers), calls = make_fleet(engine="auto"), []
    fleet.step(*labelled(8))
    add_hook(models[1], optimizers[1], lambda *_: calls.append(0))
    with pytest.warns(UserWarning, match="member 1: "):
        fleet.step(*labelled(8))
    assert calls == [0]
    assert fleet.engines == ["native", "loop", "native"]


def test_an_optimizers_hook_with_effects_runs_in_each_step():
    (fleet, _, optimizers), calls = make_fleet(), []
    fleet.step(*labelled(8))
    with optimizers[1].register_step_post_hook(lambda *_: calls.append(0)):
        fleet.fit(labelled(24), batch_size=8)
    fleet.step(*labelled(8))
    assert calls == [0] * 3
    assert fleet.engines == ["native"] * 3


def test_autocast_to_float16_falls_back():
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="float16"):
        make_fleet()[0].step(*labelled(8))


def test_pure_hooks_are_traced():
    assert_parity(with_hook("register_forward_hook", lambda m, i, out: out * 2), labelled(160))
    assert_parity(with_hook("register_forward_pre_hook", lambda m, i: (i[0] / 2,)), labelled(160))
    with nn.modules.module.register_module_forward_hook(lambda m, i, out: out * 0.9):
        assert_parity(perceptron, labelled(160))


def scaled_by_global(x):
    return x * SCALE


def annealed_things():
    cell, table, tensor = 1.0, {"scale": [1.0]}, torch.ones(())
    array = np.ones(1)

    def set_cell(value):
        nonlocal cell
        cell = value

    return {
        "global": (lambda x: scaled_by_global(x), lambda v: globals().update(SCALE=v)),
        "closure": (lambda x: x * cell, set_cell),
        "namespace": (lambda x: x * SETTINGS.scale, lambda v: setattr(SETTINGS, "scale", v)),
        "container": (lambda x: x * table["scale"][0], lambda v: table["scale"].insert(0, v)),
        "tensor": (lambda x: x * tensor, tensor.fill_),
        "array": (lambda x: x * array[0], array.fill),
    }


@pytest.mark.parametrize("name", annealed_things())
@pytest.mark.parametrize("call", ["step", "fit"])
def test_an_annealed_value_is_followed_natively(name, call):
    function, anneal = annealed_things()[name]
    fleet, models, _ = make_fleet(lambda: Around(function), members=2)
    twin = copy.deepcopy(models[1])
    optimizer, data = sgd(twin), labelled(8)
    for value in (1.0, 3.0, -2.0):
        anneal(value)
        loss = fleet.step(*data) if call == "step" else fleet.fit(data).loss[0]
        torch.testing.assert_close(loss[1], step_alone(twin, optimizer, data))


def test_a_dataset_may_anneal_between_epochs():
    class Annealing(torch.utils.data.IterableDataset):
        def __iter__(self):
            SETTINGS.scale += 1
            return zip(*data, strict=True)

    data, SETTINGS.scale = labelled(8), 0.0
    fleet, models, _ = make_fleet(lambda: Around(lambda x: x * SETTINGS.scale))
    twin = copy.deepcopy(models[0])
    optimizer, losses = sgd(twin), fleet.fit(Annealing(), epochs=3).loss[:, 0]
    for SETTINGS.scale, loss in enumerate(losses, 1):
        torch.testing.assert_close(loss, step_alone(twin, optimizer, data))


def test_members_that_differ_in_an_attribute_keep_their_own():
    slopes = itertools.cycle([0.0, 0.5, 0.9])
    assert_parity(lambda: perceptron(6, 3, nn.LeakyReLU(next(slopes))), labelled(160))


def test_members_told_apart_by_identity_keep_their_own():
    scales = {}

    class Keyed(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scales[id(self)]

    fleet, models, _ = make_fleet(lambda: Keyed(6, 3))
    scales.update({id(model): 1.0 + index for index, model in enumerate(models)})
    x, _ = labelled(8)
    torch.testing.assert_close(fleet.predict(x), torch.stack([model(x) for model in models]))


def test_a_frozen_teacher_in_a_closure_stays_native():
    teacher = perceptron().requires_grad_(False)

    def forward(model, batch):
        return model(batch[0]), teacher(batch[0]).softmax(1)

    assert_parity(perceptron, labelled(160), forward=forward)


def test_members_that_read_each_other_take_their_steps_in_turn():
    def forward(model, batch):
        return model(batch[0]), models[0](batch[0]).detach() + 1

    fleet, models, _ = make_fleet(loss=F.mse_loss, forward=forward, engine="auto")
    with pytest.warns(UserWarning, match="members 0-2: one member reaches a tensor"):
        fleet.fit(labelled())


def test_a_shared_backbone_is_native_unless_its_statistics_move():
    backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).requires_grad_(False).eval()
    fleet, _, _ = make_fleet(lambda: nn.Sequential(backbone, nn.Linear(6, 3)), engine="auto")
    fleet.fit(labelled())
    assert fleet.engines == ["native"] * 3
    backbone.train()
    with pytest.warns(UserWarning, match="a tensor that another changes"):
        fleet.fit(labelled())
    assert backbone[1].num_batches_tracked == 3 * 2


def test_a_model_that_changes_its_input_changes_nobody_elses(engine):
    data = labelled(160)
    kept = data[0].clone()
    assert_parity(lambda: nn.Sequential(nn.LeakyReLU(0.5, True), perceptron()), data, engine=engine)
    assert torch.equal(data[0], kept)


@pytest.mark.parametrize(
    ("wrong", "symptom"),
    [
        (lambda call, x: x.map(Function.SIGMOID), "the (loss|gradients)"),
        (
            lambda call, x: x.map(Function.TANH) * 1.05 - x.map(Function.TANH).detach() * 0.05,
            "the gradients",
        ),
        (lambda call, x: x.map(Function.TANH).detach(), "the gradients"),
    ],
)
def test_the_self_check_catches_a_wrong_translation(wrong, symptom, monkeypatch):
    monkeypatch.setitem(aten.RULES, "tanh", aten.registry.Rule(wrong, aten.Kind.ARITHMETIC))
    with pytest.warns(
        UserWarning, match=f"self-check disagreed with PyTorch 4 times, on {symptom}"
    ):
        assert_parity(perceptron, labelled(160), members=1, engine="auto", runs_on="loop")


def test_the_self_check_catches_a_wrong_update(monkeypatch):
    settings_of = optimizers.settings_of

    def one_percent_off(optimizer):
        settings = settings_of(optimizer)
        settings[0].momentum *= 1.01
        return settings

    monkeypatch.setattr(optimizers, "settings_of", one_percent_off)
    with pytest.raises(ValueError, match="on the update"):
        make_fleet()[0].step(*labelled(8))


def test_one_disagreement_is_forgiven(monkeypatch):
    verdicts, mismatch = ["the gradients"], verify.Comparison.mismatch
    monkeypatch.setattr(
        verify.Comparison, "mismatch", lambda self: verdicts.pop() if verdicts else mismatch(self)
    )
    assert_parity(perceptron, labelled(160))
    assert not verdicts


def test_alike_members_share_one_trace_and_one_check(monkeypatch):
    calls = []
    for owner, name in ((finder.Tracer, "trace"), (choice, "self_check")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=real: calls.append(f.__name__) or f(*a))
    fleet, _, _ = make_fleet(members=20)
    for _ in range(3):
        fleet.step(*labelled(8))
    assert calls == ["trace", "self_check"]


@pytest.mark.slow
def test_mixed_architectures_and_engines_share_a_fleet():
    builds = [
        perceptron,
        around(torch.relu),
        around(lambda x: x.sinc()),
        lambda: nn.Linear(6, 3),
    ]
    models, data = [build() for build in builds], labelled(100)
    twins, starts = copy.deepcopy(models), [flat(m.parameters()) for m in models]
    fleet = covey.Fleet(models, map(sgd, models), nn.CrossEntropyLoss(), seed=3)
    with pytest.warns(UserWarning, match=r"for member 2: aten\.sinc"):
        fleet.fit(data, epochs=2, validation=data)
    assert fleet.engines == ["native", "native", "loop", "native"]
    covey.Fleet(twins, map(sgd, twins), nn.CrossEntropyLoss(), seed=3, engine="loop").fit(
        data, epochs=2
    )
    assert same_bits(models[2], twins[2])
    for model, twin, start in zip(models, twins, starts, strict=True):
        found, expected = flat(model.parameters()), flat(twin.parameters())
        assert (found - expected).norm() < 1e-4 * (expected - start).norm()


def test_a_tensor_made_from_tensors_is_not_frozen():
    def balanced(output, target):
        counts = torch.tensor([(target == c).sum() for c in range(3)])
        return F.cross_entropy(output, target, weight=1 / (1.0 + counts))

    with pytest.warns(UserWarning, match="tensor of a list of tensors at .*test_guards"):
        assert_parity(perceptron, labelled(160), loss=balanced, engine="auto", runs_on="loop")


def test_the_self_check_uses_another_batch_and_its_verdict_covers_the_last(monkeypatch):
    monkeypatch.setattr(FunctionWatcher, "_require_ops", lambda *_: None)
    data, build = labelled(70), around(lambda x: x * torch.tensor([x.detach()[0, 0, 0]]))
    fleet, models, _ = make_fleet(build, engine="auto")
    with pytest.warns(UserWarning, match="self-check disagreed"):
        fleet.fit(data)
    other, twins, _ = make_fleet(build, engine="loop")
    other.fit(data)
    assert all(map(same_bits, models, twins))


def test_a_forward_pass_that_takes_from_an_iterator_is_not_rehearsed():
    remaining = iter(range(2))
    fleet, _, _ = make_fleet(
        members=1, forward=lambda m, b: (m(b[0]) * next(remaining), b[1]), engine="loop"
    )
    fleet.fit(labelled(64))
    assert list(remaining) == []


class Hobbyist(nn.Module):
    """None of the awkward parts can run in a step."""

    def __init__(self):
        super().__init__()
        self.body = perceptron()
        self.optimizer, self.ticks = sgd(self), itertools.count()

    def helper(self, x):
        return self.body(x) * SETTINGS.scale

    def forward(self, x):
        return self.helper(x)

    def report(self):
        self.optimizer.step()
        return time.time(), next(self.ticks)


def test_only_code_that_forward_can_reach_is_guarded():
    fleet, models, _ = make_fleet(Hobbyist, optimizer=lambda model: model.optimizer)
    x, y = labelled(8)
    for SETTINGS.scale in (1.0, 3.0):
        expected = F.cross_entropy(models[2](x), y)
        torch.testing.assert_close(fleet.step(x, y)[2], expected)


@pytest.mark.slow
def test_a_step_scheduler_that_anneals_the_model():
    class Sharpening(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.layer.negative_slope = self.last_epoch / 10
            return self.base_lrs

    def optimizer(model):
        made = sgd(model)
        made.layer = model[2]
        return made

    options = {"optimizer": optimizer, "scheduler": Sharpening}
    assert_parity(lambda: perceptron(6, 3, nn.LeakyReLU()), labelled(160), **options)


def test_a_verdict_does_not_pass_to_a_member_with_other_constants():
    """At this scale PyTorch's backward pass does not match its forward pass."""
    scales = [2.2, 2.0]
    fleet, _, _ = make_fleet(lambda: Around(nn.Upsample(scale_factor=scales.pop()), (3, 4)), 2)
    with pytest.raises(ValueError, match="cannot run member 1: the self-check"):
        fleet.step(*labelled(8))


def test_a_model_that_needs_its_own_weights_passes_the_self_check():
    def build():
        model = nn.Linear(300, 1, bias=False)
        nn.init.constant_(model.weight, 1 / 300)
        return nn.Sequential(model, nn.Flatten(0))

    x = torch.eye(300)[:8] * 299.9
    fleet, _, _ = make_fleet(build, 1, lambda m: torch.optim.SGD(m.parameters(), 0), nn.BCELoss())
    assert fleet.step(x, torch.ones(8)).isfinite().all()


def test_labels_are_not_checked_through_a_cast_that_changes_them(engine):
    data = torch.randn(160, 6), torch.randint(9, (160,))
    assert_parity(
        perceptron, data, forward=lambda m, b: (m(b[0]), b[1].bool().long()), engine=engine
    )


def profiled(x):
    with torch.profiler.record_function("middle"):
        return x * 2


def on_a_chosen_backend(x):
    with sdpa_kernel([SDPBackend.MATH]):
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "function",
    [profiled, on_a_chosen_backend, lambda x: x * (2 - torch.distributed.is_available())],
)
def test_pytorchs_own_blocks_and_queries_are_traced(function):
    assert_parity(around(function), labelled(160))


def test_a_step_may_ask_nvml_for_gpus(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning does
    cuda = torch.cuda
    assert_parity(
        around(lambda x: x / (1 + cuda.is_available() + cuda.device_count())), labelled(160)
    )


def test_a_table_of_all_members_is_no_reason_to_fall_back():
    scales = {}
    fleet, models, _ = make_fleet(forward=lambda m, b: (m(b[0]) * scales[m], b[1]))
    scales.update({model: 1.0 + number for number, model in enumerate(models)})
    x, y = labelled(8)
    expected = torch.stack([F.cross_entropy(model(x) * scales[model], y) for model in models])
    torch.testing.assert_close(fleet.step(x, y), expected)


@pytest.mark.slow
def test_a_step_may_make_a_module_after_something_was_compiled():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert_parity(around(lambda x: nn.Tanh()(x)), labelled(160))
    # Since it cannot be told whose attributes this reads, those of all objects are followed.
    assert_parity(around(lambda x: nn.Tanh()(x) * len(vars(nn.Tanh()))), labelled(160))
