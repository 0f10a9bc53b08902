"""The manual's code, signatures, messages and links. tests/backends runs what needs a cluster."""

import functools
import inspect
import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import covey
from fake_gpus import Card
from helpers import ps, run, states
from manual import PAGES, ROOT, blocks, needs_cluster, recipes_names

TRAIN = """
import os, sys
rank, cards = os.getenv("RANK"), os.environ["CUDA_VISIBLE_DEVICES"]
sys.stdout.write(f"val loss: 0.5, accuracy 0.9 {rank} {cards}\\n")
"""
# These build covey or add to it, which the tests of packaging and of ops do.
NOT_RUN = ("make demo", "cmake -S", "@translates", "Fleet(models, optimizers=None")


@pytest.fixture
def follow(gpus, monkeypatch):
    """Does as a page says. Its commands see four cards, and its Python none."""
    gpus.install(*[Card()] * 4)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    shell = dict(os.environ)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("train.py").write_text(TRAIN)
    # Otherwise each call would draw a seed, and now and then a job would miss its mark.
    monkeypatch.setattr(covey, "map", functools.partial(covey.map, seed=0))

    def follow_page(page, **names):
        names["__name__"] = "__main__"
        for language, code in blocks(page):
            if language == "sh" and not code.startswith(NOT_RUN):
                subprocess.run(["sh", "-ec", code], env=shell, check=True)
            elif language == "python" and not (code.startswith(NOT_RUN) or needs_cluster(code)):
                exec(code, names)
        return names

    return follow_page


def test_every_page_with_code_has_a_test():
    runnable = {
        page
        for page in PAGES
        for language, code in blocks(page)
        if language and not (code.startswith(NOT_RUN) or needs_cluster(code))
    }
    tested = re.findall(r'follow\(\s*"([\w-]+)"', Path(__file__).read_text())
    assert runnable == {*tested, "gpus", "hydra"}  # which the tests of those areas run


@pytest.mark.slow
def test_the_readme(follow):
    names = follow("README")
    assert [len(reports) for reports in names["losses"].reports] == [100] * 4
    assert max(names["losses"]) < 1.4
    assert names["fleet"].engines == ["native"] * 20
    assert names["solvers"].engines == ["native"] * 8
    assert (1 + names["solvers"].predict(torch.ones(1, 1)) - 0.3679).abs().max() < 0.02
    assert names["tuning"].engines == ["native"] * 3
    assert names["tuning"].evaluate(names["data"])["accuracy"].max() == 1
    assert (names["history"].loss[-1] < names["history"].loss[0]).all()
    assert states(ps("runs/a")) == ["done"] * 6
    assert [job["metrics"] for job in ps("runs/a")] == [{"loss": 0.5}] * 6


@pytest.mark.slow
def test_the_recipes(follow):
    names = follow("recipes")
    assert names["fleet"].engines == ["native"] * 20
    assert names["accuracy"].min() > 0.8
    assert [len(weights["0.bias"]) for weights in names["weights"]] == [*range(16, 176, 16)] * 5
    assert any(isinstance(trial, covey.Stopped) for trial in names["trials"])
    assert "accuracy" in Path("search.html").read_text()
    assert names["evolved"].lineage
    assert names["history"].lineage
    assert torch.allclose(names["second"], names["pair"][1:].predict(names["x"])[0])
    assert names["first"].shape == (1000, 4)
    pair = [Path(job["log"]).read_text() for job in ps("runs/pair")]
    ranks = sorted(sorted(re.findall(r"accuracy 0\.9 (.*)", log)) for log in pair)
    assert ranks == [["0 0,1", "1 0,1"], ["0 2,3", "1 2,3"]]


@pytest.mark.slow
def test_coming_from_other_tools(follow):
    names = follow("coming-from", **recipes_names())
    assert names["devices"] == [torch.device("cpu")] * 4
    assert names["search"].best_params_ == {"C": 1}
    assert names["losses"].max() < 0.5


@pytest.mark.slow
def test_the_estimators(follow):
    names = follow("sklearn")
    assert names["search"].score(names["X_test"], names["y_test"]) > 0.9
    assert names["alcohol"].engines_.tolist() == [["native"] * 3] * 4


def test_reports(follow):
    run("--dir=runs/a", "--grid=i=3,1,2", r"--metric=loss=\d", "--", "echo", "{i}")
    follow("reports", **recipes_names())
    assert [job["job"] for job in json.loads(Path("a.json").read_text())["members"]] == [1, 2, 0]
    assert len(Path("fleet.csv").read_text().splitlines()) == 21


