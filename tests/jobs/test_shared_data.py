"""covey.share, and the sharing of what the user forgot to share."""

import collections
import gc
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import covey
from helpers import named_memory, open_files, wait_until


def make_is_shared():
    def is_shared(value):
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data
        maps = Path("/proc/self/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*memfd:covey", maps, re.MULTILINE)
        return any(int(low, 16) <= address < int(high, 16) for low, high in spans)

    return is_shared


is_shared = make_is_shared()


def shared_bytes(pid="self"):
    gc.collect()
    return sum(file.st_blocks * 512 for name, file in open_files(pid) if "memfd:covey " in name)


def test_share_reaches_into_datasets_containers_and_closures():
    class Slotted:
        __slots__ = ("rows",)

    Pair = collections.namedtuple("Pair", "a b")
    captured, slotted = np.arange(2000.0), Slotted()
    slotted.rows = np.ones(2000)
    dataset = Subset(TensorDataset(torch.arange(2000.0)), range(5))
    model = torch.nn.Linear(50, 50)
    weight = model.weight
    bundle = {
        "set": dataset,
        "in": [Pair(np.ones(2000), slotted)],
        "f": lambda: captured,
        "m": model,
    }
    bundle["self"] = bundle

    def leaves(b):
        pair = b["in"][0]
        return [b["set"].dataset.tensors[0], pair.a, pair.b.rows, b["f"](), b["m"].weight.detach()]

    sums = [float(leaf.sum()) for leaf in leaves(bundle)]
    assert covey.share(bundle) is bundle
    assert model.weight is weight
    assert all(map(is_shared, leaves(bundle)))
    before = shared_bytes()
    assert covey.share(bundle) is bundle
    assert shared_bytes() == before
    found = covey.map(lambda b: [(is_shared(x), float(x.sum())) for x in leaves(b)], [bundle])
    assert found == [[(True, total) for total in sums]]


def values():
    grid = np.arange(120_000.0).reshape(300, 400)
    tensor = torch.arange(120_000.0).reshape(300, 400)
    frozen = grid.copy()
    frozen.flags.writeable = False
    records = np.zeros(20_000, [("a", "i1"), ("b", "f8")])
    return [
        *(grid, grid.T, grid[::-1, ::3], grid[7], grid[:, 1], np.broadcast_to(grid[0], (99, 400))),
        *(frozen, records, records["b"], np.array(["ab"] * 20_000), np.array([None] * 20_000)),
        *(np.arange(20_000).astype("M8[s]"), np.ma.masked_less(grid, 9), np.zeros((0, 3))),
        *(tensor, tensor.T, tensor[5:, ::2], tensor[7], tensor[0].expand(99, 400), tensor[0, 0]),
        *(tensor.bfloat16(), tensor > 9, tensor.to(torch.uint16), (tensor * 1j).conj()),
        *(tensor.to_sparse(), tensor.clone().requires_grad_(), torch.zeros(0, 3)),
        torch.arange(2_000_000.0)[100:50_000],
    ]


@pytest.mark.parametrize("prepare", [covey.share, list])
def test_every_layout_arrives_and_returns_intact(prepare):
    (returned,) = covey.map(lambda x: x, [prepare(values())])
    for found, expected in zip(returned, values(), strict=True):
        assert (type(found), found.dtype) == (type(expected), expected.dtype)
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            assert found.requires_grad == expected.requires_grad
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("prepare", [covey.share, tuple])
def test_an_edit_reaches_the_jobs_own_views_and_nobody_else(prepare):
    tensor, array = torch.zeros(100_000), np.zeros(100_000)
    data = prepare((tensor, tensor[:50_000], array, array[:50_000]))

    def edit(amount):
        data[0].add_(amount)
        np.add(data[2], amount, out=data[2])
        time.sleep(0.1)
        return [(is_shared(x), float(x.max())) for x in data]

    assert covey.map(edit, [1, 2, 3], max_jobs=2) == [[(True, n)] * 4 for n in (1, 2, 3)]
    assert [x.max() for x in data] == [0] * 4


