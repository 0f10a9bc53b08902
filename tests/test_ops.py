"""The parity rule for every op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from covey._aten import RULES
from covey._recorder import Recorder
from parity import Around, assert_parity, labelled, make_fleet
from workloads import fashion


def in_place(x):
    y = x * 2
    y += x.tanh()
    y.mul_(0.5).sub_(x, alpha=0.3).unsqueeze_(1).transpose_(2, 3)
    return y.masked_fill_(y > 1, 1).relu_()


def partly_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True)
    return x * scale + x.detach() ** 2 + x.data.tanh()


def filled(x):
    made = torch.zeros(6) + torch.ones(4, 1) + torch.full((6,), 0.5) + torch.empty(6).fill_(2)
    like = torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, -3) + x.clone().zero_()
    new = x.new_zeros(6) + x.new_ones(6) + x.new_full((6,), 0.1) + x.new_empty(6).zero_()
    return x * (made + like + new + torch.empty_like(x).zero_()) / 2


FUNCTIONS = {
    "relu": torch.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "prelu": lambda x, w: F.prelu(x, w[0, :4]),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": lambda x: F.silu(x),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: F.softplus(x, 2, 1.5),
    "logsigmoid": F.logsigmoid,
    "relu6": lambda x: F.relu6(8 * x) / 4,
    "softsign": lambda x: F.softsign(x),
    "clamp at its bound": lambda x: (x - x.detach() * (x < 0)).clamp(0, 0.7),
    "clamp_min at its bound": lambda x: (x - x.detach() * (x < 0)).clamp_min(0).clamp_max(0.5),
    "hardtanh at its bound": lambda x: F.hardtanh(x - x.detach() * (x < 0), 0, 1),
    "exp and log": lambda x: (x.exp() + 1).log() + x.abs().log1p(),
    "roots": lambda x: (x * x + 1).sqrt() + (x * x + 1).rsqrt() + (x * x + 1) ** 0.5,
    "powers": lambda x, w: (
        x**2 - x**3 / 4 + (x.abs() + 1) ** -1.5 + 2**x + x.sigmoid() ** w[0].exp() / 2
    ),
    "waves": lambda x: x.sin() * x.cos() + (3 * x).trunc() / 9,
    "broadcasting": lambda x, w: (x + w[0]) * w[:4, :1] - x[:, :1] / (2 + w[1].sigmoid()),
    "numbers": lambda x: (1 - x) * 0.5 + 2 / (3 + x * x) - torch.add(-x, x.tanh(), alpha=0.3),
    "maximum and minimum, tied": lambda x: (
        torch.maximum(x.relu(), x) + torch.minimum(x, -x.abs()) / 3
    ),
    "where": lambda x: torch.where((x > 0.2) & ~(x >= 1) | (x <= -1), x, 0.1) * (x != 0),
    "logic": lambda x: (
        x * torch.logical_or(x.eq(0), torch.logical_and(x < 1, (x < 0).logical_not()))
    ),
    "count": lambda x: x / (1.0 + (x > 0).sum(1, keepdim=True)),
    "in place": in_place,
    "no_grad and detach": partly_without_gradient,
    "factories": filled,
    "constants": lambda x: x * torch.tensor([1.0, 2, 3, 0, -1, 0.5]),
    "sum": lambda x: x.sum(1) / 2 + x.sum() / 99 + x.sum((0, 1)) / 30,
    "mean": lambda x: x.mean(-1, keepdim=True) * x - x.mean() + x.mean(0),
    "prod with zeros": lambda x: (x.relu() + x - x.detach()).prod(1),
    "amax, tied": lambda x: (x - x.detach() * (x < 0.5)).amax(1) + x.amin((1, 2))[:, None],
    "max, tied": lambda x: (
        (x - x.detach() * (x < 0.5)).max(2).values + x.min(2)[0] - x.max() + x.min()
    ),
    "var and std": lambda x: x.var(1) + x.std(1, unbiased=False) + x.std(),
    "norms": lambda x: x.relu().norm(dim=1) + x.norm(1, 1) / 4 + x.norm(torch.inf, 1),
    "normalize": lambda x: F.normalize(x, dim=2),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(0) + x.softmax(1) + x.softmax(-1),
    "log_softmax": lambda x: (x.log_softmax(1) + x.log_softmax(2)) / 4,
    "permute": lambda x: x.permute(2, 0, 1).contiguous().transpose(0, 1).flatten(1).t().T,
    "slices": lambda x: x[:, 1:, ::2] * x[:, -3:, 1::2] + x[:, 0, None, -1:].squeeze(1)[:, None],
    "split": lambda x: x.chunk(2, 2)[1] * x.split([1, 3, 2], 2)[1] + x.unbind(1)[2][:, None, :3],
    "unsafe_split": lambda x: x.unsafe_split(2, 1)[1][...],
    "cat": lambda x: torch.cat([torch.cat([x, x.tanh()], 1), torch.cat([x, x], -2)[..., :2]], 2),
    "stack": lambda x: torch.stack([x, x.flip(1, 2)], -1),
    "expand and repeat": lambda x: x[:, :1].expand(-1, 8, -1) * x.repeat(1, 2, 1),
    "pad": lambda x: F.pad(x, (1, -2, 0, 2), value=0.5),
    "linear": lambda x, w: F.linear(x, w, w[0]) + F.linear(x.transpose(0, 1), w).transpose(0, 1),
    "matmul": lambda x, w: (x @ w @ x.mT).tanh(),
    "vectors": lambda x, w: (
        x @ w[0] + w[1] @ w[2] + torch.addmv(x[:, 0, 0], x[:, 0], w[0])[:, None]
    ),
    "addmm": lambda x, w: torch.addmm(x[:, 1], x[:, 0], w, beta=0.5, alpha=2),
    "baddbmm": lambda x: torch.baddbmm(x[..., :4], x, x.mT, alpha=0.5),
    "einsum": lambda x, w: torch.einsum("bij,jk->bki", x, w),
}

LAYERS = {
    "conv": lambda: nn.Conv2d(4, 5, 3),
    "conv, wide": lambda: nn.Conv2d(4, 19, 3, padding=1, bias=False),
    "conv, stride": lambda: nn.Conv2d(4, 8, (3, 2), stride=(2, 3), padding=(1, 2)),
    "conv, dilation": lambda: nn.Conv2d(4, 9, 3, dilation=(2, 3), padding=2),
    "conv, groups": lambda: nn.Conv2d(4, 18, 3, groups=2, stride=2),
    "conv, depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4, padding=1),
    "conv, 1x1": lambda: nn.Conv2d(4, 16, 1, stride=2),
    "conv, same": lambda: nn.Conv2d(4, 3, 3, padding="same"),
    "conv, channels last": lambda: nn.Conv2d(4, 5, 3).to(memory_format=torch.channels_last),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 3, 2)),
    "max pool": lambda: nn.MaxPool2d(2),
    "max pool, overlapping": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "max pool, dilation": lambda: nn.MaxPool2d((2, 3), 1, dilation=2),
    "max pool 1d": lambda: nn.Sequential(nn.Flatten(2), nn.MaxPool1d(4)),
    "avg pool": lambda: nn.AvgPool2d(2),
    "avg pool, padded": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "avg pool, real pixels": lambda: nn.AvgPool2d(3, 2, 1, True, count_include_pad=False),
    "avg pool, divisor": lambda: nn.AvgPool2d((2, 3), divisor_override=4),
    "adaptive avg pool": lambda: nn.AdaptiveAvgPool2d((3, 5)),
    "adaptive avg pool, global": lambda: nn.AdaptiveAvgPool2d(1),
    "adaptive max pool": lambda: nn.AdaptiveMaxPool2d((4, 3)),
    "global pool, channels last": lambda: nn.Sequential(
        nn.Conv2d(4, 5, 3).to(memory_format=torch.channels_last), nn.AdaptiveAvgPool2d(1)
    ),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "batch norm, options": lambda: nn.BatchNorm2d(4, eps=0.01, momentum=0.3, affine=False),
    "batch norm, no statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "batch norm, frozen": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm 1d": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(224), nn.Tanh()),
    "batch norm, used twice": lambda: nn.Sequential(*[nn.BatchNorm2d(4), nn.Tanh()] * 2),
}


def gentle(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def around_layer(name):
    training = getattr(LAYERS[name](), "training", True)
    model = Around(LAYERS[name](), (4, 7, 8))
    model.function.train(training)
    return model


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    assert_parity(lambda: Around(FUNCTIONS[name]), labelled(160), optimizer=gentle)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    data = labelled(220)
    fleet = assert_parity(lambda: around_layer(name), data, optimizer=gentle, batch=11)
    outputs = fleet.predict(data[0][:32])
    for member, output in zip(fleet._members, outputs, strict=True):
        torch.testing.assert_close(output, member.model.eval()(data[0][:32]), rtol=1e-4, atol=1e-5)


def test_the_tables_above_reach_every_translation(monkeypatch):
    seen, record = set(), Recorder.record

    def noting(self, name, *rest):
        seen.add(name.removesuffix("_"))
        record(self, name, *rest)

    monkeypatch.setattr(Recorder, "record", noting)
    models = [Around(f) for f in FUNCTIONS.values()] + [around_layer(name) for name in LAYERS]
    make_fleet(models.pop, len(models))[0].step(*labelled(8))
    elsewhere = {name for name, rule in RULES.items() if "losses" in str(rule.translate.__module__)}
    assert set(RULES) - seen - elsewhere == {"bernoulli", "_to_copy"}  # in other files


@pytest.mark.parametrize("kernels", ["portable", "reference"])
def test_other_kernels(kernels, monkeypatch):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    layers = [LAYERS[name] for name in ("batch norm", "conv, wide", "max pool")]
    fleet = assert_parity(
        lambda: Around(nn.Sequential(*(make() for make in layers)), (4, 7, 8)),
        labelled(160),
        optimizer=gentle,
    )
    assert f"{kernels} kernels" in fleet.explain()


class Offset(nn.Module):
    """Each pixel has a parameter, at zero, so its gradient shows which pixel won."""

    def __init__(self, pool):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1, 28, 28))
        self.head = nn.Sequential(pool, nn.Flatten(), nn.Linear(pool(self.offset).numel(), 10))

    def forward(self, x):
        return self.head(x + self.offset)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AdaptiveMaxPool2d(5)])
def test_ties_in_real_images_go_to_the_first_pixel(pool):
    x, y = fashion("t10k")
    windows = F.unfold(x[:32], 2, stride=2)
    assert ((windows == windows.amax(1, keepdim=True)).sum(1) > 1).float().mean() > 0.3
    assert_parity(lambda: Offset(pool), (x, y), batch=32, rule=[(1, 1e-5, 1e-5)])


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int32, torch.int64, torch.float64, torch.bool]
)
def test_inputs_that_forward_converts(dtype):
    x, y = torch.randint(3, (160, 6)).to(dtype), torch.randint(3, (160,)).float()
    assert_parity(
        lambda: Around(torch.tanh),
        (x, y),
        forward=lambda model, batch: (model(batch[0].float() / 2), batch[1].long()),
    )