def test_the_command(follow):
    Path("runs.csv").write_text("lr\n0.1\n0.2\n")
    Path("commands.txt").write_text("echo one\necho two\necho three\n")
    follow("command")
    runs = [ps(folder) for folder in (Path("runs/a"), *Path("covey-runs").iterdir())]
    assert sorted(map(len, runs)) == [2, 3, 4, 6]
    assert {"loss", "acc"} == {name for jobs in runs for job in jobs for name in job["metrics"]}


@pytest.mark.slow
def test_jobs(follow, monkeypatch):
    Path("config.py").write_text("LR, OPTIONS = 0.1, {'layers': []}")
    monkeypatch.syspath_prepend(Path.cwd())
    given = {"dataset": (torch.ones(3),), "train": operator.itemgetter("lr"), "items": [{"lr": 1}]}
    names = follow("jobs", **given)
    del sys.modules["config"]  # or later tests' jobs would be sent its changes
    assert abs(names["means"][-1]) < 0.05
    assert names["future"].result() == 0.1


def test_fleets_and_their_tracing(follow):
    names = follow("fleets")
    assert names["history"].loss[-1].argsort().tolist() == [2, 1, 0]
    assert re.search(r"members 0-63: native.* 9\d% of its work", names["probing"].explain())
    assert follow("tracing", **names)["fleet"].engines == ["native"]


@pytest.mark.slow
def test_steps(follow):
    names = follow("steps")
    gap = (names["history"].training["mean"][-1] - torch.tensor([2, -1])).norm(dim=1)
    assert gap.min() < 0.5
    assert names["tuned"].lineage
    assert int(names["averages"][0].n_averaged) == 4
    assert names["fleet"].engines + names["averaging"].engines == ["native"] * 6
    assert names["models"][0]["d"][0].weight.grad is not None


def test_placement(follow):
    follow("placement")
    assert states(ps(*Path("covey-runs").iterdir())) == ["done"] * 3


def test_the_file_format(follow):
    names = follow("file-format", **recipes_names())
    assert torch.equal(names["weight"], names["models"][0][0].weight)


@pytest.mark.slow
def test_populations(follow):
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(16, 4))
            self.drop = nn.Dropout(0.1)

    def train_one_epoch(model, optimizer):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    def accuracy(model):
        return (model(x).argmax(1) == y).float().mean().item()

    x = torch.randn(200, 16)
    y = x[:, :4].argmax(1)
    models = [Net() for _ in range(4)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    fleet = covey.Fleet(models, optimizers, nn.CrossEntropyLoss())
    helpers = {"Net": Net, "train_one_epoch": train_one_epoch, "accuracy": accuracy}
    data = {"training": (x, y), "held_out": (x, y)}
    names = follow("populations", covey=covey, torch=torch, fleet=fleet, **helpers, **data)
    assert names["history"].lineage
    assert names["results"].lineage


@pytest.mark.slow
def test_trainers(follow, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=2, hidden_size=12, num_hidden_layers=1)
    rows = [{"input_ids": [i % 2], "labels": i % 2} for i in range(16)]
    model = transformers.BertForSequenceClassification(config)
    names = follow("trainers", model=model, training=rows, held_out=rows)
    assert names["trials"].reports[0][-1]["val_loss"] < 0.1
    assert [len(reports) for reports in names["evolved"].reports] == [3, 3]


def test_the_profile(follow, capsys):
    follow("native", **recipes_names())
    assert "of ceiling" in capsys.readouterr().out


def test_the_reference_has_every_name_with_its_signature():
    def written(name):
        signature = inspect.signature(operator.attrgetter(name)(covey))
        shown = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return name + str(inspect.Signature([p for p in shown if p.name != "self"]))

    methods = [f"Fleet.{n}" for n, m in vars(covey.Fleet).items() if callable(m) and n[0] != "_"]
    listed = re.findall(r"`([\w.]+\(.*?\))`", PAGES["python"].read_text())
    assert sorted(listed) == sorted(map(written, [*covey.__all__, *methods]))


def test_each_message_that_is_explained_is_one_that_covey_gives():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("src/**/*.c"), ROOT / "CMakeLists.txt"]
    sources = [re.sub(r'"\s*\n\s*f?"', "", path.read_text()) for path in files]
    messages = re.findall(r"^\| `(.*?)` \|", PAGES["troubleshooting"].read_text(), re.MULTILINE)
    assert len(messages) > 30
    for message in messages:
        pattern = re.compile(".{0,120}".join(map(re.escape, message.split("…"))), re.DOTALL)
        assert any(map(pattern.search, sources)), message


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page].read_text())
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?(.*?)\)", prose):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