def test_jobs_see_what_the_owner_wrote_between_calls():
    shared, forgotten = covey.share(torch.zeros(100_000)), torch.zeros(100_000)
    with covey.Executor() as executor:
        futures = []
        for value in (1, 2):
            futures.append(executor.submit(torch.max, forgotten.fill_(value)))
            assert covey.map(torch.max, [shared.fill_(value)]) == [value]
        assert [future.result() for future in futures] == [1, 2]


@pytest.mark.parametrize("prepare", [covey.share, torch.asarray])
@pytest.mark.slow
def test_eight_jobs_on_a_gigabyte_use_one_copy(prepare):
    owner = os.getpid()
    before, names = shared_bytes(), named_memory(owner)
    data = prepare(torch.ones(250_000_000))

    def read(item):
        total = float(data[::1024].sum() + item[1][::1024].sum())
        Path(f"reading{item[0]}").touch()
        wait_until(lambda: len(list(Path().glob("reading*"))) == 8)
        parts = re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text())
        ours = [part for part in parts if "memfd:covey" in part]
        own = sum(int(re.search(r"Anonymous: +(\d+)", part)[1]) for part in ours) * 1024
        assert named_memory("self") | named_memory(owner) <= names
        return total, is_shared(data), own, shared_bytes(owner)

    results = covey.map(read, [(i, data) for i in range(8)], max_jobs=8)
    assert {result[:3] for result in results} == {(2 * 244_141, True, 0)}
    assert 1e9 <= max(result[3] for result in results) - before < 1.01e9
    data = results = None
    assert shared_bytes() <= before


def test_a_slice_travels_without_the_rest():
    data = torch.arange(10_000_000.0)
    assert covey.map(lambda x: x.untyped_storage().nbytes(), [data[:9], data[:50_000]]) == [
        36,
        200_000,
    ]
    assert covey.map(lambda _: data[:9], [0])[0].untyped_storage().nbytes() == 36


def test_a_mapped_file_is_mapped_again():
    np.save("rows.npy", np.arange(100_000))
    rows = covey.share(np.load("rows.npy", mmap_mode="r")[10::2])
    assert covey.map(lambda x: (x[:2].tolist(), is_shared(x), x.flags.writeable), [rows]) == [
        ([10, 12], False, False)
    ]


def test_a_shared_model_trains_apart_in_each_job():
    model = covey.share(torch.nn.Linear(200, 200))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start = model.weight.detach().clone()

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        return model

    for steps, trained in enumerate(covey.map(train, range(3))):
        torch.testing.assert_close(trained.weight.detach(), start - steps)
    assert torch.equal(model.weight, start)


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
@pytest.mark.parametrize("size", [100, 100_000])
def test_memory_is_shared_in_the_job_exactly_where_it_was_in_the_caller(make, size):
    flat, first, second = make(size), make((size, 2)), make((size, 2))

    def edit(item):
        flat[:] = item[2][:] = 1
        return [float(x.sum()) for x in item]

    item = flat[:3], flat, first[:, 0], first[:2], second[:, 0]
    assert covey.map(edit, [item]) == [[3, size, size, 2, 0]]
    shared = covey.share(item)
    shared[1][:] = 2
    assert shared[0].sum() == 6


def test_many_small_tensors_are_shared_without_waste():
    before = shared_bytes()
    rows = covey.share([torch.full((200,), float(i)) for i in range(5000)])
    assert 4e6 <= shared_bytes() - before < 4.3e6
    assert covey.map(lambda _: (is_shared(rows[7]), float(rows[-1].sum())), [0]) == [
        (True, 999_800)
    ]


def test_overlapping_windows_do_not_multiply_the_data():
    series, before = torch.arange(500_000.0), shared_bytes()
    with covey.Executor() as executor:
        windows = [series[i : i + 20_000] for i in range(500)]
        future = executor.submit(lambda w: wait_until(Path("go").exists) and w[-1][0], windows)
        assert shared_bytes() - before < 1e6
        Path("go").touch()
    assert future.result() == 499


def test_one_storage_returns_under_two_types():
    ((floats, bits),) = covey.map(lambda x: (x, x.view(torch.int32)), [torch.ones(1)])
    assert (floats.item(), bits.item()) == (1, 0x3F800000)
