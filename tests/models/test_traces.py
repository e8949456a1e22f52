"""Traffic as people publish it: CSV traces, timestamps in any unit, OpenAI's batches, and other tools' configs."""

import json
import tracemalloc

import pytest
from test_serving import server, value

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats import prompt_files
from pytest_energybench.models.formats.prompt_files import read_prompts
from pytest_energybench.models.formats.timestamps import recorded_times_s

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2024-02-01 09:00:00.1200000,12,6\r\n2024-02-01 09:00:01.1200000,4,3\r\n"
)
BURSTGPT = (
    "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,,2,ChatGPT,12,6,18,API log\n5,,1,GPT-4,0,0,0,API log\n6,c1,3,GPT-4,4,3,7,Conversation log\n"
)


def read(tmp_path, text, name="trace.csv", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding, newline="")
    return list(filter(None, read_prompts(tmp_path / name)))


def times_s(tmp_path, stamps, unit=None, speed=1, **more):
    lines = "\n".join(json.dumps({"timestamp": one, "input_length": 4, **more}) for one in stamps)
    return recorded_times_s([one.timing for one in read(tmp_path, lines, "t.jsonl")], tmp_path / "t.jsonl", unit, speed)


@pytest.mark.parametrize("text", [AZURE, BURSTGPT], ids=["Azure", "BurstGPT"])
def test_a_published_csv_trace_is_replayed(project, text):
    project.write("trace.csv", text)
    record = project.run(server=server(), dataset="trace.csv", n="all", replay_speed=2, quality=False).record
    assert record["counts"] == {"prompts": 2, "input_tokens": 16, "output_tokens": 9, "truncated_prompts": 0}
    assert 0.5 < value(record, "time") < 0.95
    assert ("1 lines of the trace were left out" in str(record["notes"])) == (text is BURSTGPT)


@pytest.mark.parametrize(
    ("change", "encoding"),
    [((",", ";"), "utf-8-sig"), ((",", "\t"), "utf-16"), ((",", ", "), "utf-8"), (("\r\n", "\r\n,,\r\n\r\n"), "utf-8")],
)
def test_a_trace_as_a_spreadsheet_saves_it(tmp_path, change, encoding):
    assert read(tmp_path, AZURE.replace(*change), encoding=encoding) == read(tmp_path, AZURE)


@pytest.mark.parametrize("recased", [str.lower, str.upper])
def test_the_case_of_a_column_does_not_matter(tmp_path, recased):
    assert read(tmp_path, recased(AZURE)) == read(tmp_path, AZURE)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"My trace,,\n{AZURE}", "Remove any title"),
        (AZURE.replace(",4,", ",4.5,"), "line 3: context_tokens should be a whole number"),
        (AZURE.replace(",4,", ",4,000,"), "line 3: not valid CSV: it has 4 cells"),
        (AZURE.replace(",4,3", ",,3"), "line 3: it has no length of its prompt"),
        (AZURE.replace(",4,3", ",4"), "line 3: it has no length of its reply"),
        ("TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n1,0,5,5\n2,1,5,5", "line 3: it had images"),
        ('prompt\n"never closed', "not valid CSV"),
    ],
)
def test_a_bad_csv_is_told_its_place(tmp_path, text, phrase):
    with pytest.raises(InputError, match=phrase):
        read(tmp_path, text)


@pytest.mark.parametrize("for_a_second", [1, 10**3, 10**6, 10**9])
def test_unix_time_is_read_in_any_unit(tmp_path, for_a_second):
    assert times_s(tmp_path, [1741082400 * for_a_second, 1741082402 * for_a_second]) == pytest.approx([0, 2])


def test_a_form_that_counts_seconds_is_known_by_its_keys(tmp_path):
    assert times_s(tmp_path, [0.0, 0.412], chat_id=0, parent_chat_id=-1, turn=1) == [0, 0.412]


@pytest.mark.parametrize(
    ("stamps", "unit", "name"),
    [([0, 0.5, 2], "s", "seconds"), ([7, 7, 9], "s", "seconds"), ([0, 500_000, 2_000_000], "us", "microseconds")],
)
def test_a_unit_that_cannot_be_told_is_asked_for(tmp_path, stamps, unit, name):
    with pytest.raises(InputError, match=f"t.jsonl: timestamp: .* look like {name}.*`timestamp_unit: {unit}`"):
        times_s(tmp_path, stamps)
    assert times_s(tmp_path, stamps, unit)[-1] == pytest.approx(2)


def test_milliseconds_stay_the_default_where_their_pace_is_likely(tmp_path):
    assert times_s(tmp_path, [0, 0, 3000]) == [0, 0, 3]
    assert times_s(tmp_path, [5, 5]) == [0, 0]
    assert times_s(tmp_path, [0, 60_000], speed=60) == [0, 60]
    with pytest.raises(InputError, match=r"line 2: .* of another kind"):
        times_s(tmp_path, [0, 1741082400])


