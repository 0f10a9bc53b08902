"""What a warm import changes is changed in each job that makes it, and in no other."""

import importlib
import logging.config
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

import covey
from warm_packages import in_turn, take

DEEP = """
    import collections, contextvars, copyreg, functools, logging, threading, torch._dynamo, warnings
    class Part: pass
    class Slots: __slots__ = ("x",)
    TOP = Part(); TOP.middle = Part(); TOP.middle.low = Part(); TOP.middle.low.x = 0
    SLOTS = Slots(); SLOTS.x = 0
    TABLES = {"models": {"known": 0}}
    ORDERED = type("Registry", (collections.OrderedDict,), {})()
    LOCAL = threading.local(); LOCAL.x = 0
    VARIABLE = contextvars.ContextVar("x", default=0)
    def make():
        x = 0
        def put(value):
            nonlocal x
            x = value
        return put, lambda: x
    put, get = make()
    show = functools.singledispatch(lambda _: 0)
    LOG = logging.getLogger("deep")
"""
# How to set each to N, and how to read it. 0 is what it starts as.
DEEP_SETTINGS = {
    "object": ("deep.TOP.middle.low.x = N", "deep.TOP.middle.low.x"),
    "slot": ("deep.SLOTS.x = N", "deep.SLOTS.x"),
    "table": ("deep.TABLES['models']['new'] = N", "deep.TABLES['models'].get('new', 0)"),
    "registry": ("deep.ORDERED['new'] = N", "deep.ORDERED.get('new', 0)"),
    "local": ("deep.LOCAL.x = N", "deep.LOCAL.x"),
    "variable": ("deep.VARIABLE.set(N)", "deep.VARIABLE.get()"),
    "closure": ("deep.put(N)", "deep.get()"),
    "dispatch": ("deep.show.register(int, lambda _: N)", "deep.show(1)"),
    "dynamo": (
        "torch._dynamo.config.cache_size_limit = 8 + N",
        "torch._dynamo.config.cache_size_limit - 8",
    ),
    "level": ("logging.getLogger('other').setLevel(N)", "logging.getLogger('other').level"),
    "root": ("logging.root.setLevel(30 + N)", "deep.LOG.getEffectiveLevel() - 30"),
    "handlers": (
        "deep.LOG.addHandler(logging.NullHandler(N))",
        "sum(10**i * each.level for i, each in enumerate(deep.LOG.handlers))",
    ),
    "level_name": ("logging.addLevelName(5, N)", "logging.getLevelName(5) in (1, 2)"),
    "filters": (
        "warnings.simplefilter(['ignore', 'error', 'always'][N], BytesWarning)",
        "next(f[0] for f in warnings.filters + [(0, 0, BytesWarning)] if f[2] is BytesWarning)",
    ),
    "pickling": (
        "copyreg.pickle(deep.Part, lambda _: N)",
        "copyreg.dispatch_table.get(deep.Part, int)(0)",
    ),
}


@pytest.mark.slow
def test_a_setting_deep_in_a_library_is_as_in_a_cold_job_in_any_order(install):
    imports = "import copyreg, deep, logging, torch, warnings\n"
    write_all = "\n".join(write for write, _ in DEEP_SETTINGS.values())
    read_all = "{" + ", ".join(f"{name!r}: {each[1]}" for name, each in DEEP_SETTINGS.items()) + "}"
    install(
        deep=DEEP,
        sets=f"{imports}N = 1\n{write_all}",
        resets=f"{imports}N = 0\n{write_all}",
        reads=f"{imports}VALUE = {read_all}",
    )

    def work(deeds):
        """A deed is a module to import, or a setting for the job to change."""
        exec(imports, names := {"N": 2})
        are_warm, values = [], []
        for deed in deeds.split():
            if deed in DEEP_SETTINGS:
                exec(DEEP_SETTINGS[deed][0], names)
            else:
                is_warm, value = take(deed)
                are_warm.append(is_warm), values.append(value)
        return are_warm, values, eval(read_all, names)

    def work_cold(deeds):
        loading = sys.modules["covey._jobs.warm.loading"]
        loading.intercept(loading.load)
        return work(deeds)

    first = ["reads", "sets", "resets"]
    orders = [*first, "", f"sets {' '.join(DEEP_SETTINGS)}", "sets reads"]
    orders += [f"{name} {then}" for name in DEEP_SETTINGS for then in ("sets", "reads resets")]
    in_turn(work, first)
    warm, cold = covey.map(work, orders), covey.map(work_cold, orders)
    assert [each[0] for each in warm[:5]] == [[True], [True], [True], [], [True]]
    assert [order for order, a, b in zip(orders, warm, cold, strict=True) if a[1:] != b[1:]] == []


