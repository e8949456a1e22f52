import csv
import html
import importlib.util
import json
import os
import re

import pytest
from markdown_it import MarkdownIt
from report_samples import AWKWARD_NAMES, cpu_estimate, gated, history, kernel, model, record, save

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.reports.files import check_path, wants_history, write_report
from pytest_energybench.results.runs import Run, load_run

FORMS = ["md", "csv", "txt", "html", "json", "bmf.json", "bencher.json"]


@pytest.fixture
def written(tmp_path):
    def write(suffix, run):
        path = tmp_path / "new" / "folder" / f"energy.{suffix}"
        write_report(path, [run if isinstance(run, Run) else Run("now", run)])
        return path.read_text(encoding="utf-8")

    return write


def markdown_rows(text):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    rows = [re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in page.split("<tr>")[1:]]
    return page, [[html.unescape(re.sub("</?code>", "", cell)) for cell in row] for row in rows]


def test_markdown_leads_with_the_verdict_and_the_regression_and_folds_the_rest(written):
    page, rows = markdown_rows(written("md", history()[-1]))
    shown, _, folded = page.partition("<details><summary>16 unchanged</summary>")
    assert shown.startswith("<h3>Energy gate failed against 0005_main: 1 regressed, 16 unchanged.</h3>")
    assert re.findall("<code>(.*?)</code>", shown) == [
        "datasets/rmsnorm.json::rmsnorm[batch_size16-hidden4096-3fa9-fused]"
    ]
    assert folded.count("% unchanged") == len([row for row in rows if row[0] != "Test"]) == 16


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_markdown_keeps_a_failure_as_text(written, name):
    page, _ = markdown_rows(written("md", Run("now", {}, unmeasured=[name], causes={name: name}, unaffected=[name])))
    assert html.unescape(page).count(name) == 3
    assert not re.search("<(script|img|a |em|s>|b>)", page)


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_markdown_keeps_a_name_as_text(written, name):
    page, rows = markdown_rows(written("md", {name: record(warnings=[name])}))
    assert rows[1][:2] == [name, "12.3 mJ"]
    assert f"{name}: {name}</li>" in html.unescape(page)
    assert not re.search("<(script|img|a |em|s>|b>)", page)


def test_markdown_of_a_large_run_fits_a_comment_and_keeps_the_regression(written):
    before = {f"t.py::test_case[{n}]": record(1, warnings=[f"warning {n}"]) for n in range(2000)}
    text = written("md", gated(before, before | {"t.py::test_case[1999]": record(2)}))
    _, rows = markdown_rows(text)
    assert len(text) < 65_536
    assert text.index("**REGRESSED** `t.py::test_case[1999]`") < text.index("|")
    assert f"Left out to fit a comment: {1999 - len(rows[1:]):,} rows." in text


def test_markdown_of_a_run_in_which_everything_failed_fits_a_comment(written):
    before = {f"t.py::test_case[{n}]": record(1) for n in range(2000)}
    text = written("md", gated(before, {nodeid: record(2 + n / 100) for n, nodeid in enumerate(before)}))
    assert len(text) < 65_536
    assert f"Left out to fit a comment: {2000 - text.count('**REGRESSED**'):,} failures." in text


def test_csv_has_each_metric_in_si_units(written):
    before, after = kernel("fused", 0.004, 2e-5), kernel("reference", 0.01, 1e-4) | kernel("fused", 0.002, 2e-5)
    run = gated(before, after)
    run.plain_seconds["t.py::test_timed"] = 0.25
    lines = {(one["implementation"], one["metric"]): one for one in csv.DictReader(written("csv", run).splitlines())}
    energy = lines["fused", "energy"]
    numbers = [float(energy[key]) for key in ("value", "low", "baseline", "change", "energy_saved", "speed_up")]
    assert numbers == pytest.approx([0.002, 0.001992, 0.004, -0.5, 0.8, 5])
    assert [energy[key] for key in ("unit", "verdict", "estimated", "axis_batch_size")] == [
        "J",
        "improved",
        "false",
        "4",
    ]
    assert lines["reference", "energy"]["change"] == ""
    assert (lines["", "time"]["test"], lines["", "time"]["value"]) == ("t.py::test_timed", "0.25")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_csv_keeps_a_formula_as_text(written, name):
    line = next(csv.DictReader(written("csv", {name: record(warnings=[name], notes=['a, "b"\nc'])}).splitlines()))
    assert (line["test"], line["warnings"], line["notes"]) == (f"'{name}", f"'{name}", 'a, "b"\\nc')


