"""Policies on jobs. With one job at a time, the order of the reports is known."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import covey
from helpers import logs, output_of, ps, run, script, states, wait_until

RATES = {"lr": covey.loguniform(1e-3, 1)}


def pbt(space=RATES, **options):
    return covey.PBT(space, metric="score", mode="max", **options)


def one_weight(config):
    """Every gradient is 1, so the weight moves by the rate."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.1))
    nn.init.zeros_(model[0].weight)
    optimizer = torch.optim.SGD(
        model.parameters(), config["lr"], momentum=config.get("momentum", 0)
    )

    def step():
        before = model[0].weight.item()
        model[0].weight.grad = -torch.ones(1, 1)
        optimizer.step()
        return model[0].weight.item() - before

    return {"model": model, "optimizer": optimizer}, step


def test_a_poor_job_takes_the_state_of_a_good_one_at_its_own_step():
    def train(config):
        job = covey.job()
        state, step = one_weight(config)
        state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(state["optimizer"], lambda e: 0.9**e)
        seen = []
        for _ in range(4):
            moved = step()
            state["scheduler"].step()
            was_replaced = job.report({"score": torch.tensor([-job.index])}, state=state)
            weight, rate = state["model"][0].weight.item(), state["model"][1].p
            seen.append((was_replaced, moved, weight, rate, dict(config), config["size"]))
        assert job.config is config
        return seen

    space = RATES | {"model.1.p": covey.uniform(0, 0.5), "size": covey.choice([8, 16, 32])}
    items = [{"lr": 0.5, "size": 16, "name": "good"}, {"lr": 0.01, "size": 8, "name": "poor"}]
    results = covey.map(train, items, policy=pbt(space, every=2), max_jobs=1, seed=1)
    good, poor = results
    assert [row[0] for row in good + poor] == [False] * 5 + [True, False, True]
    assert [poor[1][2], poor[3][2]] == [good[1][2], good[3][2]]
    config = poor[1][4]
    assert poor[2][1] == pytest.approx(config["lr"], rel=1e-4)
    assert poor[3][1] == pytest.approx(config["lr"] * 0.9, rel=1e-4)
    assert poor[1][3] == config["model.1.p"] != 0.1
    assert config["name"] == "poor"
    assert [(c.step, c.member, c.donor, c.donor_step) for c in results.lineage] == [
        (2, 1, 0, 2),
        (4, 1, 0, 4),
    ]
    assert results.lineage[0].config == {key: config[key] for key in space}
    assert results.configs == [items[0], poor[3][4]]
    assert items[1] == {"lr": 0.01, "size": 8, "name": "poor"}
    assert results.schedule(1) == [(0, {"lr": 0.5, "size": 16}), (4, results.lineage[1].config)]
    assert not list(Path("tmp").glob("covey*"))


def test_an_option_outside_the_space_comes_along_and_the_items_group_gets_the_rate():
    def train(config):
        layers = [nn.Linear(1, 1), nn.Linear(1, 1)]
        groups = [
            {"params": m.parameters(), "lr": config["lr"] * k}
            for m, k in zip(layers, (0.1, 1), strict=True)
        ]
        optimizer = torch.optim.SGD(groups, momentum=config["momentum"])
        covey.job().report({"score": config["momentum"]}, state={"optimizer": optimizer})
        return [(group["lr"], group["momentum"]) for group in optimizer.param_groups]

    items = [{"lr": 0.1, "momentum": 0.9}, {"lr": 0.2, "momentum": 0.5}]
    results = covey.map(train, items, policy=pbt(), max_jobs=1)
    rate = results.configs[1]["lr"]
    assert results.configs[1]["momentum"] == 0.9
    assert results[1] == [(pytest.approx(rate / 10), 0.9), (rate, 0.9)]


@pytest.mark.slow
def test_no_copy_is_torn_and_the_disk_stays_bounded_though_donors_die():
    def train(config):
        job, model = covey.job(), nn.Linear(300, 300)
        optimizer = torch.optim.Adam(model.parameters(), config["lr"])
        model(torch.ones(300)).sum().backward()
        optimizer.step()
        state, most, copies = {"model": model, "optimizer": optimizer}, 0, 0

        def tensors():
            moments = [t for own in optimizer.state.values() for t in own.values()]
            return [*(p.data for p in model.parameters()), *moments]

        def files():
            return {name for *_, names in os.walk("d/states") for name in names}

        # The first job is a donor for the late ones, however slow it is.
        wait_until(lambda: job.index < 3 or job.board[0].status == "failed")
        for step in range(40):
            for tensor in tensors():
                tensor.fill_(100 * job.index + step)
            copies += job.report({"score": -job.index}, state=state)
            assert len({float(v) for tensor in tensors() for v in tensor.aminmax()}) == 1
            most = max(most, len(files() & files()))  # one walk may see files of different times
            if job.index == 0 and step == 25:
                os.kill(os.getpid(), signal.SIGKILL)
        return most, copies

    options = {"max_jobs": 3, "errors": "return", "dir": "d", "seed": 0}
    results = covey.map(train, [{"lr": 0.1}] * 6, policy=pbt(), **options)
    assert "signal 9" in results[0].message
    assert max(most for most, _ in results[1:]) <= 16 + 6 + 2 * 3
    assert sum(copies for _, copies in results[1:]) == len(results.lineage) > 10
    assert 0 in {each.donor for each in results.lineage}


