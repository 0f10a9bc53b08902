"""The parity rule for every op."""

import functools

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


def changed_without_gradient(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(2)
    y.transpose(1, 2)[:, 0] += x[..., 1]
    return y + F.cosine_similarity(x, x.flip(1), 2)[..., None] + torch.zeros(6).requires_grad_()


def filled(x):
    made = torch.zeros(6) + torch.ones(4, 1) + torch.full((6,), 0.5) + torch.empty(6).fill_(2)
    like = torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, -3) + x.clone().zero_()
    new = x.new_zeros(6) + x.new_ones(6) + x.new_full((6,), 0.1) + x.new_empty(6).zero_()
    return x * (made + like + new + torch.empty_like(x).zero_()) / 2


def assigned(x):
    y = x.tanh() / 1.1
    y[:, 0] = 0
    y[:, 1:3, 2] += x[:, :2, 0]
    y[..., 1::2] = x[..., :3]
    y[y > 0.8] = -1
    made = x.new_empty(x.shape)
    for step in range(4):
        made[:, step] = y[:, 3 - step] + x[:, step]
    zeros = torch.zeros(len(x), 4, 6)
    zeros[:, :2].unsqueeze(0).view(-1, 2, 2, 3)[:, 0].add_(x[:, 0].view(-1, 2, 3))
    return y + made + zeros


def from_constants(x):
    waves = torch.zeros(4, 6)
    angles = torch.outer(torch.arange(4.0), torch.logspace(0, -2, 3))
    waves[:, 0::2], waves[:, 1::2] = angles.sin(), angles.cos()
    first = x * waves
    mask = torch.ones(4, 6).triu_(int(torch.tensor([2, 1]).sort().values[0]))
    return first + x * mask + torch.zeros_like(x).masked_fill_(x > 0, 2) * x


def with_integers(x):
    best, worst = x.argmax(2), x.argmin(2)
    places = ((2 * best - worst).abs() + torch.arange(4)).clamp(max=9) % 6
    places = torch.where(best > worst, places, (x > 0).cumsum(2).amax(2) // 2).int().long()
    return x.gather(2, places[..., None]) * F.one_hot(x.max(2).indices, 6) + x / (
        1 + best[..., None]
    )


def attended(x, **options):
    q, k, v = (x.roll(shift, 2).view(-1, 4, 2, 3).transpose(1, 2) for shift in range(3))
    return F.scaled_dot_product_attention(q, k, v, **options)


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
    "changed under no_grad": changed_without_gradient,
    "empty parts": lambda x: torch.cat([torch.tensor([]), x[..., :6].sin(), x[..., 6:] * 2], 2),
    "arcs": lambda x: (x.tanh() / 2).asin() + (x.sin() / 2).acos() + (x.cos() / 2).atanh(),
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
    "einsum": lambda x, w: (
        torch.einsum("bij,jk->bki", x, w) + torch.einsum("bij,bik,jk->bi", x, x, w)[:, None] / 9
    ),
    "elu": lambda x: F.elu(x, 0.7) + F.selu(x) + F.celu(x, 2) + F.elu(200 * x).tanh() / 99,
    "gates": lambda x: (
        F.mish(x) + F.hardswish(4 * x) / 4 + F.hardsigmoid(4 * x) + F.threshold(x, 0, 0)
    ),
    "glu": lambda x: F.glu(x, 1),
    "rounding": lambda x: x * ((x * 2).floor() - x.ceil() + x.round() + x.sign()) / 4 + x.frac(),
    "more exponentials": lambda x: x.expm1() - x.exp2() + (x * x + 1).log2() - (x * x + 1).log10(),
    "more waves": lambda x: x.tanh().tan() + x.atan() + x.erf() + (x.sinh() - x.cosh()) / 4,
    "of three": lambda x, w: x.addcmul(x, w[0], value=0.3).addcdiv(x, w[1].exp()).lerp(w[2], 0.3),
    "logarithms": lambda x, w: torch.logaddexp(x, w[0]) + torch.xlogy(x.sigmoid(), w[1].exp()),
    "kl_div": lambda x: F.kl_div(x.log_softmax(2), (x > 0) / 3, reduction="none"),
    "not finite": lambda x: (
        x.masked_fill(x > 1, torch.inf).masked_fill(x < -1, torch.nan).nan_to_num(0.5, 2)
        + (x.log().isnan() ^ (1 / x.relu()).isinf())
    ),
    "clamp by tensors": lambda x, w: (
        x.relu().clamp(w[0].relu() / 4, w[1].exp() + 1) + x.clamp_min(w[2])
    ),
    "any and all": lambda x: (
        x * torch.logical_xor((x > 1).any(1, True), (x > -1).all(2, True) + (x > 1))
    ),
    "moments": lambda x: sum(torch.var_mean(x, 1)) + sum(torch.std_mean(x, 1, correction=0)),
    "cumsum": lambda x: x.cumsum(2) / 3 + x.cumsum(1) / 2,
    "assignment": assigned,
    "what is made of constants": from_constants,
    "integers": with_integers,
    "gather": lambda x: x.gather(1, (x[:, :3, :5] > 0).long() * 3),
    "index_select": lambda x: x.index_select(2, torch.tensor([5, 0, 0, 2])),
    "indexing": lambda x: x[:, [0, -1, 0]] + x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None],
    "indexing apart": lambda x: x[torch.arange(len(x))[:, None], :, torch.tensor([[1, -2]])],
    "triangles": lambda x: x.tril(1) + x.triu() + x.clone().tril_(-1),
    "diagonal": lambda x: x.diagonal(1, 1, 2)[:, :3] * x.diagonal(-1, 1, 2) + x.diagonal(3, 2, 1),
    "roll": lambda x: x.roll((1, -2), (1, 2)) + x.roll(5),
    "unfold": lambda x: x.unfold(1, 2, 1) + x.unfold(2, 2, 2).sum(),
    "split with sizes": lambda x: x.unsafe_split_with_sizes([1, 3], 1)[1][...],
    "attention": attended,
    "attention, causal": lambda x: attended(x, is_causal=True, scale=0.9),
    "attention, masks": lambda x: attended(x, attn_mask=(x[:, None, :, :4] > 0.3)),
    "attention, learnt bias": lambda x, w: attended(x, attn_mask=w[:4, :4]),
    "attention, taken apart": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :4] > 0.3),
    "attention, shared keys": lambda x: F.scaled_dot_product_attention(
        x.view(-1, 4, 2, 3), *[x.view(-1, 2, 4, 3)] * 2, enable_gqa=True
    ),
    "embedding": lambda x, w: F.embedding(x.argmax(2), w, padding_idx=2) * x,
}