def test_github_action_benchmark_gets_only_what_is_better_smaller(written):
    entries = {one["name"].partition(" ")[2]: one for one in json.loads(written("json", model()))}
    assert entries["energy_per_token"] == {
        "name": "datasets/chat.yaml::chat[batch_size8-bf16] energy_per_token",
        "unit": "J/token",
        "value": 0.2,
        "range": "± 0.0008",
        "extra": "nvml counter on NVIDIA H100",
    }
    assert "tokens_per_second" not in entries


@pytest.mark.parametrize("suffix", ["bmf.json", "BENCHER.JSON"])
def test_bencher_gets_each_measure_with_its_bounds(written, suffix):
    measures = json.loads(written(suffix, {"t.py::test_a": record(2, 1)}))["t.py::test_a"]
    assert list(measures) == ["energy (J)", "power (W)", "time (s)"]
    assert measures["energy (J)"] == pytest.approx({"value": 2, "lower_value": 1.992, "upper_value": 2.008})


@pytest.mark.parametrize("suffix", ["json", "bmf.json"])
def test_dashboards_get_a_regression_but_not_a_wrong_result(written, suffix):
    run = gated({"worse": record(1)}, {"worse": record(2), "wrong": record(0.1, outcome="failed")})
    run.records["worse"] = run.records["worse"].replaced(outcome="failed")
    text = written(suffix, run)
    assert "worse" in text
    assert "wrong" not in text


@pytest.mark.parametrize("suffix", FORMS)
def test_an_estimate_states_its_watts_in_every_form(written, suffix):
    text = written(suffix, {"t.py::test_a": record(meter=cpu_estimate())})
    assert (",J,true,12.5,estimate," if suffix == "csv" else "estimated at 12.5 W for each busy core") in text


@pytest.mark.parametrize("suffix", FORMS)
def test_an_empty_run_and_an_unencodable_name_are_written(written, suffix):
    assert written(suffix, {}).strip()
    assert "udcff" in written(suffix, {"t.py::test_\udcff": record()})


def test_only_html_wants_history(tmp_path):
    assert [suffix for suffix in FORMS if wants_history(tmp_path / f"a.{suffix}")] == ["html"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.pdf", r"\.md, \.html"),
        ("amd", "names no form"),
        ("folder.md", "it is a folder"),
        ("file/a/b.md", "not a folder"),
    ],
)
def test_a_bad_place_is_refused_before_any_work(tmp_path, name, cause):
    (tmp_path / "folder.md").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(EnergybenchError, match=f"{name}: .*{cause}"):
        check_path(tmp_path / name)


def test_a_folder_without_permission_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(EnergybenchError, match="no permission"):
        check_path(tmp_path / "a.md")


def test_checking_creates_nothing(tmp_path):
    check_path(tmp_path / "new" / "a.md")
    assert not list(tmp_path.iterdir())


def test_a_saved_run_is_never_overwritten(tmp_path):
    path = save(tmp_path / "0001_main.json", Run("", {"t.py::test_a": record()}))
    with pytest.raises(EnergybenchError, match="it is a saved run"):
        write_report(path, [Run("now", {})])
    assert list(load_run(path).records) == ["t.py::test_a"]


def test_html_without_plotly_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EnergybenchError, match=r"pip install plotly.*\[html\]"):
        check_path(tmp_path / "a.html")
