"""The search for the highest load within the SLO, and its gate."""

import json
import re
import subprocess

import loaded_servers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plotly.graph_objects import Figure
from test_serving import logged, value
from test_serving import server as batching_server

from pytest_energybench.cli import main
from pytest_energybench.models.engines.traffic import sessions_of
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt, Timing
from pytest_energybench.models.load_probe import in_laps, requests_in_a_pass
from pytest_energybench.models.load_search import Finding, Scale, Search
from pytest_energybench.models.max_load import MaxLoad

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
SEARCH = {"concurrency": "max", "slo": {"ttft_p90": "90 ms"}, "n": 10, "quality": False}
SEARCH |= {"dataset": {"synthetic": {"input_len": 4, "output_len": 2}}}
SEEDED = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def server(capacity, *flags):
    """Its first token takes 30 ms, or five times that beyond its capacity."""
    own = ["--port={port}", f"--capacity={capacity}", "--step-ms=30", "--busy-ms=2", *flags]
    return {"command": ["{python}", loaded_servers.__file__, *own]}


def searched(pressure_at, scale, first=8, is_expected=False):
    search = Search(lambda load, _: Finding(load, pressure_at(load) <= 1, True, pressure_at(load)), scale)
    search.run(first, is_expected)
    return search


@SEEDED
@given(
    capacity=st.floats(1, 9000),
    power=st.sampled_from([0.3, 1, 4, 30]),
    is_rate=st.booleans(),
    first=st.integers(1, 999),
)
def test_any_rising_latency_is_searched_to_within_a_step(capacity, power, is_rate, first):
    search = searched(lambda load: 0.2 + 0.8 * (load / capacity) ** power, Scale(1, 10_000, is_rate), first)
    found = search.max_load
    assert found.low == found.value <= capacity * (1 + 1e-9) and capacity < found.high  # noqa: PT018
    assert found.high <= max(1.055 * found.value, found.value + (not is_rate))


def test_a_load_that_broke_once_by_chance_is_no_regression():
    stalls = iter([True])
    search = searched(lambda load: 3 if next(stalls, False) else load / 40.5, Scale(1, 10_000, False), 40, True)
    assert search.max_load.value == 40


@pytest.mark.parametrize("shape", loaded_servers.SHAPES)
def test_a_noisy_server_of_known_capacity(shape, monkeypatch):
    monkeypatch.setattr(loaded_servers, "LONG_RUN", 3000)
    size, limit_s, capacity = loaded_servers.with_known_capacity(shape, 20, "concurrency", 0.5)
    config = ModelConfig(concurrency="max", slo={loaded_servers.SHAPES[shape]: f"{limit_s} s"})
    with loaded_servers.Simulated(config, shape, size, seed=1) as engine:
        search = MaxLoad(engine, [Prompt("a", loaded_servers.TOKENS)] * 10, lambda probe: probe() and {}, 10)
        load = search.find(None)
    assert abs(load.amount - capacity) <= 1
    assert search.metric.low <= capacity <= search.metric.high
    assert load.requests >= 10 * load.amount


def test_a_rate_at_which_the_queue_grows_is_over_the_slo_however_loose_that_is():
    """38 slots, and 2 s for each request."""
    with loaded_servers.Simulated(ModelConfig(request_rate="max", slo={"ttft_p50": "600 s"}), "slots", 40, 1) as engine:
        search = MaxLoad(engine, [Prompt("a", loaded_servers.TOKENS)] * 10, lambda probe: probe() and {}, 30)
        assert search.find(None).amount == pytest.approx(19, rel=0.08)


def test_a_hopeless_probe_ends_long_before_its_pass_would():
    with loaded_servers.Simulated(ModelConfig(concurrency="max", slo={"ttft_p99": "1 s"}), "cliff", 4, 1) as engine:
        search = MaxLoad(engine, [Prompt("a", loaded_servers.TOKENS)] * 1000, lambda probe: probe() and {}, 10)
        search.find(None)
    assert [probe.requests < 100 for probe in search.probes if not probe.kept] == [True, True]


