"""What real servers do that could make a figure wrong: special tokens, caches, cut prompts, replicas and crashes."""

import csv
import json
import re
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_serving import SECRET, is_gone, logged, numbered, server, value

from pytest_energybench.models.engines.server_reply import ReplyReader
from pytest_energybench.system.processes import first_error

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
BRIEFLY = {"quality": False, "split_phases": False}


@pytest.fixture(autouse=True)
def _logs_are_kept_here(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def sent(project):
    return [entry["body"] for entry in logged(project, "body")]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("special", ["0:8", "2:10", "0:10"])
def test_a_token_with_no_text_is_a_token(project, special, chat):
    started = server("--step-ms=20", f"--special={special}")
    record = project.run(server=started, **numbered(project, 2, 10), chat=chat, **BRIEFLY).record
    assert 0.02 <= value(record, "ttft_p50") < value(record, "latency_p50") / 3
    assert value(record, "tpot_p50") >= 0.019
    assert value(record, "itl_p50") >= 0.019
    assert "tokens at a time" not in str(record["notes"])


def test_a_reply_whose_last_tokens_are_not_sent_lasts_until_it_is_closed(project):
    started = server("--step-ms=20", "--ollama", "--special=2:10")
    record = project.run(server=started, **numbered(project, 2, 10), **BRIEFLY).record
    assert value(record, "tpot_p50") >= 0.019
    assert record["versions"]["server"] == "1.2.3"


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["", "a"]), min_size=1, max_size=6), st.sampled_from(["", "role", "bare"]), st.booleans()
)
def test_each_token_is_timed_and_no_piece_that_holds_none(texts, opening, closes):
    choices = {at_s: {"delta": {"content": text}} for at_s, text in enumerate(texts, start=1)}
    tokens_s = list(choices)
    choices |= {0: {"delta": {"role": "assistant"} if opening == "role" else {"content": ""}}} if opening else {}
    choices |= {99: {"delta": {}, "finish_reason": "length"}} if closes else {}
    reader = ReplyReader(sent_s=0)
    for at_s, choice in sorted(choices.items()):
        reader.feed(f"data: {json.dumps({'choices': [choice]})}\n\n".encode(), at_s)
    reader.feed(b'data: {"usage": {"completion_tokens": %d}}\n\ndata: [DONE]\n\n' % len(texts), 100)
    if opening == "bare" and not closes and not texts[-1]:  # either end could be the empty one
        assert len(reader.finish(100).token_s) == len(texts)
    else:
        assert reader.finish(100).token_s == tokens_s


@pytest.mark.parametrize(("flag", "opening"), [("--ollama", 5), ("--cache=unreported", 5), ("--cache=salted", 0)])
@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_cache_that_is_not_seen_to_be_off_does_none_of_the_work(project, flag, opening, chat):
    dataset = project.prompts(*(f"{'be brief ' * 10} question {index}" for index in range(3))) | {"max_new_tokens": 2}
    record = project.run("--energybench-max-time=0.2", server=server(flag), **dataset, chat=chat, **BRIEFLY).record
    measured = logged(project, "body")[-6:]
    assert max(request["cached"] for request in measured) <= opening
    assert (
        len(str(measured[-1]["body"].get("prompt") or measured[-1]["body"]["messages"][0]["content"]).split())
        == 22 + opening
    )
    assert record["counts"]["input_tokens"] == 66


def test_replies_are_compared_as_far_where_the_prompts_get_an_opening(project):
    dataset = numbered(project, 32, 12) | {"concurrency": 8}
    plain, opened = (project.run(server=server(flag), **dataset).record for flag in ("--cache=salted", "--ollama"))
    assert opened["quality"]["starts"] == plain["quality"]["starts"]
    assert opened["fingerprint"] == plain["fingerprint"]


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt": "word " * 40},
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "word " * 40}]},
        {"input_length": 40},
        {"turns": ["one", "two", "three", "four"], "max_new_tokens": 12},
    ],
    ids=lambda prompt: next(iter(prompt)),
)
def test_a_server_that_cuts_prompts_is_found_out(project, prompt):
    settings = {"server": server("--ollama", "--context=32"), "max_new_tokens": 2, **BRIEFLY}
    run = project.run(**settings, **project.prompts("a" * 500, prompt))  # the one with the most text has one token
    run.assert_refused("cuts a long prompt to 32 tokens", "`context_length: 32`")
    record = project.run(**settings, **project.prompts(prompt), context_length=32).record
    assert record["counts"]["truncated_prompts"] >= 1


