"""Jobs that differ only in a seed are ranked by their mean."""

import csv
import io
import json
import math
import re
import shutil
import sqlite3
import statistics
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from helpers import UNFRIENDLY, command, refusal, run

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ("acc", "loss", "step", "epoch")


def sweep(*jobs):
    """A job is its settings, and words that it prints a line each. "fail" makes it fail."""
    Path("t.jsonl").write_text("".join(json.dumps(settings) + "\n" for settings, _ in jobs))
    for index, (_, words) in enumerate(jobs):
        Path(f"{index}.txt").write_text(str(words) if ":" in str(words) else f"acc:{words}")
    rules = [rf"--metric={name}=(?:^|,){name}:([^,]+)" for name in NAMES]
    line = "for word in $(cat {index}.txt); do test $word != fail || exit 3; echo $word; done"
    status = int(any("fail" in str(words) for _, words in jobs))
    used = f"{{{list(jobs[0][0])[-1]}}}"
    run("--dir=d", "--table=t.jsonl", *rules, "--", "sh", "-c", line, used, status=status)


def seeds(**scores):
    """For each value of x, a job for each seed."""
    return [({"x": x, "seed": i}, own) for x, all in scores.items() for i, own in enumerate(all)]


def report(*options):
    text = command("report", "d", "--json", *options).stdout
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def groups(*options):
    return sorted(group["members"] for group in report(*options)["groups"])


def ranking(*options):
    found = report(*options)["groups"]
    return [(g["rank"], g["config"]["x"], *g["metrics"]["acc"].values()) for g in found]


def lines(*options):
    return [" ".join(line.split()) for line in command("report", "d", *options).stdout.splitlines()]


def test_a_lucky_seed_does_not_win_and_every_form_says_so():
    sweep(*seeds(lucky=[9, 1, 2], steady=[4, 5, 6], lone=[3]))
    assert ranking() == [
        (1, "steady", 5, 1, 3),
        (2, "lucky", 4, 19**0.5, 3),
        (3, "lone", 3, None, 1),
    ]
    assert lines() == [
        "7 jobs in 3 groups: 7 done. Ranked by the mean over seed of acc, highest first.",
        "",
        "RANK COUNT STATE STEP acc x JOBS",
        "1 3 done 1 5.000 ± 1.000 steady 3-5",
        "2 3 done 1 4.000 ± 4.359 lucky 0-2",
        "3 1 done 1 3 lone 6",
    ]
    assert lines("--top=1")[-1] == "and 2 more groups"
    rows = list(csv.DictReader(io.StringIO(command("report", "d", "--csv").stdout)))
    names = ["job", "group", "group_rank", "group_size", "mean.acc", "std.acc", "count.acc"]
    assert [rows[1][name] for name in names] == ["5", "1", "1", "3", "5", "1", "3"]
    assert (len(rows), rows[4]["job"], rows[4]["std.acc"]) == (7, "6", "")


def test_groups_only_add_to_the_exports():
    sweep(*seeds(a=[9, 1], b=[6, 7]))
    grouped, plain = report(), report("--ungrouped")
    assert (grouped["over"], plain["over"], plain["groups"]) == (["seed"], [], [])
    assert [member.pop("group") for member in grouped["members"]] == [0, 1, 1, 0]
    assert grouped["members"] == plain["members"]
    tables = [command("report", "d", "--csv", *flag).stdout for flag in ([], ["--ungrouped"])]
    assert all(map(str.startswith, *(table.splitlines() for table in tables)))
    assert lines("--ungrouped")[0] == "4 jobs: 4 done. Ranked by acc, highest first."


def test_version_1_of_the_json_holds_what_it_held():
    shutil.copytree(FIXTURES / "run-4-python", "d")
    stored, made = json.loads((FIXTURES / "report-v1.json").read_text()), report()
    assert {key: made[key] for key in stored} == stored


def test_a_group_that_lost_a_job_cannot_win_by_the_rest():
    lost = seeds(nan=[9, "nan"], inf=[8, "inf"], crash=[7, "acc:1 fail"], none=["nan", "fail"])
    sweep(*lost, *seeds(whole=[1, 1], tied=[1, 1]))
    assert ranking() == [
        (1, "whole", 1, 0, 2),
        (1, "tied", 1, 0, 2),
        (3, "nan", 9, None, 1),
        (4, "inf", 8, None, 1),
        (5, "crash", 7, None, 1),
        (None, "none", None, None, 0),
    ]
    assert "5 1/2 1 done, 1 failed 1 7 crash 4-5" in lines()
    assert "3 1/2 done (1 without a score) 1 9 nan 0-1" in lines()
    assert re.search(
        "^4 groups have a job that failed.* come last", "\n".join(lines()), re.MULTILINE
    )


