"""How arguments, grids, tables and lists become jobs."""

import json
import shlex
from pathlib import Path

import pytest

from helpers import command, logs, numbers, refusal, run, states

SHOW = ["--", "printf", "[%s]"]


def planned(*arguments, **options):
    jobs = json.loads(command("run", "--dry-run", "--json", *arguments, **options).stdout)
    return [shlex.split(job["command"]) for job in jobs]


def rows(content):
    Path("table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [words[1:] for words in planned("--table", "table", "--", "x", "{lr}", "{name}")]


def test_a_grid_is_every_combination_with_the_last_fastest():
    jobs = run("--grid", "a=1,2", "--grid", "b=x,y\\,z,", *SHOW, "{a}", "{b}")
    assert logs(jobs) == ["[1][x]", "[1][y,z]", "[1]", "[2][x]", "[2][y,z]", "[2]"]
    assert jobs[1]["config"] == {"a": "1", "b": "y,z"}


@pytest.mark.parametrize(
    "value",
    ["a b", "$(touch x)", "`touch x`; y", "it's", '"', "*", "{v}", "{seed}", "1e-3", "007", "é\n"],
)
def test_a_value_stays_text(value):
    assert logs(run(f"--grid=v={value}", *SHOW, "{v}")) == [f"[{value}]"]
    assert planned(f"--grid=v={value}", "--", "x", "{v}") == [["x", value]]
    assert not Path("x").exists()


def test_only_known_names_are_replaced():
    words = ['{"lr": {lr}}', "${lr}", "${HOME}", "{}", "{other}", "{{lr}}", "{lr", ""]
    result = command("run", "--print", "--grid", "lr=1", *SHOW, *words)
    assert result.stdout == '[{"lr": 1}][${lr}][${HOME}][{}][{other}][{1}][{lr][]'
    assert "{other} is in no --grid or --table" in result.stderr


def test_the_built_in_names():
    jobs = run(numbers(2), "--max-jobs=2", "--", "echo", "{index}", "{seed}", "{dir}", "{port}")
    seen = [log.split() for log in logs(jobs)]
    for job, (index, seed, folder, _) in zip(jobs, seen, strict=True):
        assert (int(index), int(seed)) == (job["index"], job["seed"])
        assert Path(folder) == Path(job["dir"]).absolute()
        assert Path(folder).is_dir()
    assert seen[0][3] != seen[1][3]
    assert logs(run("--grid", "seed=7", *SHOW, "{seed}")) == ["[7]"]


def test_lines_are_shell_commands():
    Path("list").write_bytes(
        b"\xef\xbb\xbf# a comment\\\r\n\r\necho a | tr a b\r\n  echo {index} \\\r\n more  \r\n"
        b"echo {dir} \"{dir}\" '{dir}'"
    )
    jobs = run("--file", "list", "--dir", "it's a $run")
    folder = Path("it's a $run/jobs/2").absolute()
    assert logs(jobs) == ["b\n", "1 more\n", f"{folder} {folder} {folder}\n"]


@pytest.mark.parametrize("source", [["--file", "-"], ["-"]])
def test_jobs_cannot_eat_the_list(source):
    jobs = run("--max-jobs=1", *source, input="cat; echo 1\ncat; echo 2\necho 3\n")
    assert logs(jobs) == ["1\n", "2\n", "3\n"]


PLAIN = "lr,name\n0.10,a b\n1e-3,é\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-16"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("\n", "\n\n,\n"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Sweep of May, second try, by lr\n\n" + PLAIN,
        "| lr | name |\n|---|:--|\n| 0.10 | a b |\n| 1e-3 | é |\n",
        PLAIN + "# tried, too slow\n",
        '"lr","name"\n"0.10","a b"\n"1e-3","é"\n',
        ",name,lr\n0,a b,0.10\n1,é,1e-3\n",
        "lr,name\n0.10,a b\n# skipped\n\ufefflr,name\n1e-3,é\n",
        '{"lr": 0.10, "name": "a b"}\n\n{"name":"\\u00e9","x":[1,{"y":"}"}],"lr":1e-3}\r\n',
    ],
)
def test_tables_as_people_save_them(content):
    assert rows(content) == [["0.10", "a b"], ["1e-3", "é"]]


def test_cells_keep_whatever_they_hold():
    assert rows('lr,name\n" 1,""2""\n3", x;y \n,z\n') == [[' 1,"2"\n3', " x;y "], ["z"]]
    assert rows('{"lr": -Infinity, "name": NaN}') == [["-Infinity", "NaN"]]
    assert rows('{"lr": {"a": [1, 2]}, "name": true}') == [['{"a": [1, 2]}', "true"]]


@pytest.mark.parametrize("value", ["-0", "1E+5", "1e999", "9" * 30, '[1,2 ,{"k":1,"k":0.50}]'])
def test_json_values_are_not_rewritten(value):
    assert rows(f'{{"lr": {value} , "name":{value}}}') == [[value, value]]


def test_json_escapes_give_their_characters():
    name = "\U0001f600 \U0001d800 \U0002d801 \ufffd \\u0000 \\ud800"
    assert rows(json.dumps({"lr": 1, "name": name})) == [["1", name]]


def test_a_list_of_commands_in_another_encoding_is_refused():
    Path("list").write_bytes("true\necho é\n".encode("cp1252"))
    assert "line 2 is not UTF-8" in refusal("run", "--file", "list")


