"""Load, latency, the SLO, the prefix cache and sweeps of a server that the config starts."""

import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import served_truth

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
SECRET = "sk-0123456789abcdef"


def server(*flags, **more):
    return {"command": ["{python}", served_truth.SERVER, "--port", "{port}", "--log=server.log", *flags], **more}


def logged(project, key):
    entries = map(json.loads, (project.path / "server.log").read_text().splitlines())
    return [entry for entry in entries if key in entry]


def numbered(project, count, length=4):
    return project.prompts(*(f"prompt {index}" for index in range(count))) | {"max_new_tokens": length}


def value(record, metric):
    return record["metrics"][metric]["value"]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_reply_of_one_token_is_no_reason_to_ask_for_more_requests(project):
    prompts = project.prompts(
        *({"prompt": f"p{index}", "max_new_tokens": 1 if index == 7 else 3} for index in range(100))
    )
    record = project.run(
        server=server("--step-ms=5"), **prompts, concurrency=4, slo={"tpot_p99": "5 s"}, quality=False
    ).record
    assert "too few" not in str(record["warnings"])


def test_a_slow_server_does_not_slow_the_arrivals(project):
    """One slot, and 100 ms for each request, against one request every 10 ms."""
    slow = server("--slots=1", "--step-ms=20")
    record = project.run(server=slow, **numbered(project, 12, 5), request_rate=100, quality=False).record
    assert max(request["beside"] for request in logged(project, "body")[-12:]) >= 8
    assert value(record, "ttft_p90") > 0.7
    assert value(record, "itl_p50") >= 0.02
    assert "The server did not keep up" in str(record["warnings"])
    assert "too few requests (12) for p99" in str(record["warnings"])


def test_latency_counts_from_when_a_request_was_due(project):
    load = {"request_rate": float("inf"), "concurrency": 1, "quality": False}
    record = project.run(server=server("--step-ms=10"), **numbered(project, 10, 5), **load).record
    assert max(request["beside"] for request in logged(project, "body")) == 0
    assert value(record, "latency_p99") == pytest.approx(value(record, "time"), rel=0.1)


def test_another_rate_is_other_work_and_a_closed_loop_keeps_its_fingerprint(project):
    sweep = {"request_rate": [None, 200, 400], "random_seed": [1, 2]}
    records = project.run(server=server(), **numbered(project, 2), sweep=sweep, quality=False).records
    assert len({record["fingerprint"] for record in records.values()}) == 5


def test_a_trace_is_replayed_with_its_lengths_and_shared_prefixes(project):
    trace = [
        {"timestamp": 5000, "input_length": 40, "output_length": 3, "hash_ids": [7, 8, 9]},
        {"timestamp": 6600, "input_length": 20, "output_length": 2, "hash_ids": [1, 2]},
        {"timestamp": 5800, "input_length": 45, "output_length": 4, "hash_ids": [7, 8, 5]},
    ]
    settings = {"replay_speed": 2, "prefix_cache": True, "quality": False}
    record = project.run(server=server(), **project.prompts(*trace), **settings).record
    passes = itertools.groupby(logged(project, "body"), lambda request: request["body"]["cache_salt"])
    first, second, third = [some for _, requests in passes if len(some := list(requests)) == 3][-1]
    assert [len(one["body"]["prompt"].split()) for one in (first, second, third)] == [40, 45, 20]
    assert [one["cached"] for one in (first, second, third)] == [0, 32, 0]
    assert record["details"]["prefix_cache_hit_rate"] == 32 / 105
    assert 0.8 < value(record, "time") < 1.6


def test_turns_are_sent_in_order_with_the_replies_so_far(project):
    turns = [{"texts": ["one", "two"], "output_length": 2}, {"text": "three", "delay": 100}]
    project.check(server=server(), **project.prompts({"session_id": "a", "turns": turns}), concurrency=4)
    first, second = logged(project, "body")
    question, answer, follow_up = second["body"]["messages"]
    assert first["body"]["messages"] == [question] == [{"role": "user", "content": "one\n\ntwo"}]
    assert re.fullmatch(r"( w\d+){2}", answer["content"])
    assert follow_up["content"] == "three"
    assert second["at_s"] - first["at_s"] >= 0.1


@pytest.mark.parametrize("cache", ["salted", "shared", "unreported"])
def test_a_pass_uses_the_prefix_cache_and_never_that_of_the_last(project, cache):
    shared = "you are a helpful assistant who is brief " * 2
    dataset = project.prompts(*(f"{shared} question {index} now" for index in range(3))) | {"max_new_tokens": 2}
    settings = {"prefix_cache": True, "split_phases": False, "quality": False}
    record = project.run("--energybench-max-time=0.3", server=server(f"--cache={cache}"), **dataset, **settings).record
    requests = logged(project, "body")[-9:]
    opening = len(requests[0]["body"]["prompt"].split()) - 19
    assert opening == (0 if cache == "salted" else 5)
    assert [max(0, one["cached"] - opening) for one in requests] == [0, 17, 17] * 3
    assert record["counts"]["input_tokens"] == 57
    assert record["details"].get("prefix_cache_hit_rate") == (None if cache == "unreported" else 34 / 57)


