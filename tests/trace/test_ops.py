"""The parity rule for every op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import covey
from covey._trace.aten import RULES
from covey._trace.graph_recorder import GraphRecorder
from marks import skip_on_oldest_pytorch
from op_tables import FUNCTIONS, LAYERS, Applied, around_layer, gentle
from parity import Around, assert_parity, labelled, make_fleet
from workloads import fashion

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    skip_on_oldest_pytorch(name == "signs")
    assert_parity(lambda: Around(FUNCTIONS[name]), labelled(160), optimizer=gentle)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    data = labelled(220)
    fleet = assert_parity(lambda: around_layer(name), data, optimizer=gentle, batch=11)
    outputs = fleet.predict(data[0][:32])
    for member, output in zip(fleet._members, outputs, strict=True):
        torch.testing.assert_close(output, member.model.eval()(data[0][:32]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["topk", "scatter_reduce", "assignment by index", "running product", "cholesky"]
)
def test_second_derivatives(name):
    skip_on_oldest_pytorch(name == "assignment by index")

    def penalised(model, batch):
        output = model(x := batch[0].requires_grad_())
        (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return output + slope.square().mean(1, keepdim=True) * output.detach(), batch[1]

    options = {"optimizer": gentle, "forward": penalised, "rule": [(2, 1e-3, 1e-3)]}
    assert_parity(lambda: Around(FUNCTIONS[name]), labelled(16), **options)


NOT_ON_VMAP = {
    "lstm": "vmap has no rule for recurrent layers",
    "lstm, stacked": "vmap has no rule for recurrent layers",
    "masks": "whose shape depends on the data",
    **dict.fromkeys(("cholesky", "counts", "solving"), "which checks values"),
    "writes to parts": "a branch on a tensor",
}
# PyTorch's vmap lacks these or gets them wrong, in some of its releases.
FAULTY_ON_VMAP = {"index_put", "assignment by index", "median of all, tied"}


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize("name", sorted({*FUNCTIONS, *LAYERS} - FAULTY_ON_VMAP))
@pytest.mark.slow
def test_on_vmap(name):
    skip_on_oldest_pytorch(name == "signs")

    def build():
        return Around(FUNCTIONS[name]) if name in FUNCTIONS else around_layer(name)

    options = {"optimizer": gentle, "engine": "vmap", "rule": [(3, 1e-3, 1e-3)]}
    if name in NOT_ON_VMAP:
        with pytest.raises(ValueError, match=NOT_ON_VMAP[name]):
            assert_parity(build, labelled(24), **options)
    else:
        assert_parity(build, labelled(24), **options)


@pytest.mark.slow
def test_the_tables_above_reach_every_translation(monkeypatch):
    seen, record = set(), GraphRecorder.record

    def noting(self, name, *rest):
        seen.add(name.removesuffix("_"))
        record(self, name, *rest)

    monkeypatch.setattr(GraphRecorder, "record", noting)
    models = [Around(f) for f in FUNCTIONS.values()] + [around_layer(name) for name in LAYERS]
    make_fleet(models.pop, len(models))[0].step(*labelled(8))
    files = (
        "covey._trace.aten.losses",
        "covey._trace.aten.random",
    )  # which have tests of their own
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


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_gamma_functions_over_their_whole_range(function):
    x = torch.cat([torch.logspace(-20, 20, 161), torch.linspace(-7.93, 9.07, 69)])[:, None]
    fleet = covey.Fleet([Applied((1,), function, ())], engine="native")
    torch.testing.assert_close(fleet.predict(x)[0], function(x), rtol=2e-6, atol=4e-6)


@pytest.mark.parametrize(("count", "engine"), [(1, "native"), (100, "native"), (7, "vmap")])
def test_top_entries_of_long_lines(count, engine):
    x = torch.randn(37, 1400)
    x[:4], x[4:8] = x[:4].sort().values, (x[4:8] - 2.5).relu()
    x[8, ::3], x[9, ::5], x[10], x[10, ::2] = torch.nan, torch.inf, 0.0, -0.0
    x[20].view(-1, 2 * count)[:, : count - 1] += 9  # too many pass the first bound

    def ends(_, x):
        return x.topk(count).indices, x.T.contiguous().topk(count, 0, largest=False).indices.T

    found = covey.Fleet([nn.Identity()], engine=engine).apply(ends, x)
    for own, descending in zip(found, (True, False), strict=True):
        assert torch.equal(own[0], x.argsort(descending=descending, stable=True)[:, :count])


def test_a_category_is_drawn_in_proportion_to_its_weight():
    weights = torch.tensor([[2.0, 0, 5, 1]]).expand(8000, 4)
    fleet = covey.Fleet([Applied((4,), torch.multinomial, (1,))], engine="native", seed=0)
    shares = fleet.predict(weights).flatten().bincount(minlength=4) / 8000
    torch.testing.assert_close(shares, weights[0] / 8, atol=0.02, rtol=0)
    assert shares[1] == 0


def test_tokens_of_a_large_vocabulary_times_a_mask_stay_native():
    tokens, mask = torch.randint(250_000, (160, 6)), torch.randint(2, (160, 6))
    assert_parity(
        lambda: Around(torch.tanh),
        (tokens, mask, torch.randint(3, (160,))),
        forward=lambda model, b: (model((b[0] * b[1] + (1 - b[1])) % 7 / 7), b[2]),
    )
