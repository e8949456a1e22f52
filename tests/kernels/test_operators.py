"""--energybench-operators on the CPU. Its accuracy is tested on simulated CUDA."""

import csv

import pytest
import torch
from torch import nn

from pytest_energybench.operators.recording import record
from pytest_energybench.operators.series import series_of
from pytest_energybench.results.intervals import Interval

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
FLAGS = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.3", "--benchmark-autosave")
MLP = """
import time, torch
from torch import nn

def test_mlp(energybench):
    model = nn.ModuleDict({{"up": nn.Linear(256, {}), "down": nn.Linear(256, 256)}})
    model.forward = lambda x: (model["up"](x), model["down"](x))
    x, calls, made = torch.randn(256, 256), torch.zeros(()), []

    def step():
        until_s = time.thread_time() + 0.003
        while time.thread_time() < until_s:
            pass
        made.append(calls.add_(1).item())
        return model(x)

    with torch.inference_mode():
        energybench(step)
    assert calls == len(made), "a replay wrote to the test's own tensor"
"""


def test_the_parts_add_up_are_reported_and_show_what_moved(pytester, saved):
    pytester.makepyfile(MLP.format(1024))
    pytester.runpytest(*FLAGS, "--energybench-operators").assert_outcomes(passed=1)
    made = saved()["test_mlp"]
    up, down, *_ = operators = made["operators"]
    assert [(one["name"], one["module"], one["calls"]) for one in (up, down)] == [
        ("aten.addmm", name, 1) for name in ("up", "down")
    ]
    assert up["shapes"] == [[1024], [256, 256], [256, 1024]]
    parts_j = sum(one["energy"]["value"] for one in (*operators, made["left_over"]))
    assert parts_j == pytest.approx(made["metrics"]["energy"]["value"])

    pytester.makepyfile(MLP.format(16384))
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:10%", "--energybench-operators")
    reports = [f"--energybench-report=report.{suffix}" for suffix in ("md", "csv", "html")]
    result = pytester.runpytest(*FLAGS, *gate, *reports, "-v")
    result.stdout.fnmatch_lines(["  Operators that moved: aten.addmm in up +*", "*% *aten.addmm*", "By module: up *"])
    for suffix in ("md", "html"):
        text = (pytester.path / f"report.{suffix}").read_text()
        assert all(words in text for words in ("Operators that moved: aten.addmm in up", "256x16384", "left over"))
    rows = list(csv.DictReader((pytester.path / "report.csv").read_text().splitlines()))
    assert next(row["module"] for row in rows if row["metric"] == "operator_energy") == "up"


@pytest.mark.thorough
def test_a_paired_run_shows_what_moved(pytester):
    pytester.makepyfile(**{"base/test_it": MLP.format(256), "change/test_it": MLP.format(8192)})
    flags = ("--energybench-against=base", "--energybench-compare-fail=energy:10%", "--energybench-operators-time=5")
    result = pytester.runpytest_subprocess("change", "--rootdir=change", *FLAGS, *flags)
    result.stdout.fnmatch_lines(["*Commits: from base to this tree.", "*Operators that moved: aten.addmm in up +*"])


def test_the_costliest_are_written_as_datasets_that_run(pytester, saved):
    source = """
        import torch
        def attend(x, mask):
            h = torch.nn.functional.scaled_dot_product_attention(x, x, x.expand(2, -1, -1, -1)[:1])
            return torch.cat([h.masked_fill(mask, float("-inf")).softmax(-1), x], -1).mT.sum(-1).mul_(2)

        def test_it(energybench):
            mask = torch.arange(64) > 8
            energybench.kernel(attend, args=(torch.randn(1, 4, 128, 64), mask), reference=attend)
    """
    pytester.makepyfile(source)
    for _ in range(2):
        pytester.runpytest(*FLAGS, "-k", "test_it", "--energybench-operators-out=found").assert_outcomes(passed=1)
    assert "attention" in saved()["test_it"]["operators"][0]["name"]
    written = len(list(pytester.path.glob("found/*.definition.json")))
    assert written >= 5
    pytester.runpytest("found", "--energybench", "--benchmark-disable").assert_outcomes(passed=written)