@pytest.mark.thorough
def test_a_sweep_marks_the_cheapest_good_point_within_the_slo(project):
    """More slots cost less. The slow steps break the SLO, and the wrong tokens are garbage."""
    ways = [
        ["--slots=1", "--step-ms=3"],
        ["--slots=2", "--step-ms=3"],
        ["--slots=8", "--step-ms=120", "--busy-ms=0"],
        ["--slots=8", "--step-ms=3", "--wrong-share=1"],
    ]
    settings = {"server": server("--busy-ms=2", "{options.flags}"), "concurrency": 8, "slo": {"itl_p50": "60 ms"}}
    reports = [f"--energybench-report=report.{suffix}" for suffix in ("csv", "md", "html")]
    run = project.run(
        "--benchmark-save=main", *reports, **settings, **numbered(project, 32), sweep={"options.flags": ways}
    )
    run.result.assert_outcomes(passed=3, failed=1)
    assert "flags_--slots_1_--step-ms_3" in next(iter(run.records))
    one, two, slow, garbage = run.records.values()
    assert (slow["verdict"]["codes"], value(slow, "goodput")) == (["slo"], 0)
    assert value(two, "goodput") == pytest.approx(32 / value(two, "time"))
    assert value(garbage, "energy_per_token") < value(two, "energy_per_token") < value(one, "energy_per_token")
    assert one["versions"]["server"] == "1.2.3"
    rows = [row for row in csv.DictReader((project.path / "report.csv").open()) if row["metric"] == "itl_p50"]
    ranking = {row["test"].partition("::")[2]: row["ranking"].rpartition(", ")[2] for row in rows}
    assert [ranking[name] for name in run.records][1:] == ["cheapest in SLO", "over SLO", "other replies"]
    page = (project.path / "report.html").read_text()
    for text in (run.output, (project.path / "report.md").read_text(), page):
        assert all(phrase in text for phrase in ("cheapest in SLO", "the cheapest within the SLO", "at 100% of words"))
    assert all(phrase in page for phrase in ("ttft p50/p90/p99", "goodput"))
    assert '"name":"Pareto front"' in page

    # The points within the SLO serve as a baseline, and latency can be gated and budgeted.
    limits = ["--energybench-compare-fail=ttft_p90:10000%", "--energybench-budget=goodput:1e6 req/s"]
    again = project.run("--benchmark-compare", *limits, "-k", "slots_2")
    [verdict] = (record["verdict"] for record in again.records.values())
    assert verdict["changes"]["ttft_p90"]["status"] == "unchanged"
    assert re.match(r"goodput of .* breaks its budget", verdict["reason"])


def test_a_server_is_shared_while_its_command_is_the_same_and_then_stopped(project):
    started = server("--loads-s=0.2", "--slots={options.slots}", env={"MODE": "m{options.slots}"})
    sweep = {"concurrency": [1, 2], "options.slots": [3, 4]}
    project.check(server=started, **numbered(project, 2), sweep=sweep).result.assert_outcomes(passed=4)
    starts = logged(project, "started")
    assert [(one["started"][-1], one["mode"]) for one in starts] == [("--slots=3", "m3"), ("--slots=4", "m4")]
    assert all(is_gone(one["pid"]) for one in starts)


def test_arguments_reach_the_server_as_text(project):
    project.write("datasets/beside.txt", "")
    texts = ["$HOME; touch x", '{"level": 3}', "{{port}}", "beside.txt", "{options.none}", "{options.map}"]
    flags = itertools.chain.from_iterable(("--anything", text) for text in texts)
    project.check(server=server(*flags), options={"none": None, "map": {"a": True}}, **numbered(project, 1))
    given = [one for one in logged(project, "started")[0]["started"][3:] if one != "--anything"]
    assert given == [*texts[:2], "{port}", str(project.path / "datasets/beside.txt"), '{"a": true}']


