"""`covey report`: the ranking, and its forms other than the page."""

import csv
import io
import json
import os
import re
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from fake_gpus import Card
from helpers import UNFRIENDLY, command, refusal, run, wait_until

FIXTURES = Path(__file__).parents[1] / "fixtures"


def reporting(*jobs, names=("acc", "loss"), options=(), status=0):
    """A job for each string of words, which it prints a line each; "fail" makes it fail."""
    Path("t.jsonl").write_text("".join(json.dumps({"say": job}) + "\n" for job in jobs))
    rules = [rf"--metric={name}=(?:^|,){name}:([^,]+)" for name in names]
    line = 'for word in $0; do test "$word" != fail || exit 3; echo "$word"; done'
    run(
        "--dir=d",
        "--table=t.jsonl",
        *rules,
        *options,
        "--",
        "sh",
        "-c",
        line,
        "{say}",
        status=status,
    )


def report(*options, folder="d"):
    text = command("report", folder, "--json", *options).stdout
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def order(*options):
    return [(member["job"], member["rank"]) for member in report(*options)["members"]]


def rows():
    return list(csv.DictReader(io.StringIO(command("report", "--csv", "d").stdout)))


def test_the_leaderboard_ranks_ties_alike_and_failures_and_nan_last():
    reporting("acc:0.5 acc:0.7", "acc:1 fail", "acc:nan", "acc:0.9", "acc:0.7", "", status=1)
    assert order() == [(3, 1), (0, 2), (4, 2), (1, None), (2, None), (5, None)]
    assert order("--minimize=acc")[:3] == [(0, 1), (4, 1), (3, 3)]
    lines = command("report", "d", "--top=2").stdout.splitlines()
    assert lines[0] == "6 jobs: 5 done, 1 failed. Ranked by the last acc, highest first."
    assert lines[2].split() == ["RANK", "JOB", "STATE", "STEP", "TIME", "acc", "say"]
    assert re.fullmatch(r"2 +0 +done +2 +[\d.m]+s +0.7 +acc:0.5 acc:0.7", lines[4])
    assert lines[5] == "and 4 more jobs"
    assert re.match("job 1 failed: .*3", lines[7])


@pytest.mark.parametrize(
    ("names", "metric", "mode"),
    [
        ("epoch loss", "loss", "min"),
        ("loss accuracy", "accuracy", "max"),
        ("train_acc test_acc valLoss", "valLoss", "min"),
        ("top1_error lr", "top1_error", "min"),
        ("step glossiness", "glossiness", "max"),
        ("neg_mse", "neg_mse", "max"),
    ],
)
def test_the_metric_and_its_direction_follow_from_the_names(names, metric, mode):
    reporting(",".join(f"{name}:1" for name in names.split()), names=names.split())
    assert report()["ranking"] == {"metric": metric, "mode": mode, "at": "last"}
    is_guess = metric in ("glossiness", "neg_mse")
    assert ("is a guess" in command("report", "d").stdout) == is_guess


def test_best_shows_the_other_metrics_as_they_were_then():
    reporting("acc:1,loss:5 acc:9,loss:4 acc:2,loss:3", "acc:3,loss:1")
    assert order() == [(1, 1), (0, 2)]
    best = report("--best")["members"][0]
    assert (best["job"], best["step"], best["metrics"]) == (0, 2, {"acc": 9, "loss": 4})
    assert best["curves"] == {"acc": [[1, 1], [2, 9], [3, 2]], "loss": [[1, 5], [2, 4], [3, 3]]}


def test_the_policy_says_what_is_best():
    policy = ["--policy=early-stopping", "--minimize=acc", "--patience=9"]
    reporting("acc:1,loss:0 acc:5", "acc:2,loss:1", options=policy)
    assert report()["ranking"] == {"metric": "acc", "mode": "min", "at": "best"}
    assert (order(), order("--last")) == ([(0, 1), (1, 2)], [(1, 1), (0, 2)])


def test_text_stays_text():
    Path("t.jsonl").write_text("".join(json.dumps({"=x": 1, "v": v}) + "\n" for v in UNFRIENDLY))
    line = ["sh", "-c", 'printf "m %s\\n" "$0"; exit 1', "{v}"]
    run("--dir=d", "--table=t.jsonl", "--metric=@m=m (.*)", "--", *line, status=1)
    for flags in ([], ["--csv"], ["--json"], ["--html"]):
        assert not re.search("[\0-\t\v-\x1f\x7f-\x9f]", command("report", "d", *flags).stdout)
    assert [member["config"]["v"] for member in report()["members"]] == UNFRIENDLY
    table = command("report", "d", "--csv").stdout
    for separator in ",;":
        for row in csv.reader(io.StringIO(table), delimiter=separator):
            assert not [cell for cell in row if re.match(' *"*[-=+@\uff1d]', cell)]
    assert [row["config.v"] for row in rows()][:2] == ["'=1+1", "'@SUM(A1)"]
    assert rows()[-1]["config.v"] == UNFRIENDLY[-1]