def test_a_table_crosses_with_a_grid():
    found = planned("--table=-", "--grid=s=1,2", "--", "x", "{a b}{s}", input="a b\np\nq\n")
    assert found == [["x", "p1"], ["x", "p2"], ["x", "q1"], ["x", "q2"]]


def test_what_was_assumed_is_said():
    said = command(
        "run", "--dry-run", "--table=-", "--", "x", "{lr}", input="T\nlr;n\n0,1;a\n;35\n#1;b"
    )
    assert "line 4 has nothing for {lr}" in said.stderr
    assert "line 5 is a job; a space after its #" in said.stderr
    assert "line 2 is the header" in said.stderr
    assert 'line 3: "0,1" goes to the job as it is' in said.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("lr,name\n", "a header and no rows"),
        ("lr,name\n0,1,a\n", "line 2 has 3 values, but the header has 2 names"),
        ("lr,name\n1,a\n\nTotal\n", "line 4 has 1 value, but"),
        ('lr,name\n1,"a\n2,b\n', "line 2 has a quote that is not closed"),
        ("lr,name,lr\n1,a,2\n", 'two columns are named "lr"'),
        ("LR;Name\n1;a\n", "uses none of its columns, which seem to be {LR} {Name}"),
        ("lr,name\n1,a\nname,lr\nb,2", "line 3 is a second header"),
        ('{"lr": "\\ud800"}', "half a character"),
        ("lr,Name\n1,a\n", "has {name}, but the values are named {Name}"),
        ("lr,name\n1,é\n".encode("cp1252"), "line 2 is not UTF-8"),
        (PLAIN.encode("utf-16")[:-1], "line 3 is not UTF-16"),
        ('{"lr": "\\udc80"}', "half a character"),
        ('{"lr": 1,}', "line 1 is not a whole JSON object"),
        ('{"lr": 1} {"lr": 2}', "line 1 is not a whole JSON object"),
        (b"PK\3\4\0", "workbook"),
        ("lr,name\n1,\0\n", "line 2 has a zero byte"),
        ('{"lr": 1, "name": 2}\n{"lr": 1}\n', 'line 2 has no "name"'),
        ('{"lr": 1, "lr": 2}\n', 'line 1 has "lr" twice'),
        ('{"lr": "\\u0000"}\n', "line 1 has \\u0000"),
        ('[{"lr": 1},\n{"lr": 2}]', "line 1 is not a whole JSON object"),
        ('Title\n{"lr": 1}\n', "line 1 is not a whole JSON object"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_by_line(content, message):
    Path("table").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in refusal("run", "--table", "table", "--", "x", "{lr}", "{name}")
    assert not Path("covey-runs").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to run"),
        ("--gpu 1 -- x", "--gpu is not an option"),
        ("--gpus -- x", "--gpus needs a value"),
        ("--gpus 0.5 -- x", "to share a GPU"),
        ("--gpu-memory 3 -- x", "give a unit"),
        ("--gpu_memory=lots -- x", "--gpu-memory must be a size"),
        ("--timeout 1:30 -- x", "--timeout must be a time"),
        ("--max-jobs 0 -- x", "--max-jobs must be a whole number from 1"),
        ("--cpus 60000 -- x", "a job needs 60000 cores, but this process may use only"),
        ("--gpus 1 -- x", "but 0 GPUs are visible"),
        ("--grid lr -- x", "must be NAME=VALUE"),
        ("--grid a=1 --grid a=2 -- x", "names a twice"),
        ("--grid a=1, 2 -- x", '"2" stands before --'),
        ("--metric 'a=(' -- x", "has a bad pattern"),
        ("--file missing", "missing: No such file"),
        ("--file a -- x", "goes without"),
        ("--dir a --dir b -- x", "only once"),
        ("--dir /dev/null/a -- x", "cannot make the folder"),
    ],
)
def test_bad_arguments_are_refused(line, message):
    assert message in refusal("run", *shlex.split(line))
    assert not Path("covey-runs").exists()


def test_the_limits():
    longest = ": " + "x" * 99_998
    assert states(run("-", input=longest)) == ["done"]
    too_long = refusal("run", "-", input=f"touch ran\n{longest}x")
    assert "line 2 has 100001 bytes, and the limit is 100000" in too_long
    assert "over 1000000 commands" in refusal("run", "-", input=":\n" * 1_000_001)
    grid = [numbers(1001), numbers(1000).replace("i=", "j=")]
    assert "makes 1001000 jobs, and the limit is 1000000" in refusal("run", *grid, "--", "x")
    assert "over the limit" in refusal("run", f"--grid=a={longest}", "--", "x", "{a}{a}")
    assert not Path("ran").exists()


def test_a_dry_run_prints_and_does_nothing():
    result = command("run", "--dry-run", "--dir=d", "--grid=a=x y,z", "--", "touch", "{a}", "{dir}")
    assert result.stdout == "touch 'x y' {dir}\ntouch z {dir}\n"
    assert sorted(path.name for path in Path().iterdir()) == ["tmp"]


@pytest.mark.parametrize("name", ["run", "devices", "ps", "logs", "cancel"])
def test_help(name):
    assert f"\n  {name} " in command("--help").stdout
    text = command(name, "--help").stdout
    assert text.startswith(f"Usage: covey {name}")
    assert max(map(len, text.splitlines())) <= 100