def test_stopped_jobs_count_and_unfinished_ones_only_until_one_has_ended():
    sweep(*seeds(stopped=["acc:0 acc:4", 2], partial=[8, 1], early=[5, 7]))
    with closing(sqlite3.connect("d/run.db")) as record, record:
        record.execute("UPDATE jobs SET state = 'stopped' WHERE id = 1")
        record.execute("UPDATE jobs SET state = 'running' WHERE id > 2")
    assert [(x, mean, count) for _, x, mean, _, count in ranking()] == [
        ("stopped", 3, 2),
        ("partial", 8, 1),
        ("early", 6, 2),
    ]
    assert lines()[3].startswith("1 2 1 done, 1 stopped 1-2 ")


def test_best_is_the_mean_of_each_jobs_best():
    sweep(*seeds(a=["acc:8,loss:1 acc:0,loss:9", "acc:0,loss:9 acc:8,loss:3"], b=[5, 5]))
    assert [x for _, x, *_ in ranking()] == ["b", "a"]
    best = report("--best")["groups"][0]["metrics"]
    assert (best["acc"]["mean"], best["loss"]["mean"]) == (8, 2)
    assert "the mean over seed of each job's best acc" in lines("--best")[0]


def test_a_metric_that_some_jobs_lack_has_its_own_count():
    sweep(*seeds(a=["acc:1,loss:2", "acc:1,loss:nan", "acc:1"], b=[0]))
    assert report()["groups"][0]["metrics"]["loss"] == {"mean": 2, "std": None, "count": 1}
    assert lines()[3] == "1 3 done 1 1 ± 0 2 (of 1) a 0-2"


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([1e9 + 0.1, 1e9 + 0.3, 1e9 + 0.5], "1000000000.30 ± 0.20"),
        ([0.1] * 3, "0.1 ± 0"),
        ([1e300, -1e300, 3e300], "1e+300 ± 2e+300"),
        ([1e-200, 2e-200, 3e-200], "2e-200 ± 1e-200"),
    ],
)
def test_the_spread_loses_no_digits(values, shown):
    sweep(*seeds(a=values))
    ((_, _, mean, std, _),) = ranking()
    assert mean == statistics.mean(values)
    assert math.isclose(std, statistics.stdev(map(Decimal, values)), rel_tol=1e-9)
    assert shown in lines()[3]


def test_curves_are_averaged_at_equal_steps_and_never_extended():
    long = "step:10,acc:1 step:20,acc:2 step:30,acc:nan step:40,acc:4 step:50,acc:5"
    sweep(*seeds(a=[long, "step:5,acc:0 step:45,acc:8", "step:10,acc:99 fail"]))
    (group,) = report()["groups"]
    assert group["curves"] == {
        "acc": [
            [5, 0, None, 1],
            [10, 1, 0, 2],
            [20, 2.5, 0.5**0.5, 2],
            [30, 5, None, 1],
            [40, 5.5, 4.5**0.5, 2],
            [50, 5, None, 1],
        ]
    }


@pytest.mark.parametrize(
    ("names", "rows", "expected"),
    [
        ("lr seed", ["0.001 1", "1e-3 2", "1.0E-03 3", "0.01 1"], [[0, 1, 2], [3]]),
        ("v seed", ["3.1 1", "3.1 2", "3.10 1", "3.10 2", "3.10 3"], [[0, 1], [2, 3, 4]]),
        ("mask seed", ["0110 1", "110 2", "110 3"], [[0], [1, 2]]),
        ("id seed", [f"{10**20} 1", f"{10**20 + 1} 2", f"{10**20} 3"], [[0, 2], [1]]),
        ("x seed", ["a 1", "a 1", "a 2", "a 2"], [[0, 2], [1, 3]]),
        ("x trainer.seed Fold", ["a 1 1", "a 1 2", "a 2 1", "b 1 1"], [[0, 1, 2], [3]]),
        ("x reseed", ["a 1", "a 2"], []),
        ("x seed", ["a 1", "b 1"], []),
        ("x seed", ["a 1", "b 2"], []),
        ("to seed", ["r/0.1/1 1", "r/0.1/2 2", "r/1/1 1", "r/1/2 2"], [[0, 1], [2, 3]]),
        ("name seed", ["vit-s1 1", "vit-s2 2", "net18-s3 3", "net18-s4 4"], [[0, 1], [2, 3]]),
        ("csv fold seed", ["fold01_s1.csv 1 1", "fold02_s1.csv 2 1"], [[0, 1]]),
        ("data_seed seed", ["1 1", "2 2"], [[0, 1]]),
        ("depth seed", ["1 1", "2 2"], []),
        ("model_name seed", ["mlp1 1", "mlp2 2"], []),
    ],
)
def test_which_jobs_are_repeats(names, rows, expected):
    sweep(*((dict(zip(names.split(), row.split(), strict=True)), 1) for row in rows))
    assert groups() == expected