def test_prompts_are_cut_to_what_the_server_takes_of_the_context_that_it_lists(project):
    settings = {"server": server("--context=64", "--reserves=3"), "max_new_tokens": 16, **BRIEFLY}
    assert project.run(**settings, **project.prompts("word " * 100)).record["counts"]["input_tokens"] == 64 - 16 - 4
    settings["server"] = server("--context=64", "--reserves=50")
    project.run(**settings | {"max_new_tokens": 2}, **project.prompts("word " * 100)).assert_refused(
        "Lower context_length"
    )


def test_a_conversation_sends_back_answers_and_not_reasoning(project):
    dataset = project.prompts({"turns": ["one", "two", "three"]}) | {"max_new_tokens": 10}
    assert project.run(server=server("--reasons=8"), **dataset, **BRIEFLY).record["counts"]["input_tokens"] == 1 + 4 + 7


@pytest.mark.parametrize(
    ("text", "answer"),
    [("<think>hm</think>\n\nYes", "Yes"), ("hm</think>Yes", "Yes"), ("<think>cut off", ""), (" a <b>", " a <b>")],
)
def test_nor_reasoning_that_the_server_did_not_set_apart(text, answer):
    reader = ReplyReader(sent_s=0)
    reader.feed(
        json.dumps({"choices": [{"message": {"content": text}}], "usage": {"completion_tokens": 1}}).encode(), 1
    )
    assert reader.finish(1).answer == answer


@pytest.mark.parametrize("length", [4, 20, 50])
def test_a_conversation_is_cut_to_fit_with_its_replies(project, length):
    turns = ["long " * 40, *(f"turn {number}" for number in range(12))]
    dataset = project.prompts({"system": "Be brief.", "turns": turns}) | {"max_new_tokens": length}
    record = project.run(server=server("--context=64", "--step-ms=0.1"), **dataset, **BRIEFLY).record
    requests = [one for one in sent(project) if one["max_tokens"] == length]  # those of the warm-up too
    *_, last = (one for one in requests if one["messages"][-1]["content"] == "turn 11")
    assert record["counts"]["output_tokens"] == 13 * length
    assert last["messages"][0]["content"] == "Be brief."
    assert all(message["content"] for request in requests for message in request["messages"])
    assert (len(last["messages"]) > 2) == (length < 50)


def test_images_and_audio_go_to_a_server_as_they_are(project, tiny):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo=", "detail": "low"}}
    sound = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "word " * 20}, sound]}]
    dataset = project.prompts({"messages": messages}) | {"max_new_tokens": 2}
    assert project.run(server=server(), **dataset, **BRIEFLY).record["counts"]["input_tokens"] == 40
    assert sent(project)[-1]["messages"] == messages
    assert project.run(server=server("--context=32"), **dataset, **BRIEFLY).record["counts"]["input_tokens"] == 30
    assert sent(project)[-1]["messages"][0]["content"][::2] == [image, sound]
    project.check(model=tiny["causal"], **dataset).assert_refused("prompts.jsonl: line 1: it has images or audio")


def test_a_server_that_is_open_to_the_network_unasked_is_stopped(project):
    """A wrapper hides the address from the command, as a server's own default does."""
    project.write("serve.sh", 'exec "$@" --host=0.0.0.0')
    hidden = {"command": ["sh", "serve.sh", *server()["command"]]}
    project.check(server=hidden, **numbered(project, 1)).assert_refused("listens on 0.0.0.0", "Add `--host 127.0.0.1`")
    assert not sent(project)
    assert all(is_gone(start["pid"]) for start in logged(project, "started"))
    project.check(server=hidden | {"env": {"HOST": "0.0.0.0"}}, **numbered(project, 1)).result.assert_outcomes(passed=1)
    published = {"command": [*hidden["command"], "--anything", "{port}:8000", "--host", "0.0.0.0"]}
    project.check(server=published, **numbered(project, 1)).assert_refused('Publish it as "127.0.0.1:{port}:')


CRASHES = """
import sys
print("(Engine) WARNING Failed to import kernels: ImportError: none")
print("(Engine) ERROR Failed to import Triton. Error: no module")
print("(Engine) ERROR Traceback (most recent call last):\\n(Engine) ERROR     raise ValueError(")
print("(Engine) ERROR ValueError: the KV cache needs 400 GiB for", sys.argv[2])
print("(Front) in start\\n" * 5000)
sys.exit("(Front) RuntimeError: see above.")
"""