@pytest.mark.thorough
def test_each_setting_of_a_sweep_gets_its_own_search(project):
    sweep = {"options.capacity": [5, 12, 0.5]}
    started = {"command": [*server(1)["command"], "--capacity={options.capacity}"]}
    run = project.run("--energybench-report=report.html", server=started, sweep=sweep, **SEARCH)
    run.result.assert_outcomes(passed=2, failed=1)
    few, many, none = run.records.values()
    assert few["metrics"]["max_load"] == {"value": 5, "low": 5, "high": 6, "unit": "requests"}
    assert (value(many, "max_load"), many["counts"]["prompts"], many["verdict"]["failed"]) == (12, 150, False)
    assert value(many, "ttft_p90") <= 0.09
    assert "max_load" not in none["metrics"]
    assert re.match(r"no load keeps to its SLO: at concurrency 1, ttft_p90 was \d{3} ms", none["verdict"]["reason"])
    run.result.stdout.fnmatch_lines(
        ["*capacity=12 *cheapest in SLO *12 requests*", "chat: choose capacity=12, *up to 12 requests*"]
    )
    page = (project.path / "report.html").read_text()
    assert "max load 12 requests (not 13; " in page
    figures = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])["figures"]
    assert re.findall(r"<figcaption>([^<]*) against load", page) == ["Energy per token", "ttft_p90"]
    for figure in figures[:2]:
        assert sorted(Figure(figure).data[-1].x) == [5, 12]
        assert any(len(line["x"]) > 2 for line in figure["data"])


def test_the_search_has_one_start_and_no_lap_uses_anothers_cache(project):
    started = batching_server("--slots=6", "--step-ms=25")
    dataset = project.prompts(*(f"be brief about thing {number}" for number in range(4))) | {"max_new_tokens": 3}
    record = project.run(**SEARCH | dataset | {"slo": {"ttft_p90": "70 ms"}}, server=started, prefix_cache=True).record
    assert len(logged(project, "started")) == 1
    assert record["counts"]["prompts"] >= 12 * 6
    assert record["details"]["prefix_cache_hit_rate"] == 3 * 4 / 20


@pytest.mark.parametrize("flag", ["--refuses=6", "--stalls=6"])
@pytest.mark.thorough
def test_overload_that_is_refused_or_never_answered_is_over_the_slo(project, flag):
    record = project.run(**SEARCH | {"slo": {"ttft_p99": "500 ms"}}, server=server(100, flag), timeout=100).record
    assert value(record, "max_load") == 6


def test_a_server_that_dies_in_a_probe_fails_with_its_log(project):
    run = project.run(**SEARCH, server=batching_server("--dies-after=40"))
    run.assert_refused("The first error in its log is: CUDA out of memory")


@pytest.mark.thorough
def test_an_slo_that_no_load_can_break_gives_a_lower_bound_and_says_so(project):
    record = project.run(
        **SEARCH | {"slo": {"itl_p50": "1 s"}}, server=batching_server("--slots=2", "--step-ms=5")
    ).record
    assert "Add a limit on ttft" in str(record["warnings"])
    assert record["metrics"]["max_load"]["high"] > 10_000


@pytest.mark.thorough
def test_a_rate_is_searched_too(project):
    settings = SEARCH | {"concurrency": None, "request_rate": "max", "slo": {"ttft_p50": "200 ms"}}
    record = project.run(**settings, server=server(4, "--shape=slots", "--step-ms=10", "--busy-ms=0.5")).record
    assert record["metrics"]["max_load"]["unit"] == "request/s"
    assert 100 < value(record, "max_load") < 210  # four slots, and a little over 20 ms for each request


