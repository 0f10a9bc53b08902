import argparse
import collections
import dataclasses
import math

import numpy as np
import pytest

import covey


def test_grid():
    assert covey.grid(a=range(2), b=("x", "y")) == [
        {"a": a, "b": b} for a in range(2) for b in "xy"
    ]
    assert type(covey.grid(lr=np.logspace(-2, 0, 3))[0]["lr"]) is float


def test_a_nested_grid():
    items = covey.grid(lr=[1, 2], model={"size": {"width": [3, 4]}, "act": [{"a": [5]}]}, more={})
    assert items == [
        {"lr": lr, "model": {"size": {"width": width}, "act": {"a": [5]}}, "more": {}}
        for lr in (1, 2)
        for width in (3, 4)
    ]
    assert len({id(item["model"]["size"]) for item in items}) == 4


def counts_of(bounds, n):
    return collections.Counter(draw["x"] for draw in covey.sample(n, {"x": bounds}))


@pytest.mark.parametrize(
    ("a", "b", "step", "values"),
    [
        (0, 0.7, 0.1, [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]),
        (-0.15, 0.15, np.float32(0.1), [-0.15, -0.05, 0.05, 0.15]),
        (1e-5, 3e-5, 1e-5, [1e-5, 2e-5, 3e-5]),
        (0, 1, 0.3, [0.0, 0.3, 0.6, 0.9]),
        (0, 1, 1 / 3, [0.0, 1 / 3, 2 / 3, 1.0]),
        (2, 2, 5, [2.0]),
    ],
)
def test_steps_are_clean_and_equally_likely(a, b, step, values):
    counts = counts_of(covey.uniform(a, b, step=step), 400 * len(values))
    assert repr(sorted(counts)) == repr(values)
    assert all(340 < count < 460 for count in counts.values())


def test_log_integers_favour_no_order_of_magnitude():
    digits = collections.Counter()
    for value, count in counts_of(covey.integer(1, 999, log=True), 6000).items():
        digits[len(str(value))] += count
    assert sorted(digits) == [1, 2, 3]
    assert all(1880 < count < 2120 for count in digits.values())
    assert repr(sorted(counts_of(covey.integer(7, 9, log=True), 100))) == "[7, 8, 9]"


@pytest.mark.parametrize(
    ("bounds", "value", "likeliest"),
    [
        (covey.uniform(0, 1, step=0.1), 0.0, {0.1}),
        (covey.uniform(0, 1, step=0.1), 0.2, {0.1, 0.3}),
        (covey.uniform(0, 1, step=0.1), 1.0, {0.8, 0.9}),
        (covey.uniform(0, 1, step=0.1), 0.77, {0.6, 0.9}),
        (covey.uniform(0, 1, step=0.1), 7.0, {1.0}),
        (covey.uniform(-1.05, -0.05, step=0.01), -0.5, {-0.4, -0.6}),
        (covey.uniform(0.9, 0.99, step=0.01), 0.9, {0.91, 0.99}),
        (covey.integer(1, 1000, log=True), 1, {2}),
        (covey.integer(1, 1000, log=True), 100, {80, 120}),
    ],
)
def test_pbt_moves_a_value_and_keeps_to_the_steps(bounds, value, likeliest):
    moved = collections.Counter(bounds._explore(value, 1, 0, "x", i) for i in range(300))
    assert {each for each, count in moved.items() if count > 75} == likeliest
    assert all(bounds._low <= each <= bounds._high for each in moved)
    assert all(type(each) is type(value) and each == round(each, 2) for each in moved)


def test_a_schedules_peak_stays_within_the_steps():
    bounds = covey.uniform(0.2, 1, step=0.2)
    assert {bounds._explore(0.4, 0.6, 0, "x", i) for i in range(100)} == {0.2, 0.4, 0.6}
    assert bounds._explore(0.05, 0.1, 0, "x", 0) == 0.05


def test_a_policy_with_other_steps_is_another_policy():
    ranges = [covey.uniform(1, 9, step=step) for step in (None, 1, 2)]
    ranges += [covey.integer(1, 9), covey.integer(1, 9, log=True)]
    policies = [covey.PBT({"x": bounds}, metric="loss", mode="min") for bounds in ranges]
    assert len({policy._description() for policy in policies}) == 5