def test_numbers_stay_as_they_were_written():
    values = ["-1e-3", "+5", "12345678901234567890", "0.1"]
    run("--dir=d", f"--grid=v={','.join(values)}", r"--metric=loss=(\S+)", "--", "echo", "{v}")
    ranked = rows()
    assert [float(row["metrics.loss"]) for row in ranked] == sorted(map(float, values))
    assert sorted(row["config.v"] for row in ranked) == sorted(values)


def test_every_attempt_has_its_gpus_and_times(gpus):
    gpus.install(Card(), Card())
    run("--dir=d", "--gpus=2", "--retries=1", "--", "sh", "-c", "test -e x || ! touch x")
    ((first, second),) = [member["attempts"] for member in report()["members"]]
    assert first["gpus"] == second["gpus"] == [0, 1]
    assert first["started"] < first["ended"] <= second["started"] < second["ended"]
    assert rows()[0]["gpus"] == "0,1"


RECORDS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("run.db"))


@pytest.mark.parametrize("fixture", RECORDS)
def test_every_format_has_a_report_and_is_left_as_it_was(fixture):
    shutil.copytree(FIXTURES / fixture, "d")
    command("report", "d", "--csv", "a.csv", "--json", "a.json", "--html", "a.html")
    count = len(json.loads(command("ps", "--json", "d").stdout))
    assert len(json.loads(Path("a.json").read_text())["members"]) == len(rows()) == count
    assert Path("d/run.db").read_bytes() == (FIXTURES / fixture / "run.db").read_bytes()


def test_a_damaged_record_still_gives_json():
    reporting("acc:1", "acc:2")
    with closing(sqlite3.connect("d/run.db")) as record, record:
        record.execute("""UPDATE jobs SET config = '{"a": [' WHERE id = 0""")
        record.execute("""UPDATE reports SET value = '"x' WHERE job = 0""")
    assert [member["metrics"] for member in report()["members"]] == [{"acc": 2}, {"acc": '"x'}]


def test_a_file_is_replaced_whole_through_its_link_and_keeps_its_mode():
    reporting("acc:1")
    Path("old").touch(0o600)
    Path("link").symlink_to("old")
    assert "RANK" in command("report", "--csv", "link", "d").stdout
    assert Path("old").read_text().startswith("rank,job,")
    assert (Path("link").is_symlink(), stat.S_IMODE(os.stat("old").st_mode)) == (True, 0o600)
    assert "cannot write /dev/full: No space" in refusal("report", "d", "--csv=/dev/full")
    assert not list(Path().glob("*.part"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs the folder of a run"),
        (".", "it has no run.db"),
        ("d d", "is a second"),
        ("d --maximize=accuracy", 'no job has a number named "accuracy"; there is only: acc'),
        ("d --maximize=acc --minimize=acc", "give one of"),
        ("d --csv --json", "both go to standard output"),
        ("d --csv=a --html=a", "both go to a"),
        ("d --csv=", "--csv needs a value"),
        ("d --html=absent/a", "cannot write absent/a: No such file"),
        ("d --tensorboard=t.jsonl", "Not a directory"),
        ("d --top=0", "--top must be"),
        ("d --follow", "needs a file"),
    ],
)
def test_a_refusal_names_the_cause(arguments, message):
    reporting("acc:1")
    assert message in refusal("report", *arguments.split())


@pytest.mark.slow
def test_tensorboard_follows_a_run_and_forgets_an_attempt_that_failed(start):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def curve():
        reader.Reload()
        has_any = "acc" in reader.Tags()["scalars"]
        return [(event.step, event.value) for event in reader.Scalars("acc")] if has_any else []

    line = """wait_for() { while test ! -e $1; do sleep 0.05; done; }
        test -e again && { echo acc 5; exit; }; echo acc 1; wait_for next; echo acc -2.5
        wait_for again; exit 1"""
    start("run", "--dir=d", "--retries=1", r"--metric=acc=acc (\S+)", "--grid=x=a/b", "--",
          "sh", "-c", line, "{x}")  # fmt: skip
    wait_until(Path("d/logs/0.log").exists)
    follower = start("report", "d", "--tensorboard=tb", "--follow")
    (folder,) = wait_until(lambda: list(Path().glob("tb/*")))
    assert folder.name == "job-0_x=a_b"
    reader = EventAccumulator(str(folder))
    wait_until(lambda: curve() == [(1, 1)])
    Path("next").touch()
    wait_until(lambda: curve() == [(1, 1), (2, -2.5)])
    assert len(list(folder.iterdir())) == 1
    Path("again").touch()
    assert follower.wait() == 0
    assert curve() == [(1, 5)]
