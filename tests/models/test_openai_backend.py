"""`backend: openai` against a scripted server in another process, on loopback."""

import http.server
import json
import socket
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.engines.server_address import address_of, listening_pid
from pytest_energybench.models.engines.server_reply import ReplyReader, ServerError
from pytest_energybench.models.formats.model_config import ModelConfig

pytestmark = pytest.mark.filterwarnings("ignore:Not saving anything")
SECRET = "sk-0123456789abcdef"


@pytest.fixture
def served(project, server):
    """Settings for 2 prompts of 3 and 2 tokens, with replies of 8 and 5."""
    dataset = project.prompts("one two", {"prompt": "three", "max_new_tokens": 5})
    return {"backend": "openai", "base_url": server.url, "model": "plain", "max_new_tokens": 8, **dataset}


@pytest.mark.parametrize(
    "habit", ["plain", "strict", "chat-only", "never-streams", "salted-cache", "switched-cache", "stubborn-cache"]
)
def test_tokens_come_from_usage_and_replies_are_held_to_length(project, served, habit):
    record = project.run(**served | {"model": habit}).record
    assert record["counts"] == {"prompts": 2, "input_tokens": 5, "output_tokens": 13, "truncated_prompts": 0}
    assert {"prefill_energy", "time_to_first_token"} <= set(record["metrics"])
    assert not [warning for warning in record["warnings"] if "replies" in warning]


def test_natural_stopping_is_an_option_and_otherwise_a_warning(project, served):
    natural = project.run(**served, ignore_eos=False).record
    assert natural["counts"]["output_tokens"] == 6
    assert "stopped short" not in str(natural["warnings"])
    assert "2 of 2 replies stopped short" in str(project.run(**served | {"model": "stops"}).record["warnings"])


def test_the_estimate_is_of_the_servers_process(project, server, served):
    assert listening_pid(server.port) == server.pid
    record = project.run(
        "--energybench-watts-per-core=10", **served | {"max_new_tokens": 100}, split_phases=False
    ).record
    assert record["meter"]["estimated"]
    # The server burns 2 ms of CPU time for each token, and the client far less.
    assert record["metrics"]["energy_per_token"]["value"] == pytest.approx(0.002 * 10, rel=0.3)


@pytest.mark.rig
@pytest.mark.thorough
def test_the_gpu_that_the_warm_up_wakes_is_metered_and_an_idle_one_never(project, served, server_on_second_gpu):
    project.config(**served | {"base_url": server_on_second_gpu.url}, split_phases=False)
    flags = ["--energybench-meter=auto", "--energybench-max-time=1.5"]
    record = project.run(*flags, new_process=True).record
    assert [device["name"] for device in record["meter"]["devices"]] == ["card 1"]
    # 20 ms at 300 W, and whatever the card draws between tokens.
    assert 0.95 * 6 < record["metrics"]["energy_per_token"]["value"] < 1.5 * 6
    project.run(*flags, "--energybench-gpus=0", new_process=True).assert_refused("idle")


def test_the_first_token_is_the_first_text_and_not_the_role(project, served):
    record = project.run(**served | {"model": "slow-start"}, chat=True, split_phases=False).record
    assert 0.05 <= record["metrics"]["time_to_first_token"]["value"] < record["metrics"]["time"]["value"] / 2


def test_concurrency_is_swept_and_a_short_pass_is_warned_of(project, server, served):
    dataset = project.prompts(*(f"prompt {index}" for index in range(4)))
    run = project.run(**served | dataset | {"model": "overlaps"}, sweep={"concurrency": [1, 3]})
    one, three = run.records.values()
    assert max(request["beside"] for request in server.received()) == 3
    assert one["fingerprint"] == three["fingerprint"]
    assert "prefill_energy" in one["metrics"]
    assert "prefill_energy" not in three["metrics"]
    assert "Ramp-up and drain" not in str(one["warnings"])
    assert "Ramp-up and drain" in str(three["warnings"])
    long = project.run(**served | project.prompts(*["prompt"] * 40) | {"model": "overlaps"}, concurrency=2).record
    assert "Ramp-up and drain" not in str(long["warnings"])