def test_ranges_cover_their_ends_evenly():
    space = {
        "u": covey.uniform(-1, 3),
        "l": covey.loguniform(1e-4, 1),
        "i": covey.integer(-1, 2),
        "c": covey.choice(["a", None, (1, 2), 0.5]),
    }
    draws = covey.sample(8000, space)
    quarters = {
        "u": ([math.floor(d["u"]) for d in draws], {-1, 0, 1, 2}),
        "l": ([math.floor(math.log10(d["l"])) for d in draws], {-4, -3, -2, -1}),
        "i": ([d["i"] for d in draws], {-1, 0, 1, 2}),
        "c": ([d["c"] for d in draws], {"a", None, (1, 2), 0.5}),
    }
    for values, expected in quarters.values():
        counts = collections.Counter(values)
        assert set(counts) == expected
        assert all(1850 < count < 2150 for count in counts.values())
    assert abs(np.corrcoef(quarters["u"][0], quarters["i"][0])[0, 1]) < 0.04
    assert type(draws[0]["i"]) is int


def test_draws_survive_more_samples_and_more_names():
    lr = covey.uniform(0, 1)
    few = covey.sample(3, {"lr": lr}, seed=4)
    many = covey.sample(9, {"net": {"depth": covey.integer(2, 2)}, "lr": lr, "n": [1]}, seed=4)
    assert many[:3] == [{"net": {"depth": 2}, "n": [1], **config} for config in few]
    assert few != covey.sample(3, {"lr": lr})


def test_a_chosen_value_is_drawn_from_too():
    assert covey.sample(1, {"a": covey.choice([{"b": covey.integer(3, 3)}])}) == [{"a": {"b": 3}}]


def test_draws_are_those_that_saved_runs_hold():
    assert covey.sample(2, {"n": covey.integer(0, 10**6)}) == [{"n": 272698}, {"n": 452002}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: covey.grid(lr=0.1), r"write \[0.1\]"),
        (lambda: covey.grid(name="adam"), r"write \['adam'\]"),
        (lambda: covey.grid(lr=[]), "lr must not be empty"),
        (lambda: covey.grid(lr={"a", "b"}), "a set lacks"),
        (lambda: covey.grid(lr=covey.uniform(0, 1)), "ranges are for covey.sample"),
        (lambda: covey.grid(a=[{"b": covey.uniform(0, 1)}]), "ranges are for covey.sample"),
        (lambda: covey.grid(a=range(2000), b=range(2000)), "over the limit"),
        (lambda: covey.grid(a=range(10**15)), "over the limit"),
        (lambda: covey.grid(a={"b": {"c": 3}}), r"a.b.c must be a list; .* write \[3\]"),
        (lambda: covey.grid(a={"b": covey.uniform(0, 1)}), "ranges are for covey.sample"),
        (lambda: covey.uniform(0, 1, step=0), r"step=0.0\): the step must be above zero"),
        (lambda: covey.uniform(0, 1, step=2), "longer than the range"),
        (lambda: covey.uniform(0, 1, step=1e-300), "too small"),
        (lambda: covey.uniform(0, 1, step="0.1"), "must be a number"),
        (lambda: covey.integer(0, 9, log=True), "above zero"),
        (lambda: covey.uniform(1, 0), "lower end comes first"),
        (lambda: covey.uniform(0, math.nan), "finite"),
        (lambda: covey.loguniform(-4, -1), "not exponents"),
        (lambda: covey.integer(0.5, 2), "whole numbers"),
        (lambda: covey.choice([]), "must not be empty"),
        (lambda: covey.sample({"a": 1}, 3), "n must be a whole number"),
    ],
)
def test_bad_spaces(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int
    name: str


@pytest.mark.parametrize("kind", [collections.OrderedDict, argparse.Namespace, Layer])
def test_a_range_is_drawn_within_any_kind_of_config(kind):
    width = covey.integer(1, 999)
    space = {"layer": kind(width=width, name="a"), "fixed": kind(width=1, name="b")}
    drawn = covey.sample(3, space)
    plain = covey.sample(3, {"layer": {"width": width}})
    assert [item["layer"] for item in drawn] == [kind(**item["layer"], name="a") for item in plain]
    assert drawn[0]["fixed"] is space["fixed"]
    with pytest.raises(TypeError, match="ranges are for"):
        covey.grid(layer=[space["layer"]])
