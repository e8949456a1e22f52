import csv

import pytest
from report_samples import model, record

from pytest_energybench.cli import main
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.options import Options
from pytest_energybench.reports.files import write_report
from pytest_energybench.results.runs import Run

ALONE = "metered devices"


def reports(tmp_path, records, **given):
    run = Run("now", records, factors=Options.parse(given).factors)
    for suffix in ("md", "txt", "html", "csv"):
        write_report(path := tmp_path / f"report.{suffix}", [run])
        yield " ".join(path.read_text().replace("\\", "").split())


def test_every_report_gives_the_cost_of_a_million_tokens(tmp_path):
    """A token takes 0.2 J."""
    *for_people, _ = reports(tmp_path, model(), price="$0.15/kWh", co2="400 g")
    for text in for_people:
        assert all(f"{one}/million tokens" in text for one in ("$0.00833", "22.2 g CO2"))
        assert ALONE in text
    assert all("55.6 Wh/million tokens" in text for text in for_people[1:])
    rows = {row["metric"]: row for row in csv.DictReader((tmp_path / "report.csv").open())}
    assert float(rows["cost_per_million_tokens"]["value"]) == pytest.approx(0.2 * 0.15 / 3.6)
    assert (
        float(rows["co2_g_per_million_tokens"]["low"])
        < 0.2 * 400 / 3.6
        < float(rows["co2_g_per_million_tokens"]["high"])
    )
    assert ALONE in rows["wh_per_million_tokens"]["notes"]


def test_no_factor_is_assumed(tmp_path):
    _, text, _, table = reports(tmp_path, model() | {"t.py::test_a": record()})
    assert text.count("/million") == table.count("_per_million") == 1
    assert "CO2" not in text


def test_a_saved_run_keeps_its_factors_and_a_report_may_take_others(pytester, capsys):
    pytester.makepyfile("def test_it(energybench): energybench(sum, range(1000))")
    pytester.runpytest(
        "--energybench", "--energybench-max-time=0.05", "--benchmark-save=a", "--energybench-price=2 EUR"
    )
    capsys.readouterr()
    assert main(["report", "--co2=0"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "EUR/million calls" in text
    assert "at 2 EUR and 0 g of CO2 for each kWh" in text


@pytest.mark.parametrize(
    "given", [{"price": "0,15"}, {"price": "-1"}, {"price": "15 ct"}, {"price": "40/MWh"}, {"co2": "nan"}]
)
def test_a_factor_that_could_be_misread_is_refused(given):
    with pytest.raises(EnergybenchError, match="Write it as in"):
        Options.parse(given)