class Applied(nn.Module):
    def __init__(self, shape, function, options):
        super().__init__()
        self.shape, self.function, self.options = shape, function, options

    def forward(self, x):
        return self.function(x.view(len(x), *self.shape), *self.options)


def reshaped(axes, function, *options):
    return Applied({1: (4, 56), 2: (4, 7, 8), 3: (1, 4, 7, 8)}[axes], function, options)


class Recurrent(nn.Module):
    """Twice, so that the first run's last state starts the second."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        axis = int(self.layer.batch_first)
        first, state = self.layer(x[:, 0].movedim(1, axis))
        second, _ = self.layer(x[:, 1, :3].movedim(1, axis), state)
        return torch.cat([first, second], axis).movedim(axis, 1)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.rnn = nn.LSTMCell(8, 5), nn.GRUCell(5, 4), nn.RNNCell(4, 3)

    def forward(self, x):
        pair = middle = last = None
        for step in x[:, 0].unbind(1):
            pair = self.lstm(step, pair)
            middle = self.gru(pair[0], middle)
            last = self.rnn(middle, last)
        return last


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.MultiheadAttention(8, 2, batch_first=True)
        self.other = nn.MultiheadAttention(8, 4, add_bias_kv=True, kdim=3, vdim=3, batch_first=True)

    def forward(self, x):
        a, b = x[:, 0], x[:, 1, :5, :3]
        hidden = (a[..., 0] > 0.5) & (torch.arange(7) > 0)
        a, weights = self.own(a, a, a, key_padding_mask=hidden)
        return self.other(a + weights.sum(1)[..., None], b, b, need_weights=False)[0]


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
    "layer norm": lambda: nn.Sequential(nn.LayerNorm((7, 8)), nn.LayerNorm(8, 0.1, bias=False)),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.GroupNorm(1, 4, affine=False)),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "rms norm": lambda: nn.RMSNorm(8),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 2, 4, 2, 1),
    "transposed conv, options": lambda: nn.ConvTranspose2d(
        4, 2, (3, 2), (2, 1), (1, 0), (1, 0), 2, False, (1, 2)
    ),
    "transposed conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 2, 3, 2)),
    "pixel shuffle": lambda: nn.Sequential(
        nn.PixelShuffle(2), nn.ZeroPad2d(1), nn.PixelUnshuffle(2)
    ),
    **{
        f"{mode} padding, {axes}d": functools.partial(
            reshaped, axes, F.pad, (1, 2, 2, 0, 0, 1)[: 2 * axes], mode
        )
        for mode in ("reflect", "replicate", "circular")
        for axes in (1, 2, 3)
    },
    **{
        f"{mode} upsampling, {axes}d": functools.partial(
            reshaped, axes, F.interpolate, None, 1.4, mode, corners
        )
        for axes, linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear"))
        for mode, corners in (("nearest", None), ("nearest-exact", None), (linear, axes == 1))
    },
    "rnn": lambda: Recurrent(nn.RNN(8, 5, 2, bidirectional=True)),
    "rnn, relu": lambda: Recurrent(nn.RNN(8, 5, nonlinearity="relu", bias=False, batch_first=True)),
    "lstm": lambda: Recurrent(nn.LSTM(8, 5, batch_first=True)),
    "lstm, stacked": lambda: Recurrent(nn.LSTM(8, 5, 2, bias=False, bidirectional=True)),
    "gru": lambda: Recurrent(nn.GRU(8, 5, 2, batch_first=True, bidirectional=True)),
    "cells": Cells,
    "multihead attention": SelfAttention,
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


@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_on_vmap(name):
    def build():
        return Around(FUNCTIONS[name]) if name in FUNCTIONS else around_layer(name)

    options = {"optimizer": gentle, "engine": "vmap", "rule": [(3, 1e-3, 1e-3)]}
    if name.startswith("lstm"):
        with pytest.raises(ValueError, match="vmap has no rule for recurrent layers"):
            assert_parity(build, labelled(24), **options)
    else:
        assert_parity(build, labelled(24), **options)


def test_the_tables_above_reach_every_translation(monkeypatch):
    seen, record = set(), Recorder.record

    def noting(self, name, *rest):
        seen.add(name.removesuffix("_"))
        record(self, name, *rest)

    monkeypatch.setattr(Recorder, "record", noting)
    models = [Around(f) for f in FUNCTIONS.values()] + [around_layer(name) for name in LAYERS]
    make_fleet(models.pop, len(models))[0].step(*labelled(8))
    files = ("covey._aten.losses", "covey._aten.noise")  # which have tests of their own
    elsewhere = {name for name, rule in RULES.items() if rule.translate.__module__ in files}
    assert sorted(set(RULES) - seen - elsewhere) == []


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
