import html
import json
import re

import pytest
from headless import CHROMIUM, dump_dom
from plotly.graph_objects import Figure
from report_samples import AWKWARD_NAMES, card, history, kernel, metric, record

from pytest_energybench.reports.files import write_report
from pytest_energybench.results.record import Operator
from pytest_energybench.results.runs import Run

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


def page_data(tmp_path, runs):
    """The workloads' figures by caption, and each test's."""
    write_report(tmp_path / "energy.html", runs)
    text = (tmp_path / "energy.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', text)[1])
    captions = re.findall(r"<figcaption>([^<]*)</figcaption><div data-figure", text)
    return list(zip(captions, data["figures"], strict=True)), data["tests"]


def drawn(tmp_path, runs, then=""):
    """The page as Chromium holds it after its scripts, and `then`, have run."""
    path = tmp_path / "energy.html"
    write_report(path, runs)
    with path.open("a") as file:
        file.write(f"<script>{then}</script>")
    done = dump_dom(path, "--enable-logging=stderr", "--virtual-time-budget=3000")
    assert done.returncode == 0
    # A script's error is logged here, and so is any request, since the page's policy forbids them all.
    assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
    return re.sub(r"<script.*?</script>", "", done.stdout, flags=re.DOTALL)


def legends(page):
    return [
        html.unescape(text)
        for text in re.findall(
            r'<text class="legendtext"[^>]*>(.*?)</text>', re.sub(r' data-unformatted="[^"]*"', "", page)
        )
    ]


def test_each_axis_and_swept_key_has_a_valid_chart(tmp_path):
    figures, tests = page_data(tmp_path, history())
    assert [caption for caption, _ in figures] == [
        *(f"Energy against {axis}" for axis in ("batch_size", "hidden", "latency")),
        *(f"Energy per token against {key}" for key in ("batch_size", "precision", "latency")),
        "Energy against latency",
    ]
    for figure in (*dict(figures).values(), *filter(None, tests[0].values())):
        Figure(figure)  # raises for a key or a value that plotly does not know
    assert figures[-1][1]["layout"]["yaxis"]["title"]["text"] == "energy per call (estimated)"


def test_a_line_joins_only_sound_points_of_one_method(tmp_path):
    records = kernel("a", 8, 1, batch_size=8) | kernel("a", 2, 1, batch_size=2) | kernel("a", 9, 1, 9, launch="loop")
    figures, _ = page_data(tmp_path, [Run("now", records | kernel("a", 0.1, 1, batch_size=4, outcome="failed"))])
    lines = dict(figures)["Energy against batch_size"]["data"]
    assert [(line["name"], line["x"], line["y"]) for line in lines] == [
        ("a (graph)", [2, 8], [2, 8]),
        ("a (loop)", [9], [9]),
    ]
    assert lines[0]["error_y"]["array"] == pytest.approx([0.008, 0.032])


def test_many_settings_share_one_legend_entry_but_not_one_line(tmp_path):
    records = {}
    for hidden in range(1, 11):
        records |= kernel("a", hidden, 1, 1, hidden) | kernel("a", 2 * hidden, 1, 2, hidden)
    [line] = dict(page_data(tmp_path, [Run("now", records)])[0])["Energy against batch_size"]["data"]
    assert line["y"][:6] == [1, 2, None, 2, 4, None]


def test_the_trace_shows_the_measured_span(tmp_path):
    [span] = page_data(tmp_path, history())[1][0]["power"]["layout"]["shapes"]
    assert (span["x0"], span["x1"]) == (1.2, 3.8)


def test_history_keeps_cards_apart_and_leaves_out_wrong_results(tmp_path):
    made = [record(1), record(5, meter=card("GPU-2222")), record(0.1, outcome="failed"), record(2)]
    _, [test] = page_data(tmp_path, [Run(str(n), {"t.py::test_a": one}) for n, one in enumerate(made)])
    assert [(line["x"], line["y"]) for line in test["history"]["data"]] == [([0, 3], [1, 2]), ([1], [5])]
    assert test["power"] is None


@needs_chromium
@pytest.mark.thorough
def test_chromium_draws_every_chart_offline_and_follows_the_chooser(tmp_path):
    choose_last = "chooser.selectedIndex = tests.length - 1; chooser.dispatchEvent(new Event('change'))"
    page = drawn(tmp_path, history(), choose_last)
    assert page.count('class="cartesianlayer"') == 9
    assert {"fused, hidden 4096", "precision bf16", "measured span", "mean, est. 12.5 W"} <= set(legends(page))
    assert "+19.3% REGRESSED" in page


@needs_chromium
def test_chromium_shows_names_as_text(tmp_path):
    records = {}
    for name in AWKWARD_NAMES:
        records |= kernel(name, 1, 1, warnings=[name], meter=card(name=AWKWARD_NAMES[1]))
    for nodeid, made in records.items():
        records[nodeid] = made.replaced(subject=made.subject.replaced(workload=AWKWARD_NAMES[0]))
    page = drawn(tmp_path, [Run(AWKWARD_NAMES[1], records), Run("now", records)])
    assert "<title>Energy: now</title>" in page
    assert "<img" not in re.sub(r'="[^"]*"', "", page)
    assert set(AWKWARD_NAMES) <= set(legends(page))
    assert [html.unescape(cell) for cell in re.findall('<td class="test">(.*?)</td>', page)] == AWKWARD_NAMES


@needs_chromium
@pytest.mark.thorough
def test_chromium_sorts_and_filters_the_groups_and_draws_a_rows_operators(tmp_path):
    runs = history(2)
    [chosen] = (nodeid for nodeid in runs[-1].records if "size256-hidden4096-3fa9-fused" in nodeid)
    product = Operator(name="aten.mm", module=AWKWARD_NAMES[1], shapes=[[2, 2]], calls=1, energy=metric(0.01, "J"))
    runs[-1].records[chosen] = runs[-1].records[chosen].replaced(operators=[product])
    script = """
        const energy = [...table.tHead.rows[0].cells].find((cell) => cell.textContent === "Energy");
        energy.click(), energy.click();
        filter.value = "RMSNORM hidden4096", filter.dispatchEvent(new Event("input"));
        const shown = [...table.querySelectorAll("[data-test]")].filter((row) => row.offsetParent);
        shown[1].click();
        document.title = shown.map((row) => row.title.match(/size(\\d+).*-(.)/).slice(1).join("")).join(" ");
    """
    page = drawn(tmp_path, runs, script)
    assert "<title>256r 256f 16r 16f 1r 1f</title>" in page
    assert "6 of 17" in page
    assert 'class="trace bars"' in page
    assert "<img" not in re.sub(r'="[^"]*"', "", page)