def test_what_has_no_operators_or_no_time_says_so(pytester, saved):
    source = """
        import torch
        def test_plain(energybench): energybench(sum, range(1000))
        def test_two(energybench):
            x = torch.randn(768, 768)
            energybench(lambda: (x @ x @ x)[0].exp())
    """
    pytester.makepyfile(source)
    pytester.runpytest(*FLAGS, "--energybench-operators-time=0.01").assert_outcomes(passed=2)
    assert "no operators were found" in str(saved()["test_plain"]["notes"])
    assert [(one["name"], one["calls"]) for one in saved()["test_two"]["operators"]] == [("aten.mm", 2)]
    assert "no time left" in saved()["test_two"]["left_over"]["not_replayed"]["aten.exp"]
    assert pytester.runpytest(*FLAGS, "--energybench-operators-time=soon").ret == pytest.ExitCode.USAGE_ERROR


def test_a_growing_cache_is_one_row_of_few_replays_whose_sum_is_right():
    def decode():
        cache = torch.ones(1, 2048)
        for _ in range(300):
            cache = torch.cat([cache, torch.ones(1, 2048)])

    [row] = (series for family in record(decode, "cpu").families for series in series_of(family) if series.count == 299)
    assert len(row.replayed) <= 8
    assert sum(call.arguments is not None for call in row.calls) <= 16
    costs = [Interval.around(3 + 2 * call.size, 0) for call in row.replayed]
    assert row.total(costs).value == pytest.approx(sum(3 + 2 * call.size for call in row.calls))


def test_arguments_are_kept_as_they_were_and_layers_share_a_row():
    layers, x = nn.ModuleList(nn.ReLU(inplace=True) for _ in range(3)), torch.tensor([-1.0, 2.0])
    model = nn.ModuleDict({"layers": layers})
    model.forward = lambda: [x.exp(), *(layer(x) for layer in layers)]
    found = {(one.name, one.module): [*one.calls.values()] for one in record(model, "cpu").families}
    [exp], [relu] = found["aten.exp", "ModuleDict"], found["aten.relu_", "layers.*"]
    assert (exp.arguments.args[0].tolist(), relu.arguments.args[0].tolist(), relu.count) == ([-1, 2], [-1, 2], 3)


@pytest.mark.thorough
def test_asking_for_operators_fails_no_test(pytester, saved):
    source = """
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        from torch.utils._python_dispatch import _get_current_dispatch_mode

        def test_flex(energybench):
            energybench(lambda q, k, v: flex_attention(q, k, v).sum(1), *torch.randn(3, 1, 2, 128, 32))

        def test_cond(energybench):
            energybench(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.randn(256, 256))

        def test_refuses_to_be_watched(energybench):
            def work():
                assert not _get_current_dispatch_mode(), "a mode is on"
                return torch.ones(64)
            energybench(work)
    """
    pytester.makepyfile(source)
    pytester.runpytest_subprocess(*FLAGS, "--energybench-operators-time=1").assert_outcomes(passed=3)
    flex, cond, refuses = saved().values()
    assert "higher_order.flex_attention" in flex["left_over"]["not_replayed"]
    assert "higher_order.cond" in cond["left_over"]["not_replayed"]
    assert "cannot be recorded: a mode is on" in refuses["notes"][-1]


@pytest.mark.thorough
def test_graph_breaks_are_stored_and_named_and_no_operator_is_blamed_for_them(pytester, saved):
    source = """
        import sys, torch

        @torch.compile(backend="eager")
        def gated(x, y):
            h = x * y + 1
            {0}
            h = h * x - y
            {0}
            return h.relu()

        def test_gated(energybench):
            reference = torch.compile(lambda x, y: ((x * y + 1) * x - y).relu(), backend="eager")
            energybench.kernel(gated, tuple(torch.randn(2, 512, 512)), reference=reference)

        def test_eager(energybench):
            profilers = set()
            energybench(lambda x: profilers.add(sys.getprofile()) or x.relu(), torch.randn(512, 512))
            assert profilers == {{None}}, "it compiled nothing, and was searched for graphs"
    """
    flags = (*FLAGS, "--energybench-cache=warm", "--energybench-operators-time=5")
    pytester.makepyfile(source.format(""))
    pytester.runpytest(*flags).assert_outcomes(passed=2)
    pytester.makepyfile(source.format("torch._dynamo.graph_break()"))
    pytester.runpytest(*flags, "--benchmark-compare").assert_outcomes(passed=2)
    counts = [
        [saved(run)["test_gated"]["details"][key] for key in ("compiled_graphs", "graph_breaks")] for run in (0, 1)
    ]
    assert counts == [[1, 0], [3, 2]]
    assert "compiled_graphs" not in saved()["test_eager"]["details"]
    said = str(saved()["test_gated"]["verdict"])
    assert "compiled graphs changed from 1 to 3" in said
    assert "graph breaks changed from 0 to 2" in said
    assert "Operators that moved: none." in said