@pytest.mark.parametrize("asks", [True, False])
def test_a_killed_job_resumes_from_its_last_state(asks):
    def train(config):
        job = covey.job()
        state, step = one_weight(config)
        first = job.resume(state) if asks else 0
        for epoch in range(first, 6):
            step()
            job.report({"score": -job.index, "epoch": epoch}, state=state)
            if (job.index, epoch) == (1, 3) and not (job.dir / "died").exists():
                (job.dir / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return first, state["model"][0].weight.item(), state["model"][1].p, dict(config)

    policy = pbt(RATES | {"model.1.p": covey.uniform(0, 0.5)}, every=4)
    options = {"policy": policy, "max_jobs": 1, "dir": "d"}
    items = [{"lr": 0.5}, {"lr": 0.01}]
    with pytest.raises(covey.JobsFailed) as raised:
        covey.map(train, items, **options)
    (copied,) = raised.value.results.lineage
    for _ in range(2):
        results = covey.map(train, items, **options)
        first, weight, rate, config = results[1]
        assert first == (4 if asks else 0)
        assert weight == pytest.approx(4 * 0.5 + 2 * copied.config["lr"])
        assert rate == copied.config["model.1.p"]
        assert config == results.configs[1] == copied.config
        assert results.lineage == [copied]
        assert [report["epoch"] for report in results.reports[1]] == list(range(6))
    assert not Path("d/states").exists()
    with pytest.raises(ValueError, match="the policy differs"):
        covey.map(train, items, **options | {"policy": pbt()})


@pytest.mark.slow
def test_a_state_from_other_code_or_a_damaged_one_is_not_resumed(caplog):
    def attempt(version):
        def train(config):
            state, _ = one_weight(config)
            first = covey.job().resume(state)
            covey.job().report({"score": 1}, state=state)
            raise ValueError(f"version {version} from {first}")

        return covey.map(train, [{"lr": 0.1}], dir="d", errors="return")[0].message

    assert [attempt(v)[-8:] for v in (1, 1, 2, 2)] == [
        "1 from 0",
        "1 from 1",
        "2 from 0",
        "2 from 1",
    ]
    (state,) = Path("d/states/0").iterdir()
    state.write_bytes(state.read_bytes()[:99])
    assert attempt(2).endswith("2 from 0")
    assert "cannot be read" in caplog.text
    (state,) = Path("d/states/0").iterdir()
    with zipfile.ZipFile(state) as archive:
        weight = next(entry for entry in archive.infolist() if entry.filename.endswith("data/0"))
    content = state.read_bytes()
    at = content.index(bytes(4), content.index(b"ZZZZ", weight.header_offset))
    state.write_bytes(content[:at] + b"\1" + content[at + 1 :])
    assert attempt(2).endswith("2 from 0")
    assert "checksum is wrong" in caplog.text


@pytest.mark.parametrize("way", ["resume", "own checkpoint", "own checkpoint and step"])
def test_a_job_that_starts_again_trains_each_epoch_once(way):
    def train(config):
        job, (state, step) = covey.job(), one_weight(config)
        first = job.resume(state) if way == "resume" else 0
        if way != "resume" and (job.dir / "own").exists():
            first, state["model"][0].weight.data = torch.load(job.dir / "own")
        for epoch in range(first, 6):
            step()
            scores = {"loss": -epoch} if epoch % 2 == 0 or way != "resume" else {"other": 0}
            job.report(scores, step=epoch if "step" in way else None, state=state)
            if way == "resume":
                job.report({"loss": -epoch - 0.5})
            torch.save((epoch + 1, state["model"][0].weight.data), job.dir / "own")
            assert epoch != 3 or first
        return state["model"][0].weight.item()

    policy = covey.EarlyStopping(patience=9)
    results = covey.map(train, [{"lr": 1}], policy=policy, retries=1, dir="d")
    assert results == [6]
    # A report that follows the state that is resumed from is dropped, since it might come again.
    assert len(results.reports[0]) == {"resume": 11, "own checkpoint": 2}.get(way, 6)


def test_asha_stops_a_job_at_its_next_score_and_it_stays_stopped():
    def train(quality):
        try:
            for epoch in range(1, 6):
                covey.job().report({"score": quality * epoch}, step=10 * epoch)
                covey.job().report({"other": 0})
        except Exception:
            return "caught"
        finally:
            with open("ended", "a") as file:
                print(quality, epoch, file=file)
        return quality

    policy = covey.ASHA(metric="score", mode="max", grace=2, reduction=2)
    for _ in range(2):
        results = covey.map(train, [2, 1, 3, math.nan], policy=policy, max_jobs=1, dir="d")
        assert results[:3] == [2, covey.Stopped({"score": 2}, 20), 3]
        assert results[3].step == 20
        assert Path("ended").read_text() == "2 5\n1 3\n3 5\nnan 3\n"
    assert states(ps("d")) == ["done", "stopped", "done", "stopped"]


@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.slow
def test_early_stopping_gives_back_the_best_state(restores):
    def train(config):
        state, step = one_weight(config)
        try:
            for loss in [3, 1, 2, 2, 0]:
                step()
                covey.job().report({"loss": loss}, state=state)
        finally:
            Path("weight").write_text(str(state["model"][0].weight.item()))

    policy = covey.EarlyStopping(patience=2, restore_best=restores)
    (stopped,) = covey.map(train, [{"lr": 1}], policy=policy)
    assert stopped == covey.Stopped({"loss": 2}, 4)
    expected = 2 if restores else 4
    assert stopped.state["model"]["0.weight"] == float(Path("weight").read_text()) == expected


def test_a_job_that_swallows_its_stop_or_fails_after_it_is_still_stopped(caplog):
    def train(fails):
        for _ in range(5):
            try:
                covey.job().report({"loss": 1})
            except BaseException as stop:
                if fails:
                    raise OSError("in the clean-up") from stop
        return "done"

    results = covey.map(train, [False, True], policy=covey.EarlyStopping(patience=1))
    assert results == [covey.Stopped({"loss": 1}, 2)] * 2
    assert "and then raised OSError: in the clean-up" in caplog.text


def test_jobs_write_a_policy_of_their_own_with_the_board():
    def train(config):
        job = covey.job()
        state, step = one_weight(config)
        if job.index == 0:
            for epoch in (10, 20):
                step()
                config["lr"] *= 2
                job.report({"score": epoch}, step=epoch, state=state)
            job.report({"note": "waiting"})
            wait_until(Path("fetched").exists)
            return None
        wait_until(lambda: job.board[0].metrics == {"note": "waiting"})
        found = job.board, job.fetch(0), job.fetch(1)
        Path("fetched").touch()
        with pytest.raises(ValueError, match="no member 2: the run has 2"):
            job.fetch(2)
        return found

    board, fetched, own = covey.map(train, [{"lr": 1}, {"lr": 3}], max_jobs=2)[1]
    rows = [(row.index, row.status, row.step, row.config) for row in board]
    assert rows == [(0, "running", 3, {"lr": 4}), (1, "running", 0, {"lr": 3})]
    assert (fetched.step, fetched.metrics, fetched.config) == (20, {"score": 20}, {"lr": 4})
    assert fetched.state["model"]["0.weight"] == 2
    assert own is None


@pytest.mark.slow
def test_states_that_nobody_asks_for_do_not_pile_up_or_fail_a_job(caplog):
    class OnlyLoads:
        def load_state_dict(self, state):
            raise AssertionError

    def train(index):
        covey.job().report({"loss": 0}, state={"model": nn.Linear(1, 1) if index else OnlyLoads()})
        return sum(len(names) for *_, names in os.walk("d/states"))

    assert max(covey.map(train, range(24), dir="d", max_jobs=1)) == 17
    assert "state is not published" in caplog.text


def test_pbt_without_state_copies_the_config_and_says_so(caplog):
    def train(config):
        return covey.job().report({"score": config["x"]})

    policy = pbt({"x": covey.integer(50, 200)})
    results = covey.map(train, [{"x": 100}, {"x": 0}], policy=policy, max_jobs=1)
    assert results == [False, True]
    assert 50 <= results.configs[1]["x"] <= 200
    assert caplog.text.count("can copy only the config") == 1


def scheduled_in_secret(config):
    state, _ = one_weight(config)
    torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    return {"score": 0}, state


@pytest.mark.parametrize(
    ("make", "space", "message"),
    [
        (
            lambda c: ({"scroe": 1, "loss": 2}, {}),
            RATES,
            '"score", but the first report has only: scroe, loss',
        ),
        (lambda c: ({"score": [1, 2]}, {}), RATES, "must be one number, not [1, 2]"),
        (
            lambda c: ({"score": 1}, {}),
            {"rate": RATES["lr"]},
            "a key of the job's item (lr, width)",
        ),
        (scheduled_in_secret, RATES, "has a scheduler, which must be given too"),
        (
            lambda c: ({"score": 1}, {"model": nn.Linear(1, c["width"])}),
            {"width": covey.integer(1, 4)},
            "with lr=0.1 width=2, model.weight is [2, 1], and not [1, 1] as with lr=0.1 width=1",
        ),
    ],
)
def test_a_mistake_fails_at_the_first_report(make, space, message):
    def train(config):
        metrics, state = make(config)
        covey.job().report(metrics, state=state)

    items = covey.grid(lr=[0.1], width=[1, 2])
    results = covey.map(train, items, policy=pbt(space), max_jobs=1, errors="return")
    assert results[1].message.startswith("ValueError")
    assert message in results[1].message
    assert results.reports[1] == []


@pytest.mark.slow
def test_a_script_under_the_command_resumes_and_is_stopped_at_its_report():
    code = """
        import covey, torch
        print("size 12", flush=True)
        state = {"model": torch.nn.Linear(1, 1)}
        for epoch in range(covey.job().resume(state), 5):
            covey.job().report({"loss": 1}, state=state)
            raise SystemExit(f"epoch {epoch}")
    """
    policy = ["--policy=early-stopping", "--minimize=loss", "--patience=1", "--retries=2"]
    rules = [r"--metric=size=size (\d+)", r"--metric=loss=loss (\d+)"]
    jobs = run(*policy, *rules, "--", *script(code))
    assert (states(jobs), logs(jobs)[0].count("epoch")) == (["stopped"], 2)


def test_pbt_needs_dicts_and_outside_a_job_the_board_is_its_own():
    with pytest.raises(TypeError, match=r"items\[0\] is a float"):
        covey.map(time.sleep, [0.1, 0.2], policy=pbt())
    job = covey.job()
    assert ([row.index for row in job.board], job.fetch(0), job.resume({})) == ([0], None, 0)


KILLED = """
import os, signal, covey, torch
os.environ["OWNER"] = str(os.getpid())

def train(config):
    job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    for step in range(job.resume({"model": model}), 6):
        model.weight.data += 1 + 0 * config["x"]
        if (job.index, step) == (2, 4) and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(int(os.environ["OWNER"]), signal.SIGKILL)
            signal.pause()
        job.report({"score": -job.index, "weight": model.weight.item()}, state={"model": model})

policy = covey.PBT({"x": covey.uniform(0, 1)}, metric="score", mode="max")
results = covey.map(train, [{"x": 0.5}] * 4, policy=policy, max_jobs=1, dir="d")
print([[report["weight"] for report in own] for own in results.reports] == [[1, 2, 3, 4, 5, 6]] * 4)
print([copy.step for copy in results.lineage if copy.member == 2])
"""


@pytest.mark.slow
def test_a_run_whose_owner_is_killed_goes_on_with_its_donors():
    line = script(KILLED)
    assert subprocess.run(line).returncode == -signal.SIGKILL
    wait_until(lambda: "running" not in states(ps("d")))
    assert output_of(line) == "True\n[1, 2, 3, 4, 5, 6]\n"


FIXTURE = """
def train(config):
    job, model = covey.job(), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    first = job.resume({"model": model})
    for step in range(first, 3):
        if (job.index, step) == (1, 2) and not first:
            raise ValueError("the fixture ends here")
        model.weight.data += config["x"]
        job.report({"score": model.weight.item()}, state={"model": model})
    return first, model.weight.item()
"""


def fixture_run():
    names = {"covey": covey, "torch": torch, "__name__": "fixture"}
    exec(FIXTURE, names)
    options = {"policy": pbt({"x": covey.uniform(0, 4)}, every=2), "max_jobs": 1, "seed": 0}
    return covey.map(names["train"], [{"x": 2.0}, {"x": 1.0}], dir="d", errors="return", **options)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_format_opens_and_resumes(version):
    shutil.copytree(Path(__file__).parents[1] / f"fixtures/run-{version}-python", "d")
    assert states(ps("d")) == ["done", "failed"]
    if sys.version_info[:2] != (3, 11):
        pytest.skip("a function is the same only under the Python that ran it")
    results = fixture_run()
    (copied,) = results.lineage
    assert (copied.step, copied.member, copied.donor) == (2, 1, 0)
    assert results == [(0, 6), (2, pytest.approx(4 + copied.config["x"]))]
    assert [report["score"] for report in results.reports[1][:2]] == [1, 2]