def test_an_imports_warnings_and_log_records_meet_the_jobs_own_settings(install):
    install(
        warns="import warnings; warnings.warn('old', DeprecationWarning)",
        logs="import logging; LOG = logging.getLogger('logs.part'); LOG.info('hello')",
        quiet="import logging; LOG = logging.getLogger('quiet'); LOG.debug('hello')",
    )

    def work(index):
        was_hidden = "quiet" not in logging.root.manager.loggerDict
        if index == 2:
            warnings.simplefilter("error")
            logging.basicConfig(level=logging.INFO)
            logging.config.dictConfig({"version": 1})  # which disables the loggers that exist
            with pytest.raises(DeprecationWarning):
                take("warns")
        found = [take(name)[0] for name in ("warns", "logs", "quiet")[index == 2 :]]
        log = logging.getLogger("quiet")
        return found, was_hidden and log is sys.modules["quiet"].LOG and not log.disabled

    found = in_turn(work, dir="d")
    assert found == [([False] * 3, True), ([True] * 3, True), ([False, True], True)]
    assert Path("d/logs/2.log").read_text() == "INFO:logs.part:hello\n"


def test_what_an_import_does_happens_in_each_job_that_makes_it_and_in_no_other(install):
    install(
        base="VALUE = 1\nNAMES = {}",
        loud="""
            import atexit, base, json, torch, warnings
            print("hello")
            atexit.register(print, "bye")
            warnings.simplefilter("error", FutureWarning)
            os.environ["LOUD"] = base.NAMES["loud"] = "1"
            base.VALUE, json.dumps, torch.nn.Linear.loud = 2, repr, True
        """,
    )

    def work(is_loud):
        import json

        import base

        print("before")
        is_warm = take("loud" if is_loud else "base")[0]
        patched = base.VALUE == 2, json.dumps is repr, hasattr(torch.nn.Linear, "loud")
        added = "LOUD" in os.environ, "loud" in base.NAMES, warnings.filters[0][2] is FutureWarning
        return is_warm, {*patched, *added}

    found = in_turn(work, [1, 0, 2], dir="d")
    assert found == [(False, {True}), (True, {False}), (True, {True})]
    logs = [Path(f"d/logs/{index}.log").read_text() for index in range(3)]
    assert logs == ["before\nhello\nbye\n", "before\n", "before\nhello\nbye\n"]


def test_a_generator_that_a_package_keeps_is_fresh_in_each_job_unless_it_is_seeded(install):
    install(keeps="import random; VALUE = random.Random(), random.Random(1)")

    def draw(_):
        is_warm, generators = take("keeps")
        return is_warm, *(each.random() for each in generators)

    is_warm, fresh, seeded = zip(*in_turn(draw), strict=True)
    assert (is_warm, len(set(fresh)), len(set(seeded))) == ((False, True, True), 3, 1)


def test_a_package_does_not_bring_the_one_that_patched_it(install):
    install(base="VALUE = 1", patcher="import base; base.VALUE = 2")
    found = in_turn(lambda name: take(name) and take("base")[1], ["patcher", "base", "patcher"])
    assert found == [2, 1, 2]


def test_an_import_changes_another_packages_object_only_in_the_jobs_that_make_it(install):
    install(
        base="class Config: pass\nCONFIG = Config(); CONFIG.bits, CONFIG.names = 32, {}",
        wide="import base; base.CONFIG.bits = base.CONFIG.names['wide'] = 64",
    )

    def work(name):
        config = importlib.import_module("base").CONFIG
        return take(name)[0], config.bits, config.names

    wide = 64, {"wide": 64}
    found = in_turn(work, ["wide", "base", "wide"])
    assert found == [(False, *wide), (True, 32, {}), (True, *wide)]


def test_an_import_adds_to_the_path_and_the_filters_that_the_job_has_then(install):
    install(adds="import warnings; warnings.simplefilter('error', BytesWarning); sys.path += ['x']")

    def work(_):
        sys.path, before = sys.path[:], warnings.filters[:]
        with warnings.catch_warnings():
            is_warm, first = take("adds")[0], warnings.filters[0][2]
        return is_warm, sys.path[-1], first, warnings.filters == before

    assert in_turn(work, range(2)) == [(warm, "x", BytesWarning, True) for warm in (False, True)]