@pytest.mark.thorough
def test_max_load_is_gated_and_budgeted_and_energy_compared_at_equal_loads(project, capsys):
    gate = ("--benchmark-compare=0001", "--energybench-compare-fail=max_load:10%")
    project.run("--benchmark-save=main", server=server(12), **SEARCH)
    same = project.run(*gate, "--energybench-budget=max_load:12", server=server(12), **SEARCH).record
    assert (same["verdict"]["changes"]["max_load"]["share"], len(same["load_search"]["probes"])) == (0, 2)
    project.run("--energybench-budget=max_load:13", server=server(12), **SEARCH).assert_refused(
        "breaks its budget of 13"
    )

    run = project.run(*gate, "--benchmark-save=lower", server=server(6), **SEARCH)
    run.assert_refused("max_load -50.0%", "from 12 requests to 6 requests")
    [lower] = run.records.values()
    at_12 = lower["load_search"]["as_baseline"]
    change = lower["verdict"]["changes"]["energy_per_token"]
    assert (lower["load_search"]["measured"]["load"], at_12["load"]) == (6, 12)
    assert change["baseline"] * (1 + change["share"]) == pytest.approx(value(at_12, "energy_per_token"))
    assert lower["verdict"]["changes"]["ttft_p50"]["share"] > 2

    [saved] = project.path.glob(".benchmarks/*/0002_lower.json")
    saved.write_text(saved.read_text().replace('"as_baseline"', '"unread"'))  # as if it had not been compared
    capsys.readouterr()
    assert main(["compare", "0001", "0002", "--fail=energy_per_token:500%"]) == 1
    assert "compared only at equal loads" in " ".join(capsys.readouterr().out.split())


@pytest.mark.thorough
@pytest.mark.parametrize(("capacity", "status"), [(12, "unchanged"), (6, "regressed")])
def test_a_paired_gate_searches_both_sides_and_measures_them_at_one_load(project, capacity, status):
    project.config(server=server(12), **SEARCH)
    for arguments in ("init -qb main", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *arguments.split()], check=True)
    gate = ("--energybench-against=main", "--energybench-compare-fail=max_load:10%", "--energybench-max-time=1")
    [record] = project.run(*gate, server=server(capacity), **SEARCH, new_process=True).records.values()
    changes = record["verdict"]["changes"]
    assert (changes["max_load"]["baseline"], changes["max_load"]["status"]) == (12, status)
    assert abs(changes["energy_per_token"]["share"]) < 0.35  # at 6 it is nearly twice that at 12


def test_without_measuring_there_is_no_search(project):
    project.check(**SEARCH, server=batching_server()).result.assert_outcomes(passed=1)
    assert len([one for one in logged(project, "body") if one["body"]["max_tokens"] == 2]) == 10


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"slo": None}, "there is none. Add one"),
        ({"request_rate": 4}, "cannot be searched"),
        ({"request_rate": "max"}, "cannot be searched"),
        ({"concurrency": "maxi"}, "Did you mean 'max'?"),
        ({"server": None, "model": "m"}, "only a server's highest load"),
        ({"server": server("{concurrency}")}, "one start of the server"),
    ],
)
def test_a_search_that_cannot_work_is_refused_at_collection(project, settings, phrase):
    project.check("--collect-only", **SEARCH | {"server": server(1)} | settings).assert_refused(
        "chat.yaml: line", phrase
    )


def test_a_pass_has_conversations_enough_to_reach_its_concurrency():
    turns = [Prompt("a", 1, timing=Timing(session="one")) for _ in range(50)]
    requests = requests_in_a_pass(ModelConfig(concurrency=8, slo={"ttft_p50": "1 s"}), turns, latency_s=1)
    assert len(sessions_of(in_laps(turns, requests))) == 12 * 8


def test_a_limit_that_cannot_be_timed_ends_the_search_at_once(project):
    one_token = {"dataset": {"synthetic": {"input_len": 4, "output_len": 1}}, "slo": {"itl_p50": "1 s"}}
    project.run(**SEARCH | one_token, server=server(4)).assert_refused("takes streamed replies of several tokens")