@pytest.mark.parametrize("way", [signal.SIGINT, signal.SIGKILL], ids=lambda way: way.name)
def test_no_process_outlives_a_run_that_is_stopped(project, way):
    project.config(server=server("--child", "--step-ms=1000"), **numbered(project, 1, 1000))
    project.write("server.log", "")
    command = [sys.executable, "-m", "pytest", "--energybench", "--benchmark-disable"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        while not logged(project, "body"):
            assert run.poll() is None
            time.sleep(0.05)
        os.kill(run.pid, way)
    [start], until_s = logged(project, "started"), time.monotonic() + 30
    while not (is_gone(start["pid"]) and is_gone(start["child"])):
        assert time.monotonic() < until_s
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        (server("--slots=1.5", "--api-key", SECRET), ["ended with status 2 before", "invalid int value: '1.5'"]),
        (server("--loads-s=60", f"--api-key={SECRET}", ready_timeout=1), ["was not ready at", "ready_timeout"]),
        (server("--dies-after=2", "--api-key", SECRET), ["cut the connection", "CUDA out of memory", "'***'"]),
        ({"command": "no-such-server --port {port}"}, ["cannot run 'no-such-server'"]),
    ],
)
def test_a_server_that_fails_shows_its_log_and_no_secret(project, settings, phrases):
    run = project.check(server=settings, **numbered(project, 2))
    run.assert_refused(*phrases)
    assert SECRET not in run.output


def test_settings_are_stored_without_secrets(project):
    started = server("--api-key", SECRET, "{options.more}", env={"HF_TOKEN": SECRET, "MODE": "eager"})
    sweep = {"options.more": [[f"--api-key={SECRET}"]]}
    run = project.run(server=started, extra_body={"apiKey": SECRET}, sweep=sweep, **numbered(project, 1), quality=False)
    assert run.record["settings"]["server.env.MODE"] == "eager"
    assert SECRET not in run.output + (project.path / "run.out").read_text()


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"server": {"command": ["serve"]}}, "not told its port"),
        ({"server": server("{options.slot}"), "options": {"slots": 1}}, "Did you mean 'options.slots'?"),
        ({"server": server("{model}")}, "Set `model`"),
        ({"server": server(), "sweep": {"options.slots": [1, 2]}}, "server.command does not use it"),
        ({"server": server(), "base_url": "localhost:1"}, "Remove one of the two"),
        ({"server": server(), "compile": True}, "only the transformers backend"),
        ({"model": "m", "request_rate": 2}, "only the openai backend"),
        ({"server": server(), "burstiness": 2}, "Add one"),
        ({"server": server(), "request_rate": 0}, "request_rate"),
        ({"server": server(), "replay": True}, "no timestamps"),
        ({"server": server(), "replay_speed": 2}, "nothing is replayed"),
        ({"server": server(), "slo": {"ttft_p99": 200}}, "has no unit"),
        ({"server": server(), "slo": {"ttft_99": "200 ms"}}, "Did you mean 'ttft_p99'?"),
        ({"server": server(), "slo": {"ttft_p99": "200 J"}}, "not a positive amount in s"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_collection(project, settings, phrase):
    project.check("--collect-only", **settings).assert_refused("chat.yaml: line", phrase)


def test_what_a_fixture_reads_can_be_swept_and_the_fixture_parametrised(project, scripted_server):
    fixture = """
        import pytest

        @pytest.fixture(params=["a", "b"])
        def base_url(request, {}):
            return "{}"
    """
    project.pytester.makeconftest(fixture.format("energybench_config", scripted_server.url))
    settings = {"backend": "openai", "model": "plain", **numbered(project, 1), "sweep": {"options.slots": [8, 64]}}
    project.check(**settings).result.assert_outcomes(passed=4)
    project.pytester.makeconftest(fixture.format("", scripted_server.url))
    project.check().assert_refused("would measure the same server each time")


def test_a_client_that_is_the_limit_fails_its_test(project, monkeypatch):
    from pytest_energybench.models.engines.server_reply import ReplyReader

    def slow_feed(self, data, now_s, feed=ReplyReader.feed):
        until_s = time.thread_time() + 0.002 * data.count(b"data:")
        while time.thread_time() < until_s:
            pass
        feed(self, data, now_s)

    settings = {"server": server("--step-ms=5"), **numbered(project, 16, 20), "concurrency": 8, "quality": False}
    record = project.run(**settings).record
    assert value(record, "steady_energy_per_token") == pytest.approx(value(record, "energy_per_token"), rel=0.5)
    monkeypatch.setattr(ReplyReader, "feed", slow_feed)
    project.run(**settings).assert_refused("DISCREDITED", "The client was the limit")


@pytest.mark.rig
@pytest.mark.parametrize("load", [{"requests": 100, "concurrency": 16}, {"requests": 50, "request_rate": 20}], ids=str)
@pytest.mark.thorough
def test_steady_state_is_that_of_a_perfect_meter(project, gpus, load):
    gpus("h100")
    served_truth.write_config(project.path, **load)
    flags = ("--energybench-meter=nvml", "--energybench-gpus=0", "--energybench-max-time=2")
    record = project.run(*flags, new_process=True).record
    whole_j, steady_j = served_truth.truth(project.path, **load)
    steady = record["metrics"]["steady_energy_per_token"]
    assert steady["value"] == pytest.approx(steady_j, rel=0.02) or steady["low"] < steady_j < steady["high"]
    assert value(record, "energy_per_token") == pytest.approx(whole_j, rel=0.04)
    assert steady_j < 0.96 * whole_j