def test_requests_carry_messages_the_key_and_extra_fields(project, server, served, monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{SECRET}\n")
    messages = [{"role": "user", "content": "Hi"}]
    extra_body = {"top_k": 1, "cache_salt": None}
    project.check(**served | project.prompts({"messages": messages}), api_key_env="MY_KEY", extra_body=extra_body)
    [request] = server.received()
    expected = {"path": "/v1/chat/completions", "key": f"Bearer {SECRET}", "messages": messages, "top_k": 1}
    assert expected.items() <= request.items()
    assert (request["temperature"], request["max_tokens"], "cache_salt" in request) == (0, 8, False)


@pytest.mark.parametrize("habit", ["plain", "locked"])
@pytest.mark.parametrize("url", ["{host}/v1", f"user:{SECRET}@{{host}}", f"{{host}}/v1?api_key={SECRET}"])
def test_no_secret_is_shown_or_stored(project, server, served, monkeypatch, habit, url):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    sweep = {"base_url": ["http://" + url.format(host=f"127.0.0.1:{server.port}")]}
    run = project.run("-vv", "--showlocals", "--junitxml=junit.out", **served | {"model": habit}, sweep=sweep)
    run.result.assert_outcomes(**{"passed" if habit == "plain" else "failed": 1})
    everything = run.output + "".join(path.read_text() for path in project.path.glob("*.out"))
    assert SECRET not in everything
    assert server.received()[0]["key"].split()[1] not in everything


@pytest.mark.parametrize("source", ["OPENAI_BASE_URL", "${PORT}", "fixture"])
def test_the_address_may_come_from_elsewhere(project, server, served, monkeypatch, source):
    served["base_url"] = "localhost:${PORT}" if source == "${PORT}" else None
    monkeypatch.setenv("PORT", str(server.port))
    if source == "OPENAI_BASE_URL":
        monkeypatch.setenv(source, f"{server.url}/")
    if source == "fixture":
        project.pytester.makeconftest(f"""
            import pytest

            @pytest.fixture
            def base_url(energybench_config):
                assert energybench_config.model == "plain"
                return {server.url!r}
        """)
    project.check(**served).result.assert_outcomes(passed=1)
    assert [request["path"] for request in server.received()] == ["/v1/completions"] * 2


@pytest.mark.parametrize("path", ["/vllm", "/llama"])
def test_the_servers_own_counts_size_the_prompts(project, served, path):
    """With no `model`, the server's only one is used. It has a context of 32 tokens."""
    served["base_url"] += path
    dataset = {"synthetic": {"n": 3, "input_len": 20, "output_len": 4}}
    assert project.run(**served | {"dataset": dataset, "model": None}).record["counts"]["input_tokens"] == 60
    counts = project.run(**served | project.prompts("word " * 99, "one") | {"model": None}).record["counts"]
    assert (counts["truncated_prompts"], counts["input_tokens"]) == (1, 32 - 8 + 2)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model": "broken"}, "answered 500"),
        ({"model": "locked"}, "OPENAI_API_KEY"),
        ({"model": "hangs", "timeout": 0.3}, "timed out after 0.3 s"),
        ({"model": "cuts", "concurrency": 2}, "cut the stream off"),
        ({"model": "fails-midway"}, "out of memory"),
        ({"model": "no-usage"}, "sent no `usage`"),
        ({"model": "total-cache"}, "from its prompt cache"),
        ({"model": "strict", "extra_body": {"top_k": 1}}, "top_k"),
        ({"model": "unlisted-context", "max_new_tokens": 31}, "Set context_length"),
        ({"base_url": None}, "needs the server's address"),
        ({"base_url": "${ENERGYBENCH_UNSET}"}, "ENERGYBENCH_UNSET, which is not set"),
        ({"base_url": "http://localhost:port"}, "is not a URL"),
        ({"api_key_env": "ENERGYBENCH_UNSET"}, "api_key_env names is not set"),
    ],
)
def test_a_fault_fails_the_item_and_stores_no_figure(project, served, changes, phrase):
    run = project.run(**served | changes)
    run.assert_refused(phrase)
    run.result.assert_outcomes(failed=1)
    assert not run.records


def test_a_server_that_is_not_listening(project, served):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        project.check(**served | {"base_url": f"127.0.0.1:{held.getsockname()[1]}"}).assert_refused("cannot be reached")


