import csv
import io

from report_samples import card, kernel, record

from pytest_energybench.cli import main
from pytest_energybench.reports import exports, markdown, phrases, terminal
from pytest_energybench.reports.rows import groups
from pytest_energybench.results.runs import Run

TILES = {"reference": (5, 10), "near": (2.0, 5), "quick": (2.4, 4), "best": (1.98, 5), "dear": (2.1, 5)}


def tiles(**more):
    return {key: one for name, figures in TILES.items() for key, one in kernel(name, *figures, **more).items()}


def ranked(run):
    return [list(zip(group.labels(), map(phrases.ranking, group.rows), strict=True)) for group in groups(run)]


def test_an_entrys_rows_are_sorted_and_marked_in_every_form():
    run = Run("now", tiles())
    marks = {"best": "cheapest", "near": "tied", "dear": "1.06x", "quick": "1.21x, fastest", "reference": "2.53x"}
    assert ranked(run) == [list(marks.items())]
    for text in ("\n".join(terminal.render(run, 80, False)), markdown.as_markdown(run)):
        for name, mark in marks.items():
            assert any(name in line and mark in line for line in text.splitlines())
    assert {row["implementation"]: row["ranking"] for row in csv.DictReader(io.StringIO(exports.as_csv(run)))} == marks


def test_a_tie_that_rests_on_a_wide_interval_shows_how_far_apart_the_two_are():
    records = kernel("best", 2, 5) | kernel("noisy", 3, 6)
    metrics = list(records.values())[1].metrics
    metrics["energy"] = metrics["energy"].replaced(low=1)
    assert ranked(Run("now", records)) == [[("best", "cheapest"), ("noisy", "1.50x, tied")]]


def test_a_wrong_kernel_or_one_on_another_card_does_not_win():
    run = Run("now", tiles() | kernel("wrong", 1, 1, outcome="failed") | kernel("away", 1, 1, meter=card("GPU-2")))
    (rows,) = ranked(run)
    assert [rows[0], rows[1], rows[-1]] == [("wrong", ""), ("best", "cheapest"), ("away", "")]
    assert "not ranked" in " ".join(terminal.render(run, 200, False))


def test_each_mode_has_its_own_winner():
    records = {
        f"test_{name}[{mode}]": record(joules * len(mode), method={"mode": mode})
        for mode in ("backward", "full")
        for name, joules in (("eager", 2), ("fused", 1))
    }
    run = Run("now", records | {"test_alone": record(0.1)}, groups=dict.fromkeys(records, "swiglu"))
    assert [group.title for group in groups(run)] == ["swiglu (backward)", "swiglu (full)", ""]
    assert [rows[0] for rows in ranked(run)] == [
        ("test_fused[backward]", "cheapest"),
        ("test_fused[full]", "cheapest"),
        ("test_alone", ""),
    ]


def test_a_benchmark_group_is_ranked_in_the_run_and_from_its_saved_file(pytester):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.benchmark(group="sums")
        @pytest.mark.parametrize("n", [100_000, 1000])
        def test_it(energybench, n): energybench(sum, range(n))
    """)
    result = pytester.runpytest("--energybench", "--energybench-max-time=0.1", "--benchmark-save=main")
    result.stdout.fnmatch_lines(["sums  test_it?1000? *cheapest*", "* test_it?100000? *x *"], consecutive=True)
    main(["report", "-o", "energy.txt"])
    assert "cheapest" in (pytester.path / "energy.txt").read_text()
