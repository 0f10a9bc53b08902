"""The report's page, in Chromium."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import covey
from fake_gpus import Card
from helpers import SECONDS_OF_A_HANG, UNFRIENDLY, command, run

DRAWN = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
# The pixels of a canvas that have this colour.
PAINTED = """(canvas, [red, green, blue]) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const found = [];
    for (let i = 0; i < data.length; i += 4) {
        if (data[i] === red && data[i + 1] === green && data[i + 2] === blue && data[i + 3] === 255)
            found.push([(i / 4) % canvas.width, Math.floor(i / 4 / canvas.width)]);
    }
    return found;
}"""
# Whether each of these pixels has a tint of the second colour.
ORANGE = """(canvas, places) => places.map(([left, top]) => {
    const [red, , blue] = canvas.getContext("2d").getImageData(left, top, 1, 1).data;
    return red > blue;
})"""
FIRST, SECOND, THIRD = [0x00, 0x72, 0xB2], [0xE6, 0x9F, 0x00], [0x00, 0x9E, 0x73]
FAILED = [0xCF, 0x3B, 0x3B]


@pytest.fixture(scope="module")
def browser(loopback_only):
    with sync_playwright() as playwright:
        expect.set_options(timeout=1000 * SECONDS_OF_A_HANG)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser):
    """Opens a.html, which must raise no error and ask for nothing else."""
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.set_default_timeout(1000 * SECONDS_OF_A_HANG)
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message))
    page.on("request", lambda request: request.url.endswith("/a.html") or trouble.append(request))

    def opened():
        page.goto(Path("a.html").absolute().as_uri())
        page.evaluate(DRAWN)
        return page

    yield opened
    page.close()
    assert trouble == []


def column(page, name):
    place = page.locator("th").all_inner_texts().index(name) + 1
    return page.locator(f"td:nth-child({place})").all_inner_texts()


def painted(page, section, colour):
    return page.locator(f"#{section} canvas").first.evaluate(PAINTED, colour)


def point_at(page, section, place):
    page.locator(f"#{section} canvas").nth(1).click(position=dict(zip("xy", place, strict=True)))
    return page.locator("#tip").inner_text()


def test_a_run_has_every_section_and_they_answer_the_reader(show, gpus):
    gpus.install(Card(), Card())
    line = "echo acc 0; sleep 0.2; test {x} != 0 || { echo the cause; exit 1; }; echo acc {x}"
    rule = r"--metric=acc=acc (\S+)"
    run("--dir=d", "--grid=x=9,10,0,nan,2", rule, "--", "sh", "-c", line, status=1)
    command("report", "d", "--html", "a.html")
    page = show()
    assert column(page, "acc") == ["10", "9", "2", "0", "NaN"]
    for expected in (["0", "2", "9", "10", "NaN"], ["10", "9", "2", "0", "NaN"]):
        page.get_by_role("button", name="acc").click()
        assert column(page, "acc") == expected

    end_of_best, end_of_next = (max(painted(page, "curves", c)) for c in (FIRST, SECOND))
    assert end_of_best[1] < end_of_next[1]
    assert point_at(page, "curves", end_of_next) == "job 0\n9 at step 2\nx=9"
    expect(page.locator("tr[aria-selected=true] td").nth(1)).to_have_text("0")
    assert point_at(page, "settings", painted(page, "settings", FIRST)[0]) == "job 1\nacc 10\nx=10"
    bar = painted(page, "timeline", FAILED)
    middle = [(min(each) + max(each)) / 2 for each in zip(*bar, strict=True)]
    assert " on GPU " in (tip := point_at(page, "timeline", middle))
    assert tip.startswith("job 2\nfailed")
    expect(page.locator("#failures pre")).to_contain_text("the cause")

    page.get_by_role("searchbox").fill("failed")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert painted(page, "settings", FIRST) == []


def test_groups_have_bands_and_give_way_to_their_jobs(show):
    line = "for e in 10 20; do echo epoch $e acc $(( {x} * 10 + {seed} * e / 10 )); done"
    rules = [r"--metric=acc=acc (\S+)", r"--metric=epoch=epoch (\S+)"]
    run("--dir=d", "--grid=x=1,3", "--grid=seed=0,1,2", *rules, "--", "sh", "-c", line)
    command("report", "d", "--html=a.html")
    page = show()
    assert column(page, "acc") == ["32.00 ± 2.00", "12.00 ± 2.00"]
    assert (column(page, "count"), column(page, "epoch")) == (["3", "3"], ["20", "20"])
    assert page.locator("#curves b").all_inner_texts() == ["acc"]
    best, other = (max(painted(page, "curves", colour)) for colour in (FIRST, SECOND))
    unit = (other[1] - best[1]) / 20
    places = [[other[0] - 4, round(other[1] + units * unit)] for units in (-1.5, 1.5, -3)]
    assert page.locator("#curves canvas").first.evaluate(ORANGE, places) == [True, True, False]
    assert point_at(page, "curves", other) == "jobs 0-2\n12 ± 2 at epoch 20, mean of 3\nx=1"
    expect(page.locator("tr[aria-selected=true] td").last).to_have_text("0-2")
    page.get_by_role("button", name="Each job").click()
    assert column(page, "acc") == ["34", "32", "30", "14", "12", "10"]


def test_numbers_in_text_sort_and_plot_as_numbers(show):
    rates = ["0", "1e-5", "0.0001", "1e-2"]
    line = ["echo", "{index}", "{lr}"]
    run("--dir=d", f"--grid=lr={','.join(rates[::-1])}", r"--metric=acc=^\d", "--", *line)
    command("report", "d", "--html=a.html", "--minimize=acc")
    page = show()
    page.get_by_role("button", name="lr").click()
    assert column(page, "lr") == rates
    high, middle, low = (min(painted(page, "settings", c))[0] for c in (FIRST, SECOND, THIRD))
    assert abs((high - middle) - 2 * (middle - low)) <= 3


def test_text_stays_text(show):
    name = "<img src=x onerror='window.ran = 1'>"
    Path("t.jsonl").write_text("".join(json.dumps({"v": v, name: v}) + "\n" for v in UNFRIENDLY))
    line = ["sh", "-c", 'printf "%s\\n" "$0" 1 2; exit 1', "{v}"]
    run("--dir=<b>d", "--table=t.jsonl", r"--metric=<b>m=^(\d)$", "--", *line, status=1)
    command("report", "<b>d", "--html=a.html")
    page = show()
    assert column(page, name)[-4:] == UNFRIENDLY[-4:]
    assert UNFRIENDLY[-4] in "".join(page.locator("pre").all_text_contents())
    expect(page.locator("h1")).to_have_text("<b>d")
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


def test_a_long_curve_keeps_its_spike_and_a_short_run_has_no_charts(show):
    line = "for i in range(1, 20001): print(1000 if i == 7777 else 1 / i)"
    run("--dir=d", r"--metric=loss=(.+)", "--", sys.executable, "-c", line)
    command("report", "d", "--html=a.html")
    page = show()
    curve = page.evaluate("members[0].curves[0]")
    assert len(curve) <= 4000
    assert (curve[:2], curve[-2:], curve[curve.index(7777) + 1]) == ([1, 1], [20000, 5e-5], 1000)
    run("--dir=e", "--", "true")
    command("report", "e", "--html=a.html")
    assert show().locator("h2").all_inner_texts() == ["Leaderboard", "Timeline"]


def test_a_thousand_members_under_pbt_in_a_notebook(show):
    torch.manual_seed(0)
    x, models = torch.randn(32, 4), [nn.Linear(4, 1) for _ in range(1000)]
    optimizers = [torch.optim.SGD(m.parameters(), 1e-4 * (i + 1)) for i, m in enumerate(models)]
    policy = covey.PBT({"lr": covey.loguniform(1e-4, 0.2)}, metric="loss", mode="min", every=2)
    fleet = covey.Fleet(models, optimizers, nn.MSELoss(), seed=0)
    history = fleet.fit((x, x[:, :1]), epochs=8, policy=policy)
    Path("a.html").write_text(history._repr_html_())
    page = show().frames[1]
    page.evaluate(DRAWN)
    ranked = history.loss[-1].sort(stable=True).indices.tolist()
    assert column(page, "member") == list(map(str, ranked[:20]))
    page.get_by_role("button", name="Next").click()
    assert column(page, "member") == list(map(str, ranked[20:40]))
    assert len(painted(page, "curves", FIRST)) > 0
    heir = max(ranked[20:40], key=lambda member: len(history.schedule(member)))
    page.locator("tbody tr").nth(ranked.index(heir) - 20).click()
    steps = page.locator("#lineage li").all_inner_texts()
    assert len(steps) > 1
    assert [step.split("lr=")[1] for step in steps] == [
        f"{values['lr']:.6g}" for _, values in history.schedule(heir)[1:]
    ]
