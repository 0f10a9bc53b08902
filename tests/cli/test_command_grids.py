"""How --grid reads its values, and what becomes of empty ones."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from helpers import command, logs, refusal, run

SHOW = ["--", "printf", "[%s]"]


def dry_run(values):
    result = command("run", "--dry-run", "--json", f"--grid=v={values}", "--", "x", "v={v}")
    return [job["config"]["v"] for job in json.loads(result.stdout)], result.stderr


@pytest.mark.parametrize(
    "values",
    [
        ["[64,64]", "[128]", "[]"],
        ["[[1,2],[3]]", "(1,2)", "{a:1,b:[2,3]}", "f(x,y)z"],
        ['{"a]": "\\",}", "b": 1}', "['(', 'x']", "c"],
        ['"a,b"', "'c,d'", "name='e,f'"],
        ["it's", "that's", "'80s", "'90s", '5"', '6"'],
        ["[0,1)", "[1,2)"],
        [":)", "a]", "\\[", "b"],
        ["orange(5)", "range", "[range(1,2)]", "'range(2)'"],
    ],
)
def test_only_commas_between_values_split_them(values):
    assert dry_run(",".join(values)) == (values, "")


def test_escaped_commas_are_commas_within_brackets_too():
    assert dry_run(r"[64\,64],[1\,2,3],a\,b")[0] == ["[64,64]", "[1,2,3]", "a,b"]


def test_an_open_bracket_is_text():
    values, said = dry_run("[64,64,[1,2]")
    assert values == ["[64", "64", "[1,2]"]
    assert "a bracket in the values of {v} is never closed" in said


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("range(5)", "0 1 2 3 4"),
        ("7,range(2), range( 3, 5 ) ,x", "7 0 1 3 4 x"),
        ("range(3,-4,-3)", "3 0 -3"),
        ("range(0,0.5,0.1)", "0.0 0.1 0.2 0.3 0.4"),
        ("range(-.5,1.01,0.75)", "-0.5 0.25 1.0"),
        ("range(1e-4,3e-4,1E-4)", "0.0001 0.0002"),
        ("range(1e3,2.5e3,1e3)", "1000 2000"),
        ("range(999999999999999997,999999999999999999)", "999999999999999997 999999999999999998"),
    ],
)
def test_ranges(written, values):
    assert dry_run(written) == (values.split(), "")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        *(
            (bad, "but a range is range(STOP) or")
            for bad in (
                "range()",
                "range(n)",
                "range(5",
                "range(1,2,3,4)",
                "range(2)x",
                "range(1e)",
            )
        ),
        ("range(0)", "has no values"),
        ("range(5,1)", "has no values"),
        ("range(1,5,0)", "step is zero"),
        ("range(1e12)", "makes 1000000000000 jobs, and the limit is 1000000"),
        ("range(1e99999999999999999999)", "over 18 digits"),
        ("range(0,1,1e-30)", "over 18 digits"),
    ],
)
def test_bad_ranges(written, message):
    assert message in refusal("run", f"--grid=v={written}", "--", "x", "{v}")


def test_a_flag_can_be_swept():
    result = command("run", "--dry-run", "--grid=f=--amp,", "--", "x", "{f}", "", "-a{f}", "{f}{f}")
    assert result.stdout == "x --amp '' -a--amp --amp--amp\nx '' -a ''\n"
    assert not result.stderr
    assert logs(run("--grid=f=--amp,", *SHOW, "a", "{f}", "b")) == ["[a][--amp][b]", "[a][b]"]
    assert "the command of job 1 is empty" in refusal("run", "--grid=p=x,", "--", "{p}")


def test_an_option_that_loses_its_value_is_mentioned():
    Path("table").write_text("tag,n\n,1\n-2,2\n")
    result = command("run", "--dry-run", "--table=table", "--", "x", "--tag", "{tag}", "{n}")
    assert result.stdout == "x --tag 1\nx --tag -2 2\n"
    assert "where {tag} is empty, --tag gets no value; --tag={tag} gives it" in result.stderr


def test_a_job_with_an_empty_argument_is_another_job_except_in_an_older_run():
    script = ["--", "sh", "-c", "echo $# >> ran", "sh"]
    run("--dir=new", *script, "")
    run("--dir=new", "--grid=v=,", *script, "{v}")
    assert Path("ran").read_text().split() == ["1", "0", "0"]
    Path("ran").unlink()
    run("--dir=old", *script, "")
    with contextlib.closing(sqlite3.connect("old/run.db")) as database, database:
        database.execute("UPDATE run SET relative_paths = 0")
    run("--dir=old", "--grid=v=a,", *script, "{v}")
    assert Path("ran").read_text().split() == ["1", "1"]