def test_a_number_that_was_typed_after_a_space_is_that_number():
    sweep(({"lr": "0.001", "seed": 1}, 1), ({"lr": " 1e-3", "seed": 2}, 1))
    assert groups() == [[0, 1]]


def test_a_path_shows_where_it_holds_the_seed():
    sweep(*(({"out": f"runs/{x}-{seed}", "seed": seed}, 1) for x in "ab" for seed in (1, 2)))
    assert [g["config"] for g in report()["groups"]] == [
        {"out": f"runs/{x}-{{seed}}"} for x in "ab"
    ]


def test_over_names_one_setting_or_several():
    rows = [(1, 1, 1), (1, 2, 1), (2, 1, 1), (2, 1, 2)]
    sweep(*((dict(zip(("a,b", "data.split", "seed"), row, strict=True)), 1) for row in rows))
    assert groups() == [[0], [1], [2, 3]]
    assert groups("--over=split") == [[0, 1], [2], [3]]
    assert groups("--over=seed,data.split") == groups("--over=seed", "--over=split")
    assert groups("--over=seed,data.split") == [[0, 1], [2, 3]]
    assert groups(r"--over=a\,b") == [[0, 2], [1], [3]]
    for flags, message in {
        "--over=seed,sede": 'a setting named "sede"; there is only: a,b, data.split, seed',
        "--over=acc": 'no job has a setting named "acc"',
        "--over=seed,": "--over needs the name of a setting",
        "--over=seed --ungrouped": "give one of --over and --ungrouped",
    }.items():
        assert message in refusal("report", "d", *flags.split())


def test_it_says_when_no_jobs_are_repeats():
    sweep(({"x": "a", "seed": 1}, 1), ({"x": "b", "seed": 2}, 2))
    assert lines()[-1] == "No two jobs differ only in seed; --over can name more settings."
    assert groups("--over=seed") == [[0], [1]]


def test_a_seed_that_is_the_only_setting_shows_the_mean_and_the_jobs():
    sweep(({"seed": 7}, 1), ({"seed": 8}, 3))
    shown = lines()
    assert shown[3] == "1 2 done 1 2.000 ± 1.414 0-1"
    assert [line.split()[-2:] for line in shown[5:]] == [["acc", "seed"], ["3", "8"], ["1", "7"]]


def test_text_stays_text():
    sweep(*(({"v": v, "seed": seed}, 1) for v in UNFRIENDLY for seed in (1001, 1002)))
    assert [group["config"]["v"] for group in report()["groups"]] == UNFRIENDLY
    assert "\033" not in command("report", "d").stdout


@pytest.mark.parametrize(
    ("words", "axis", "steps"),
    [
        ("epoch:5,acc:1 epoch:10,acc:2", "epoch", [5, 10]),
        ("epoch:0.5,acc:1 epoch:1,acc:2", "epoch", [0.5, 1]),
        ("epoch:1,step:100,acc:1 epoch:2,step:200,acc:2", "step", [100, 200]),
        ("step:90 epoch:1,acc:1 step:180 epoch:2,acc:2", "epoch", [1, 2]),
        ("epoch:3 acc:1 epoch:6 acc:2", "epoch", [3, 6]),
        ("acc:1 epoch:3 acc:2 epoch:6", "epoch", [3, 6]),
        ("acc:0 epoch:3,acc:1 epoch:6,acc:2", "epoch", [0, 3, 6]),
        ("epoch:1 step:7 step:9 acc:1 epoch:2 step:7 step:9 acc:2", "epoch", [1, 2]),
        ("step:7,acc:1 step:9,acc:2 step:7,acc:3", "report", [1, 2, 3]),
        ("epoch:1 acc:1 acc:1 acc:1 epoch:2 acc:2 acc:2", "step", [1, 2, 3, 4, 5]),
    ],
)
def test_a_metric_named_step_or_epoch_is_the_axis(words, axis, steps):
    sweep(({"x": 1}, words))
    made = report()
    (member,) = made["members"]
    assert (made["axes"]["acc"], member["step"]) == (axis, steps[-1])
    assert [step for step, _ in member["curves"]["acc"]] == steps
    assert lines()[2].split()[3] == axis.upper()


def test_the_axis_ranks_only_if_it_is_asked_to():
    sweep(({"x": 1}, "epoch:1 epoch:2"), ({"x": 2}, "epoch:1"))
    assert report()["ranking"] is None
    assert [member["job"] for member in report("--minimize=epoch")["members"]] == [1, 0]