def test_a_responses_batch_asks_for_the_same_work_as_a_chat(tmp_path):
    schema = {"name": "colour", "schema": {"type": "object"}}
    function = {"name": "look", "parameters": {}}
    items = [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "This?"}, {"type": "input_image", "image_url": "data:,"}],
        },
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "green"},
    ]
    body = {"model": "m", "instructions": "Be brief.", "input": items, "max_output_tokens": 16, "store": False}
    body |= {"text": {"format": {"type": "json_schema", **schema}}, "reasoning": {"effort": "low"}}
    body |= {"tools": [{"type": "function", **function}], "truncation": "auto"}
    [prompt] = read(tmp_path, json.dumps({"url": "/v1/responses", "body": body}), "batch.jsonl")
    assert prompt.max_new_tokens == 16
    assert [message["role"] for message in prompt.messages] == ["system", "user", "assistant", "tool"]
    assert prompt.messages[1]["content"][1] == {"type": "image_url", "image_url": {"url": "data:,"}}
    assert prompt.messages[2]["tool_calls"][0]["function"] == {"name": "look", "arguments": "{}"}
    assert prompt.fields == {
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": schema},
        "tools": [{"type": "function", "function": function}],
    }


@pytest.mark.parametrize(
    ("url", "body", "phrase"),
    [
        ("responses", {"input": "a", "previous_response_id": "r"}, "only OpenAI has"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "runs only at OpenAI"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "only OpenAI can open"),
        ("responses", {"input": [4]}, "no request that /v1/responses takes"),
        ("responses", {"model": "m"}, "nothing to reply to"),
        ("embeddings", {"input": "a"}, "the energybench fixture"),
    ],
)
def test_what_a_batch_cannot_ask_of_a_server_here_is_named(tmp_path, url, body, phrase):
    with pytest.raises(InputError, match=f"line 1: .*{phrase}"):
        read(tmp_path, json.dumps({"url": f"/v1/{url}", "body": body}), "batch.jsonl")


def test_memory_grows_in_step_with_a_conversation(tmp_path):
    def peak_bytes(turns):
        tracemalloc.start()
        try:
            assert len(read(tmp_path, json.dumps({"turns": ["word " * 40] * turns}), "chat.jsonl")) == turns
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(1200) < 5 * peak_bytes(300)


def test_collection_reads_a_trace_once_and_draws_no_arrivals(project, monkeypatch):
    reads, rows = [], prompt_files._rows
    monkeypatch.setattr(prompt_files, "_rows", lambda path: reads.append(path) or rows(path))
    monkeypatch.setattr("random.Random.gammavariate", lambda *_: pytest.fail("an arrival was drawn"))
    dataset = project.prompts(*({"timestamp": 100 * at, "input_length": 4} for at in range(9)))
    sweep = {"n": [2, 9, 5], "max_new_tokens": [1, 2], "request_rate": [None, 3]}
    assert len(project.ids(server=server(), **dataset, sweep=sweep)) == 12
    assert len(reads) == 1


TASK = {"model": "gpt2", "dataset": {"source": "aienergyscore", "n_prompts": 50}, "max_output_tokens": 32}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (
            "datasets/study.yaml",
            {"study_name": "s", "task": TASK, "measurement": {}, "sweep": {"vllm.dtype": ["float16"]}},
        ),
        ("datasets/study.yaml", {"experiments": [{"task": TASK, "engine": "vllm"}]}),
        ("datasets/study.yaml", {**TASK, "engine": "vllm", "warmup": {}, "baseline": {}, "decoder": {}}),
        ("study.json", {"task": TASK, "engine": "vllm"}),
    ],
)
def test_llenergymeasures_form_is_told_how_to_say_it_here(project, name, config):
    project.write(name, json.dumps(config))
    project.check().assert_refused(name, '{"model": "gpt2", "dataset": "aienergyscore", "n": 50, "max_new_tokens": 32}')


@pytest.mark.parametrize("config", [{"benchmark": {"model": "m", "n": 2}}, [{"model": "m", "max_new_tokens": 2}]])
def test_settings_below_the_top_are_not_passed_over(project, config):
    project.write("results.json", json.dumps(config))
    assert project.ids() == []
    project.write("datasets/chat.yaml", json.dumps(config))
    project.check().assert_refused("chat.yaml: line 1", "belong at the top")


@pytest.mark.parametrize("config", [{"model": "m", "n": 2}, {"task": TASK, "engine": "vllm"}])
def test_a_config_outside_the_globs_is_mentioned_and_another_tools_is_not(project, config):
    project.config("configs/chat.yaml", **config)
    project.config("configs/train.yaml", model="resnet50", dataset="cifar10")
    project.check().result.stdout.fnmatch_lines(
        ["*not collected, though it looks like a model config: configs/chat.yaml. *"]
    )


def test_a_json_config_with_a_command_is_ours_whatever_else_it_has(project):
    project.write("chat.json", json.dumps({"server": server(), "owner": "a", "team": "b", "ticket": 1}))
    project.check().assert_refused("unknown key 'owner'")