@pytest.mark.parametrize("flags", [(), ("-n1",)], ids=str)
def test_every_report_shows_the_first_error_of_a_dead_server_and_names_its_log(project, flags):
    project.write("crashes.py", CRASHES)
    reports = [project.path / f"report.{suffix}" for suffix in ("md", "txt", "csv", "html")]
    command = {"command": ["{python}", "crashes.py", "{port}", SECRET]}
    run = project.run(*flags, "--tb=no", *(f"--energybench-report={path}" for path in reports), server=command, n=1)
    [row] = csv.DictReader(reports[2].open())
    log = Path(re.search(r"whole log is in (\S+)", row["reason"])[1])
    for text in (run.output, *(path.read_text() for path in reports)):
        assert "ValueError: the KV cache needs 400 GiB" in " ".join(text.split())
        assert log.name in re.sub(r"[\s\\]", "", text)
        assert SECRET not in text
    assert log.read_text().count("in start") == 5000
    assert SECRET not in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


@pytest.mark.thorough
def test_the_log_of_a_bases_server_outlasts_the_base(project, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    (base / "crashes.py").write_text(CRASHES)
    (base / "pytest.ini").write_text("")
    (base / "chat.energy.json").write_text(
        json.dumps({"server": {"command": ["{python}", "crashes.py", "{port}", "x"]}})
    )
    project.write(
        "chat.energy.json",
        json.dumps({"server": {"command": server()["command"][:-1]}, "n": 1, "max_new_tokens": 2, "quality": False}),
    )
    run = project.run(f"--energybench-against={base}", "--energybench-compare-fail=energy:5%", new_process=True)
    [reason] = (record["verdict"]["reason"] for record in run.records.values())
    assert "the KV cache needs 400 GiB" in reason
    assert "in start" in Path(re.search(r"whole log is in (\S+\.log)", reason)[1]).read_text()


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (["loading", "llama_model_load: error loading model: bad magic", "main: exiting due to error"], 1),
        (["ERROR: Traceback (most recent call last):", "torch.OutOfMemoryError: CUDA", "RuntimeError: dead"], 1),
        (["level=INFO msg=error", "panic: runtime error"], 1),
        (["usage: serve", "serve: error: unrecognized arguments"], 1),
        (["INFO all is well", "bye"], None),
    ],
)
def test_the_first_error_of_a_log(log, cause):
    assert first_error(log) == (cause and log[cause])


@pytest.mark.rig
@pytest.mark.thorough
@pytest.mark.parametrize("card", ["h100", "h100-sxm"], ids=["processes listed", "processes hidden"])
def test_a_gpu_that_the_server_uses_only_within_the_pass_is_in_the_figure(project, gpus, card):
    gpus(card, card, card)
    dataset = project.prompts(
        *({"prompt": text, "max_new_tokens": n} for text, n in [("a", 50), ("replica", 30), ("b", 49)])
    )
    project.config(server=server("--gpu=0", "--replica-gpu=2", "--step-ms=20"), **dataset, **BRIEFLY)
    flags = ("--energybench-meter=auto", "--energybench-max-time=1")
    found, named = (project.run(*flags, *more, new_process=True).record for more in ([], ["--energybench-gpus=0,2"]))
    assert [one["uuid"] for one in found["meter"]["devices"]] == [one["uuid"] for one in named["meter"]["devices"]]
    assert value(found, "energy_per_token") == pytest.approx(value(named, "energy_per_token"), rel=0.06)
    assert "also runs on GPU 2" in str(
        project.run(*flags, "--energybench-gpus=0", new_process=True).record["blind_spots"]
    )


NEIGHBOUR = """
import subprocess, sys, pytest

@pytest.fixture(autouse=True)
def bursts():
    code = "import rig, time\\ngpu = rig.Gpu(1)\\ntime.sleep(3)\\nwhile True: gpu.launch(400, 0.3); time.sleep(3)"
    with subprocess.Popen([sys.executable, "-c", code]) as neighbour:
        yield
        neighbour.kill()
"""


@pytest.mark.rig
@pytest.mark.thorough
@pytest.mark.parametrize("card", ["h100", "h100-sxm"], ids=["processes listed", "processes hidden"])
def test_someone_elses_bursts_on_another_gpu_are_not(project, gpus, card):
    gpus(card, card)
    project.write("conftest.py", NEIGHBOUR)
    project.config(server=server("--gpu=0", "--step-ms=20"), **numbered(project, 20, 15), **BRIEFLY)
    record = project.run("--energybench-meter=auto", new_process=True).record
    assert len(record["meter"]["devices"]) == 1


@pytest.mark.real_time
def test_a_long_pass_prints_its_progress_where_there_is_no_terminal(project):
    project.write(
        "conftest.py",
        "from pytest_energybench.reports import ticker\nticker._FIRST_LINE_S = ticker._LINE_EVERY_S = 0.3",
    )
    run = project.run(server=server("--step-ms=50"), **numbered(project, 8), **BRIEFLY, new_process=True)
    run.result.stdout.fnmatch_lines(["energybench: *::openai?chat?: measuring, * s, ? of 8 requests answered*"])
