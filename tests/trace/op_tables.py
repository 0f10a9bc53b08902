"""Functions and layers that between them reach every rule."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from parity import Around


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


def masked(x):
    y, places = x / 2, x.argmax(2)
    y[x[..., 0] > 0.5] = 0.3
    y[:, x[0] < -0.5] = -0.2
    places[places == 2] = 5
    return y + places[..., None] / 9


def kept_top(x):
    values, places = x.relu().topk(2)
    low = x.topk(3, 1, largest=False)
    return torch.zeros_like(x).scatter_(2, places, values) + (low[0] * low[1]).sum(1, True) / 9


def sorted_with_ties(x):
    tied = (x - x.detach() * (x < 0.3)).masked_fill(x < -1, torch.nan)
    up, down = tied.sort(stable=True), tied.sort(dim=1, descending=True, stable=True)
    places = up.indices + down.indices + (x > 0).cumsum(2).argsort(dim=1, stable=True)
    return up.values.nan_to_num(1) + down.values.nan_to_num(1) / 2 + places / 9 + x.sort(0)[0]


def scattered(x):
    places = (x[:, :3, :5] > 0).cumsum(2) % 4
    return (
        x.scatter(1, places, x[:, 1:, 1:])
        + x.scatter(2, places, 0.3)
        - x.scatter_add(1, places[..., :1].expand(-1, -1, 6), x[:, 1:].sin())
        + torch.zeros_like(x, dtype=torch.bool).scatter_(2, places, True)
        + torch.zeros_like(places).scatter_add_(1, places % 3, places).sum((1, 2), True) / 30
    ) / 2


def reduced_by_scatter(x):
    places, tied = (x.roll(1, 1) > 0).cumsum(2) % 4, x - x.detach() * (x < 0)
    results = [
        tied.flip(1).scatter_reduce(2, places, tied, how, include_self=own)
        for how in ("sum", "mean", "amax", "amin")
        for own in (True, False)
    ]
    return torch.stack(results, 1) / 3


def written_by_index(x):
    places, order = x[0].argmax(1), x[1, 0].argsort()[:4]
    return (
        x.index_add(2, places, x[..., :4].sin(), alpha=0.5)
        + x.index_copy(2, order, x[..., 2:])
        + x.index_reduce(2, places, x[..., 1:5].cos(), "mean")
        - x.index_fill(2, places - 3, 0.2)
        - x.index_fill(1, places % 4, x.mean())
    ) / 2


def assigned_by_index(x):
    y, rows, places = x.tanh() * 1, torch.arange(len(x)), x[..., 0].argmax(1)
    y[rows, places] = x[:, 0].sin()
    y[rows[:, None], :, torch.tensor([[1, -2]])] += x[:, :2, :4]
    y[:, [3, 0]] = 0.1
    y[x[..., 1] > 0.4] = x[0, 0]
    return y.index_put((places, places - 2), x[:, 1], accumulate=True) / 2


def under_masks(x):
    """Their counts are the same in every step."""
    y, top = x.tanh() * 1, torch.zeros_like(x, dtype=torch.bool).scatter_(2, x.topk(2)[1], True)
    y[top] = x[top.flip(2)].sin()
    y[:, top[0, 0, :].roll(1)[:4] | True, top[0, 0].nonzero()[0]] *= 2
    chosen = x.masked_select(mask=top[:1]).view(-1, 4, 2) + x[:, :, top[1, 1]]
    chosen = chosen + top.nonzero()[:, 1:].view(-1, 4, 2, 2).sum(3) / 9
    return torch.cat([y.masked_scatter(x > 0.5, x.flip(1)), chosen], 2)


def bagged(x, w):
    words = x.argmax(2)
    starts = torch.arange(len(x)) * (2 + (x[0, 0, 0] > 0)) // 4 * 4
    bags = [F.embedding_bag(words, w, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
    bags += [F.embedding_bag(words.flatten(), w, starts, mode=mode) / 4 for mode in ("mean", "max")]
    ends = F.pad(starts, (0, 1), value=words.numel())
    options = {
        "mode": "sum",
        "include_last_offset": True,
        "per_sample_weights": x[..., 0].flatten(),
    }
    bags.append(F.embedding_bag(words.flatten(), w, ends, **options) / 4)
    return torch.cat([*bags, F.embedding_bag(words, w.detach())], 1)


def square(x):
    """Far from singular, and its rows need exchanging."""
    return (x[..., :4].tanh() / 2 + 2 * torch.eye(4))[:, [1, 2, 0, 3]]


def factorised(x):
    gram, b = x @ x.mT + torch.eye(4), x[..., :4]
    lower, upper = torch.linalg.cholesky(gram), torch.linalg.cholesky(gram, upper=True)
    return (
        torch.cholesky_solve(b, lower)
        + torch.cholesky_solve(b[0], upper, upper=True)
        + torch.linalg.solve_triangular(gram + 2, b, upper=True, left=False)
        + torch.linalg.solve_triangular(b[0] / 2, b, upper=False, unitriangular=True)
    ) / 2


def solved(x):
    a, b = square(x), x[..., 2:]
    rows = torch.linalg.solve(a, b[..., 0])[:, None] + torch.linalg.solve(a[0], b, left=False)
    return a.inverse() + torch.linalg.solve(a, b[:1]) + rows


def counted(x):
    """The sizes of their results are the same in every step."""
    places, order = x.argmax(2).flatten(), x[0, 0].argsort()
    torch._assert_async((places < 6).all())
    counts = places.bincount(minlength=6) + places.bincount(x.detach()[..., 0].flatten(), 6)
    counts = counts + torch.histc(x.detach(), 6, -1, 1) / 4 + order.bincount()
    return x.repeat_interleave(order % 3, 2) * counts / 9 + F.one_hot(order)[:4]


def written_in_parts(x):
    y, z = x.tanh() * 1, x.detach().clone()
    y.diagonal(1, 1, 2).mul_(x[:, 0, :4])
    y[0].fill_diagonal_(0.5)
    left, right = z.split([2, 4], 2)
    left.sin_()
    for row in right.unbind(1)[1:3]:
        row += left[:, 0, :1]
    return y * z * torch.empty(6).scatter_(0, x[0, 0].argsort(), z[0, 1]) + torch.allclose(z, z)


def sampled(x):
    images, theta = x.view(-1, 2, 3, 4), x[:, 0].view(-1, 2, 3)
    return sum(
        F.grid_sample(images, F.affine_grid(theta, (len(x), 2, 2, 5), aligns), mode, edge, aligns)
        for mode, edge, aligns in [
            ("bilinear", "zeros", False),
            ("bilinear", "border", True),
            ("nearest", "zeros", True),
        ]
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
    "shifts": lambda x: x * ((x.argmax(2, True) << 40 | 5 << 38) >> 39) / 9,
    "running product": lambda x: x.sin().cumprod(2) + (x.relu() + x - x.detach()).cumprod(1),
    "whole parts": lambda x: x % 0.7 + x.fmod(-2) * x.div(0.25, rounding_mode="trunc") / 9,
    "gamma": lambda x: (3 * x).exp().lgamma().tanh() + x.exp().digamma() / 4,
    "logit": lambda x: x.sigmoid().logit() + x.logit(0.2),
    "checks": lambda x: (
        x * (x > -9)._is_all_true()
        + (x > 9)._is_any_true()
        + ((1 / x.relu()).isposinf() & x.relu().log().isneginf())
    ),
    "assignment under a mask": masked,
    "index_put": lambda x: x.index_put((x[..., 1] < -0.5,), x.mean()),
    "cat, mixed": lambda x: torch.cat([x, F.one_hot(x.argmax(2), 6), x > 0], 2),
    "gather": lambda x: x.gather(1, (x[:, :3, :5] > 0).long() * 3),
    "index_select": lambda x: x.index_select(2, torch.tensor([5, 0, 0, 2])),
    "indexing": lambda x: x[:, [0, -1, 0]] + x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None],
    "indexing in rows": lambda x: (
        x[torch.arange(len(x))[:, None], (x[:, 0, :4] > 0) * 2 - 1]
        + x.transpose(0, 1)[x[..., 0].argmin(1), torch.arange(len(x))][:, None]
        + x[torch.arange(len(x))[:, None], torch.tensor([3, -1, 0, 0])]
        + x[torch.arange(len(x)).flip(0), x[..., 1].argmax(1)][:, None]
    ),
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
    "embedding bags": bagged,
    "topk": kept_top,
    "sort": sorted_with_ties,
    "middles": lambda x: x.median(1)[0] + x.kthvalue(2, 1)[0] + x.median(1)[1] / 9,
    "median of all, tied": lambda x: x + (x - x.detach() * (x < 0.5)).median(),
    "searches": lambda x, w: (
        x * torch.searchsorted(x.sort()[0], x.flip(1)) / 6
        + torch.bucketize(x.relu(), torch.tensor([-1.0, 0, 1]), right=True) / 3
        + torch.isin(x.argmax(2), w.argmax(1)[:2])[..., None]
    ),
    "scatter": scattered,
    "scatter_reduce": reduced_by_scatter,
    "writing by index": written_by_index,
    "assignment by index": assigned_by_index,
    "masks": under_masks,
    "norms of any order": lambda x: sum(
        torch.linalg.vector_norm(x.relu() if order > 0 else x, order, 1) / 4
        for order in (3, 0.5, 0, -1, -torch.inf)
    ),
    "distances": lambda x, w: (
        (
            torch.cdist(x, w)
            + torch.cdist(x, w, 1) / 2
            + x.dist(w[0]) / 9
            + F.pairwise_distance(x, w[0])[..., None]
            - 3 * torch.cdist(x, w[None], compute_mode="use_mm_for_euclid_dist")
        )
        / 4
    ),
    "angles": lambda x, w: (
        (
            torch.atan2(x, w[0]) / 3
            + x.hypot(w[1])
            + x.deg2rad().rad2deg().renorm(2, 1, 4)
            + torch.cross(x[..., :3], x[..., 3:], 2).repeat(1, 1, 2)
        )
        / 2
    ),
    "signs": lambda x, w: (
        x.copysign(w[0]) + x * x.sgn() * x.relu().heaviside(w[1].detach()).detach()
    ),
    "shrinking": lambda x: F.softshrink(x) + F.hardshrink(x, 0.3),
    "past NaNs": lambda x, w: (
        x.masked_fill(x > 1, torch.nan).fmax(w[0])
        + x.fmin(w[1])
        + x.masked_fill(x > 1, torch.nan).nansum(1, True) / 4
    ),
    "area functions": lambda x: (3 * x).asinh() - (x * x + 1.1).acosh(),
    "entropies": lambda x: torch.special.entr(x.sigmoid()) + torch.special.xlog1py(x, x.exp()),
    "cholesky": factorised,
    "solving": solved,
    "determinants": lambda x: (
        square(x).det() / 9 + math.prod(square(x.flip(1)).slogdet()) + square(x).neg().logdet()
    ),
    "counts": counted,
    "writes to parts": written_in_parts,
    "running extremes": lambda x: (
        sum((x - x.detach() * (x < 0.3)).cummax(2)) / 4
        + sum(x.cummin(1)) / 4
        + x.logcumsumexp(2) / 2
    ),
    "erfinv": lambda x: (x.tanh() * 0.9999).erfinv(),
    "patches": lambda x: F.fold(
        F.unfold(x.view(-1, 2, 3, 4), (2, 3), (2, 1), 1, (1, 2)).sin(),
        (3, 4),
        (2, 3),
        (2, 1),
        1,
        (1, 2),
    ),
    "sampling": sampled,
    "more products": lambda x, w: (
        F.bilinear(x[:, 0], x[:, 1, :3], w.view(2, 6, 3)).repeat(1, 3) / 2
        + torch.addbmm(w, x.mT, x, alpha=0.05)[0]
        + torch.pdist(w[:4], 3) / 4
        + F.channel_shuffle(x, 2)[:, 1]
    ),
    "margins": lambda x, w: (
        F.multi_margin_loss(x[:, 0], x[:, 1].argmax(1), 2, 0.5, w[0].detach(), reduction="none")
        + F.multi_margin_loss(x[0, 2], x[0, 3].argmax())
        + F.soft_margin_loss(x[:, 2], x[:, 3].detach().sign(), reduction="sum") / 40
    ),
    "matrices": lambda x, w: (
        x[:, 0].diag_embed(1)[:, :6, 1:].rot90(1, (1, 2))
        + w.addr(w[0], w[1], beta=0.5)
        + w.trace() / 4
        + w[0].vdot(w[1]) / 4
        + w.take(x[:, :1].argmax(1, True) - 3)
        + x.detach().aminmax(dim=1, keepdim=True).min
    ),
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
    "volumes": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)),
        nn.Conv3d(1, 4, (2, 3, 2), padding=(2, 1, 0), dilation=(2, 1, 1)),
        nn.MaxPool3d((2, 2, 3), (1, 2, 1), (1, 0, 1), ceil_mode=True),
        nn.Conv3d(4, 2, 2, (2, 1, 1), groups=2),
        nn.AvgPool3d(2, None, 1, count_include_pad=False),
        nn.AdaptiveAvgPool3d((1, 2, 3)),
    ),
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
    "batch norm, averaging": lambda: nn.BatchNorm2d(4, momentum=None),
    "spectral norm": lambda: spectral_norm(nn.Conv2d(4, 5, 3), n_power_iterations=2),
    "batch norm, no statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "batch norm, frozen": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm 1d": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(224), nn.Tanh()),
    "batch norm, used twice": lambda: nn.Sequential(*[nn.BatchNorm2d(4), nn.Tanh()] * 2),
    "layer norm": lambda: nn.Sequential(nn.LayerNorm((7, 8)), nn.LayerNorm(8, 0.1, bias=False)),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.GroupNorm(1, 4, affine=False)),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "weight norm": lambda: nn.Sequential(
        weight_norm(nn.Conv2d(4, 5, 3)), weight_norm(weight_norm(nn.Linear(6, 4), dim=1), "bias")
    ),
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
    **{
        f"{mode} resampling, antialias {smooths}": functools.partial(
            reshaped, 2, F.interpolate, (4, 11), None, mode, False, None, smooths
        )
        for mode, smooths in (("bicubic", False), ("bicubic", True), ("bilinear", True))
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