@pytest.mark.parametrize("host", ["gpu-box.invalid", "localhost.invalid", "localhost@gpu-box.invalid", "[2001:db8::1]"])
def test_another_machine_is_refused_from_its_url_alone(monkeypatch, host):
    for name in ("getaddrinfo", "gethostbyname", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("the URL alone decides"))
    with pytest.raises(EnergybenchError, match="is not this machine"):
        address_of(ModelConfig(base_url=f"http://{host}/v1"))


def test_a_missing_extra_is_named(project, served, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    for name in ("server_client", "server_engine"):
        monkeypatch.delitem(sys.modules, f"pytest_energybench.models.engines.{name}", raising=False)
    project.check(**served).assert_refused("pytest-energybench[server]")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(text=st.text(), size=st.integers(1, 40), kept=st.floats(0, 1.5))
def test_a_stream_in_any_pieces_gives_its_reply_unless_it_is_cut(text, size, kept):
    chunks = [{"choices": [{"text": text, "finish_reason": "stop"}]}, {"usage": {"completion_tokens": 7}}]
    whole = "\r\n\r\n".join(f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks).encode()
    sent, reader = whole[: int(len(whole) * kept)], ReplyReader(sent_s=0)
    for start in range(0, len(sent), size):
        reader.feed(sent[start : start + size], 1)
    if sent == whole:
        reply = reader.finish(2)
        assert (reply.content, reply.output_tokens) == (text, 7)
    else:
        with pytest.raises(EnergybenchError):
            reader.finish(2)


def test_the_rest_of_a_request_is_sent_or_refused_by_name(project, server, served):
    fields = {"tools": [{"type": "function", "function": {"name": "f"}}], "response_format": {"type": "json_object"}}
    line = {"messages": [{"role": "user", "content": "hello"}], **fields}
    assert project.check(**served | project.prompts(line)).result.ret == 0
    assert fields.items() <= server.received()[-1].items()
    project.check(**served | project.prompts(line | {"n": 4})).assert_refused("line 1", "'n' is 4")


@pytest.mark.parametrize(
    "delta",
    [
        lambda text: {"tool_calls": [{"index": 0, "id": "a1", "function": {"arguments": text}}]},
        lambda text: {"reasoning_content": text},
        lambda text: {"content": [{"type": "text", "text": text}]},
    ],
)
def test_every_kind_of_delta_is_output(delta):
    def reply(text):
        reader = ReplyReader(sent_s=0)
        choices = [{"delta": {"role": "assistant"}}, {"delta": delta(text)}, {"delta": {}, "finish_reason": "stop"}]
        for at_s, choice in enumerate(choices):
            event = {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
            reader.feed(f"data: {json.dumps(event)}\n\n".encode(), at_s)
        return reader.finish(3)

    assert reply("one").first_token_s == 1
    assert reply("one") != reply("other")


@pytest.mark.parametrize(
    ("said", "is_too_long"),
    [
        ("This model's maximum context length is 32 tokens.", True),
        ("the request exceeds the available context size, try increasing it", True),
        ("CUDA error: context is destroyed", False),
        ("context deadline exceeded", False),
        ("failed to create context with model", False),
    ],
)
def test_the_word_context_does_not_make_an_error_a_long_prompt(said, is_too_long):
    assert ServerError(said, 400).is_too_long == is_too_long


@pytest.mark.parametrize(
    "choice",
    [
        {"delta": {"refusal": "No."}},
        {"delta": {"content": "a"}, "finish_reason": "content_filter"},
        {"text": "", "finish_reason": "abort"},
        {"text": "", "finish_reason": "a reason that nobody has listed"},
    ],
)
def test_a_refused_reply_is_no_served_request(choice):
    with pytest.raises(EnergybenchError, match=r"refused a request|gave up on a reply"):
        ReplyReader(sent_s=0).feed(f"data: {json.dumps({'choices': [choice]})}\n\n".encode(), 1)


def test_a_redirect_is_not_followed(project):
    asked = []

    class Redirects(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirects) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = project.check(base_url=f"http://127.0.0.1:{server.server_port}/v1", model="any", backend="openai")
        server.shutdown()
    run.assert_refused("answered 307")
    assert set(asked) == {"/v1/completions"}
